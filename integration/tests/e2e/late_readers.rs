//! An exit and a delete wait for output only when that saves some.

use std::io::Read;
use std::time::Duration;

use anyhow::Result;
use berth_integration::{BERTH, Io, TestEnv};

use crate::{IDLE, SIGKILL, fifo, numbers, reader, within};

#[test]
fn a_reader_that_reads_only_after_the_delete_delays_nothing_and_gets_everything() -> Result<()> {
    let env = TestEnv::new()?;
    let idle = env.launch("idle", &env.spec(IDLE)?)?;
    // The second is more than the FIFO holds, and less than the FIFO and the pipe hold together.
    for last in [1, 20_000] {
        let script = format!("seq {last} >/tmp/all; dd if=/tmp/all bs=4096 2>&-");
        for id in ["init", "exec"] {
            let stdout = fifo(&env, &format!("{id}{last}"))?;
            let (output, io) = (reader(&env, &stdout)?, Io { stdout, ..Io::default() });
            let (task, exec);
            let process = if id == "init" {
                task = env.create_with(BERTH, "c", &env.spec(&script)?, io)?;
                &*task
            } else {
                exec = idle.add_exec("e", &idle.process(&script), io)?;
                &exec
            };
            process.start()?;
            assert_eq!(within(3, || Ok([process.wait()?, process.delete()?]))?, [0, 0]);
            assert!(std::io::read_to_string(output)? == numbers(last), "{id}, {last} lines");
        }
    }
    assert!(!env.log().contains("undelivered"));
    Ok(())
}

#[test]
fn a_fifo_that_is_never_opened_delays_nothing_and_its_loss_is_logged() -> Result<()> {
    let env = TestEnv::new()?;
    let io = Io { stdout: fifo(&env, "out")?, stderr: fifo(&env, "err")?, ..Io::default() };
    let task = env.create_with(BERTH, "c", &env.spec("echo hi")?, io)?;
    task.start()?;
    within(3, || task.wait().and(task.delete()))?;
    env.await_log("c's stdout was closed with 3 bytes of output undelivered")
}

#[test]
fn sigkill_ends_a_flood_to_a_slow_reader_soon_and_the_loss_is_logged() -> Result<()> {
    let env = TestEnv::new()?;
    let stdout = fifo(&env, "out")?;
    let mut output = reader(&env, &stdout)?;
    let task =
        env.create_with(BERTH, "c", &env.spec("exec yes")?, Io { stdout, ..Io::default() })?;
    task.start()?;
    // Enough for the pipes to be enlarged.
    std::io::copy(&mut output.by_ref().take(4 << 20), &mut std::io::sink())?;
    let (stop, stopped) = std::sync::mpsc::channel::<()>();
    let reading = std::thread::spawn(move || {
        // 64 KiB a second.
        let is_due = || stopped.recv_timeout(Duration::from_micros(62_500)).is_err();
        while is_due() && output.read(&mut [0; 4096]).is_ok() {}
    });
    task.exec("sleep 1")?;
    let ended = within(4, || task.kill(SIGKILL).and(task.wait()).and(task.delete()));
    stop.send(())?;
    assert!(reading.join().is_ok());
    assert_eq!(ended?, 137);
    env.await_log("bytes of output undelivered")
}
