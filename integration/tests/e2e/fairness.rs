//! One stream must not starve the rest of its shim.

use std::io::Read;

use anyhow::{Result, ensure};
use berth_integration::{BERTH, Io, Task, TestEnv, eventually};

use crate::{GROUP, IDLE, annotated, await_file, fifo, numbers, on_signals, reader};

/// Starts a task in a shared shim, like a container of a pod.
fn start_in_shared_shim<'a>(
    env: &'a TestEnv,
    id: &str,
    log: &str,
    script: &str,
    io: Io,
) -> Result<Task<'a>> {
    let spec = annotated(env, script, &[GROUP, ("berth.log", log)])?;
    let task = env.create_with(BERTH, id, &spec, io)?;
    task.start()?;
    Ok(task)
}

/// Runs another container in the same shim from create to delete, with output to both a FIFO and
/// log files.
fn assert_serves(env: &TestEnv, beside: &Task<'_>) -> Result<()> {
    let stdout = fifo(env, "neighbour")?;
    let output = reader(env, &stdout)?;
    let task = start_in_shared_shim(
        env,
        "neighbour",
        "both",
        "seq 100000",
        Io { stdout, ..Io::default() },
    )?;
    assert!(std::io::read_to_string(output)? == numbers(100_000));
    assert_eq!([task.wait()?, task.delete()?], [0, 0]);
    assert!(env.berth("logs neighbour")?.stdout == numbers(100_000));
    assert_eq!((beside.exec("echo served")?, env.shims().len()), ("served".into(), 1));
    beside.metrics().map(drop)
}

#[test]
fn floods_starve_neither_another_stream_nor_a_call() -> Result<()> {
    let env = TestEnv::new()?;
    let stdout = fifo(&env, "flood")?;
    let mut flood = reader(&env, &stdout)?;
    let to_fifo = start_in_shared_shim(
        &env,
        "to-fifo",
        "engine",
        "exec cat /dev/zero",
        Io { stdout, ..Io::default() },
    )?;
    let drain =
        std::thread::spawn(move || std::io::copy(&mut flood.by_ref(), &mut std::io::sink()));
    let to_file = start_in_shared_shim(&env, "to-file", "file", "exec yes ''", Io::default())?;
    assert_serves(&env, &to_file)?;
    [to_fifo, to_file].into_iter().try_for_each(Task::remove)?;
    assert!(drain.join().is_ok_and(|bytes| bytes.is_ok_and(|bytes| bytes > 1 << 20)));
    env.assert_clean()
}

/// `stall` makes writes to the container's log block, and returns a function that unblocks them.
fn beside_a_stalled_disk<R: FnOnce() -> Result<()>>(
    env: &TestEnv,
    stall: impl FnOnce(u32) -> Result<R>,
) -> Result<()> {
    let script = on_signals("touch /tmp/begun; seq 1000000; exit 0", "");
    let task = start_in_shared_shim(env, "c", "file", &script, Io::default())?;
    await_file(env, task.pid, "/tmp/ready")?;
    let resume = stall(env.shims()[0].pid)?;
    let served = env.kill("USR1", task.pid).and_then(|()| {
        await_file(env, task.pid, "/tmp/begun")?;
        assert_serves(env, &task)?;
        anyhow::Ok((task.state()?.status, env.berth("logs c")?.stdout))
    });
    resume()?;
    assert_eq!(served?, (2, String::new()), "the disk did not stall");
    assert_eq!(task.wait()?, 0);
    assert!(env.berth("logs c")?.stdout == numbers(1_000_000));
    Ok(())
}

#[test]
fn a_write_that_hangs_starves_neither_another_stream_nor_a_call() -> Result<()> {
    let env = TestEnv::native()?;
    beside_a_stalled_disk(&env, |shim| {
        let file = "/var/log/berth/default/c/00000000.log";
        let strace = format!(
            "strace -f -b execve -o /dev/null -P {file} -e inject=write:delay_enter=3600s -p {shim}"
        );
        let strace = env.daemon("strace", &strace.split(' ').collect::<Vec<_>>())?;
        eventually(|| {
            ensure!(env.status(shim, "TracerPid")? != "0", "strace has not attached yet");
            Ok(())
        })?;
        Ok(|| env.stop(strace, "KILL"))
    })
}

#[test]
#[ignore = "needs the guest: it freezes a filesystem"]
fn a_frozen_filesystem_starves_neither_another_stream_nor_a_call() -> Result<()> {
    let env = TestEnv::whole_guest()?;
    let dir = crate::log_files::LOG_DIR;
    env.sh(&format!("truncate -s 128m /run/disk; mkdir -p {dir}; mke2fs -qF -t ext4 /run/disk; mount -o loop /run/disk {dir}"))?;
    beside_a_stalled_disk(&env, |_| {
        env.sh(&format!("fsfreeze --freeze {dir}"))?;
        Ok(|| env.sh(&format!("fsfreeze --unfreeze {dir}")).map(drop))
    })
}

#[test]
fn an_idle_shim_has_two_threads_and_never_wakes() -> Result<()> {
    let env = TestEnv::new()?;
    // One has flooded its log and left a line unfinished. The other's output waits for a reader.
    let script = format!("seq 300000; printf unfinished; touch /tmp/said; {IDLE}");
    let logged = start_in_shared_shim(&env, "logged", "file", &script, Io::default())?;
    let spooled = start_in_shared_shim(
        &env,
        "spooled",
        "engine",
        &script,
        Io { stdout: fifo(&env, "absent")?, ..Io::default() },
    )?;
    [logged.pid, spooled.pid].into_iter().try_for_each(|pid| await_file(&env, pid, "/tmp/said"))?;
    let shim = env.shims()[0].pid;
    eventually(|| {
        ensure!(env.berth("logs --tail 1 logged")?.ok()? == "unfinished", "not flushed yet");
        ensure!(
            env.status(shim, "Threads")? == "2" && env.status(shim, "State")?.starts_with('S'),
            "busy"
        );
        Ok(())
    })?;
    let sleeps = || env.sh(&format!("grep voluntary_ctxt /proc/{shim}/task/*/status"));
    let before = sleeps()?;
    // Longer than any timer that output sets.
    std::thread::sleep(std::time::Duration::from_millis(2500));
    assert_eq!(sleeps()?, before);
    Ok(())
}

#[test]
fn a_stream_that_ends_behind_a_full_fifo_does_not_keep_the_shim_busy() -> Result<()> {
    let env = TestEnv::new()?;
    let stdout = fifo(&env, "stalled")?;
    let stalled = reader(&env, &stdout)?;
    let script = format!("dd if=/dev/zero bs=64k count=1; exec >&-; touch /tmp/said; {IDLE}");
    let task = start_in_shared_shim(&env, "c", "engine", &script, Io { stdout, ..Io::default() })?;
    await_file(&env, task.pid, "/tmp/said")?;
    let sleeps =
        || anyhow::Ok(env.status(env.shims()[0].pid, "voluntary_ctxt_switches")?.parse::<u32>()?);
    let before = sleeps()?;
    eventually(|| {
        ensure!(sleeps()? > before + 3, "the shim never sleeps");
        Ok(())
    })?;
    assert_eq!(std::io::read_to_string(stalled)?.len(), 64 << 10);
    Ok(())
}
