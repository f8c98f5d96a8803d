//! Terminals.

use std::io::Write;

use anyhow::Result;
use berth_integration::{BERTH, Io, TestEnv};
use serde_json::json;

use crate::{IDLE, fifo, numbers};

fn terminal(stdin: &str) -> Io {
    Io { stdin: stdin.into(), stderr: String::new(), terminal: true, ..Io::to_file() }
}

#[test]
fn an_exec_has_its_size_at_once_and_follows_a_resize() -> Result<()> {
    let env = TestEnv::new()?;
    let task = env.launch("c", &env.spec(IDLE)?)?;
    let stdin = fifo(&env, "in")?;
    let mut process = task.process("stty size; read line; stty size");
    process["consoleSize"] = json!({"height": 40, "width": 120});
    let exec = task.add_exec("e", &process, terminal(&stdin))?;
    exec.start()?;
    exec.await_output("\n")?;
    exec.resize(50, 132)?;
    std::fs::File::options().write(true).open(env.path(&stdin))?.write_all(b"typed\n")?;
    assert_eq!((exec.wait()?, &*exec.output()?), (0, "40 120\r\ntyped\r\n50 132\r\n"));
    Ok(())
}

#[test]
fn a_resize_before_the_start_is_the_first_size() -> Result<()> {
    let env = TestEnv::new()?;
    let task =
        env.create_with(BERTH, "c", &env.spec("stty size; exec sleep 600")?, terminal(""))?;
    task.resize(30, 100)?;
    task.start()?;
    task.await_output("30 100")?;
    let exec = task.add_exec("e", &task.process("stty size"), terminal(""))?;
    exec.resize(40, 120)?;
    assert_eq!(exec.run()?.ok()?, "40 120");
    Ok(())
}

#[test]
fn init_controls_its_terminal_which_is_the_console_and_loses_nothing() -> Result<()> {
    let env = TestEnv::new()?;
    let mut spec =
        env.spec("tty; echo a >/dev/tty; echo b >/dev/console; echo c >/dev/stderr; seq 50000")?;
    spec["process"]["user"] = json!({"uid": 1000, "gid": 1000});
    let result = env.create_with(BERTH, "c", &spec, terminal(""))?.run()?;
    let expected = format!("/dev/pts/0\na\nb\nc\n{}", numbers(50_000)).replace('\n', "\r\n");
    assert!(result.status == 0 && result.stdout == expected, "{:.200}", result.stdout);
    env.assert_clean()
}

#[test]
fn input_for_a_terminal_that_has_gone_is_dropped() -> Result<()> {
    let env = TestEnv::new()?;
    let task = env.launch("c", &env.spec(IDLE)?)?;
    let stdin = fifo(&env, "in")?;
    let exec = task.add_exec(
        "e",
        &task.process("stty raw -echo; echo ready; exec sleep 600"),
        terminal(&stdin),
    )?;
    exec.start()?;
    exec.await_output("ready")?;
    std::fs::File::options().write(true).open(env.path(&stdin))?.write_all(&[b'x'; 60_000])?;
    exec.kill(crate::SIGKILL)?;
    assert_eq!([exec.wait()?, exec.delete()?], [137, 137]);
    assert_eq!(task.exec("echo served")?, "served");
    Ok(())
}

#[test]
fn a_terminal_that_is_closed_and_opened_again_still_delivers() -> Result<()> {
    let env = TestEnv::new()?;
    let script = "exec </dev/null >/dev/null 2>&1; touch /tmp/closed; until [ -e /tmp/go ]; do sleep 0.01; done; seq 20000 >/dev/console";
    let task = env.create_with(BERTH, "c", &env.spec(script)?, terminal(""))?;
    task.start()?;
    task.exec("until [ -e /tmp/closed ]; do sleep 0.01; done; touch /tmp/go")?;
    assert_eq!(task.wait()?, 0);
    assert!(task.output()? == numbers(20_000).replace('\n', "\r\n"));
    Ok(())
}

#[test]
fn an_execs_terminal_comes_from_the_containers_devpts_whatever_dev_ptmx_is() -> Result<()> {
    let env = TestEnv::native()?;
    let task = env.launch("c", &env.spec(IDLE)?)?;
    task.exec("ln -sf /etc/passwd /dev/ptmx")?;
    assert_eq!(task.add_exec("e", &task.process("tty"), terminal(""))?.run()?.ok()?, "/dev/pts/0");
    Ok(())
}

#[test]
fn the_end_of_its_input_hangs_a_terminal_up_as_under_the_stock_shim() -> Result<()> {
    let env = TestEnv::new()?;
    for (runtime, id) in [(BERTH, "berth"), (berth_integration::RUNC, "runc")] {
        let task = env.create_with(runtime, id, &env.spec(IDLE)?, Io::default())?;
        task.start()?;
        let stdin = fifo(&env, id)?;
        let writer = std::fs::File::options().read(true).write(true).open(env.path(&stdin))?;
        let stdout = fifo(&env, &format!("{id}.out"))?;
        let _reader = crate::reader(&env, &stdout)?;
        let exec = task.add_exec("e", &task.process(IDLE), Io { stdout, ..terminal(&stdin) })?;
        exec.start()?;
        exec.close_stdin()?;
        berth_integration::await_eq(|| task.exec("pidof sleep | wc -w"), "2")?;
        drop(writer);
        assert_eq!(exec.wait()?, 129, "{runtime}");
        task.remove()?;
    }
    Ok(())
}

#[test]
fn an_exec_gets_a_terminal_from_a_read_only_devpts() -> Result<()> {
    let env = TestEnv::new()?;
    let mut spec = env.spec(IDLE)?;
    crate::push(&mut spec["linux"]["readonlyPaths"], "/dev/pts".into());
    let task = env.launch("c", &spec)?;
    assert_eq!(task.add_exec("e", &task.process("tty"), terminal(""))?.run()?.ok()?, "/dev/pts/0");
    Ok(())
}
