//! A process that waits in splice(2) or sendfile(2) holds its pipe's lock. That stalls one stream.

use std::io::Write;

use anyhow::{Context, Result};
use berth_integration::{BERTH, Io, ProcessInfo, ROOTFS, Task, TestEnv, await_eq, eventually};

use crate::{GROUP, IDLE, SIGKILL, annotated, await_file, fifo, numbers, reader, within};

/// Waits until a process that runs `command` sleeps, and returns its pid.
fn await_asleep(env: &TestEnv, command: &str) -> Result<u32> {
    eventually(|| {
        let is_it = |it: &ProcessInfo| it.program() != "sh" && it.command.ends_with(command);
        let found = env.processes().into_iter().find(is_it);
        let pid = found.context("it does not run yet")?.pid;
        env.status(pid, "State")?.starts_with(['S', 'D']).then_some(pid).context("it is awake")
    })
}

/// Has the task's script go on from [`AWAIT_GO`], and then runs `until_held` while the shim is stopped.
/// So the shim finds output in a pipe that is locked.
fn hold(env: &TestEnv, task: &Task<'_>, until_held: impl FnOnce() -> Result<u32>) -> Result<u32> {
    let shim = env.shims()[0].pid;
    env.kill("STOP", shim)?;
    env.write(format!("/proc/{}/root/tmp/go", task.pid), "")?;
    let holder = until_held();
    env.kill("CONT", shim).and(holder)
}

const AWAIT_GO: &str = "until [ -e /tmp/go ]; do usleep 5000; done";

fn await_holder(env: &TestEnv, task: &Task<'_>) -> Result<u32> {
    await_file(env, task.pid, "/tmp/held").and_then(|()| await_asleep(env, " /tmp/held"))
}

/// The task's calls are answered, and another container in its shim runs with all its output.
fn assert_served(env: &TestEnv, task: &Task<'_>) -> Result<()> {
    assert_eq!((task.state()?.status, task.exec("echo served")?), (2, "served".into()));
    task.metrics().and(task.pids()).and(task.close_stdin())?;
    let other = env.run_spec(BERTH, &annotated(env, "seq 100000", &[GROUP])?)?;
    assert!(other.status == 0 && other.stdout == numbers(100_000));
    Ok(())
}

fn start<'a>(env: &'a TestEnv, script: &str, io: Io) -> Result<Task<'a>> {
    let task = env.create_with(BERTH, "c", &annotated(env, script, &[GROUP])?, io)?;
    task.start().map(|_| task)
}

#[test]
fn busybox_cat_on_an_idle_socket_stalls_no_call_and_can_be_killed() -> Result<()> {
    let env = TestEnv::new()?;
    let server = "nc -l -p 7 -e sh -c 'echo first >&3; exec cat >&3'";
    let client = "until nc 127.0.0.1 7 -e sleep 600 2>&-; do :; done";
    let task = start(&env, &format!("{AWAIT_GO}; exec 3>&1; {server} & {client}"), Io::to_file())?;
    hold(&env, &task, || await_asleep(&env, "cat"))?;
    assert_served(&env, &task)?;
    task.kill(SIGKILL)?;
    assert_eq!([task.wait()?, task.delete()?], [137, 137]);
    assert!(task.output()?.contains("first"));
    env.assert_clean()
}

#[test]
fn a_held_output_stalls_no_call_and_loses_nothing_once_it_is_let_go() -> Result<()> {
    let env = TestEnv::new()?;
    for fd in [1, 2] {
        let path = fifo(&env, &format!("out{fd}"))?;
        let output = reader(&env, &path)?;
        // The shell's own stderr is closed, or it would report the kill there.
        let probe = format!("(exec berth-probe hold {fd} /tmp/held {fd}>&9)");
        let script = format!("exec 9>&{fd} 2>&-; {AWAIT_GO}; echo a >&9; {probe}; echo b >&9");
        let (stdout, stderr) = if fd == 1 { (path, String::new()) } else { (String::new(), path) };
        let task = start(&env, &script, Io { stdout, stderr, ..Io::default() })?;
        let holder = hold(&env, &task, || await_holder(&env, &task))?;
        assert_served(&env, &task)?;
        env.kill("KILL", holder)?;
        assert_eq!(std::io::read_to_string(output)?, "a\nb\n");
        assert_eq!([task.wait()?, task.delete()?], [0, 0]);
    }
    env.assert_clean()
}

#[test]
fn a_held_stdin_stalls_no_call() -> Result<()> {
    let env = TestEnv::new()?;
    let stdin = fifo(&env, "in")?;
    let task = start(
        &env,
        "exec berth-probe hold 0 /tmp/held",
        Io { stdin: stdin.clone(), ..Io::default() },
    )?;
    let mut input = std::fs::File::options().write(true).open(env.path(&stdin))?;
    await_holder(&env, &task)?;
    input.write_all(b"the splice takes this, and keeps the lock")?;
    await_eq(|| Ok(rustix::io::ioctl_fionread(&input)?), 0)?;
    task.exec("true")?;
    input.write_all(b"so this cannot follow")?;
    assert_served(&env, &task)?;
    task.remove().and_then(|()| env.assert_clean())
}

#[test]
fn sigkill_ends_an_init_that_waits_for_a_lock_that_its_child_holds() -> Result<()> {
    let env = TestEnv::new()?;
    let script = format!("berth-probe hold 1 /tmp/held & {AWAIT_GO}; echo blocked; {IDLE}");
    let task = start(&env, &script, Io::to_file())?;
    await_holder(&env, &task)?;
    env.write(format!("/proc/{}/root/tmp/go", task.pid), "")?;
    await_eq(|| Ok(env.status(task.pid, "State")?.remove(0)), 'D')?;
    task.remove().and_then(|()| env.assert_clean())
}

#[test]
fn an_exec_ends_though_its_child_holds_its_output() -> Result<()> {
    let env = TestEnv::new()?;
    let task = start(&env, IDLE, Io::default())?;
    let script = format!("{AWAIT_GO}; echo a; berth-probe hold 1 /tmp/held & exit 3");
    let exec = task.add_exec("e", &task.process(&script), Io::to_file())?;
    exec.start()?;
    hold(&env, &task, || await_holder(&env, &task))?;
    assert_eq!(within(8, || Ok([exec.wait()?, exec.delete()?]))?, [3, 3]);
    env.await_log("e: a stream is blocked")?;
    assert_served(&env, &task)?;
    task.remove().and_then(|()| env.assert_clean())
}

#[test]
fn a_client_that_holds_a_fifo_stalls_no_call_and_no_delete() -> Result<()> {
    let env = TestEnv::new()?;
    let _pod = env.launch("pod", &annotated(&env, IDLE, &[GROUP])?)?;
    for name in ["stdin", "stdout"] {
        let path = fifo(&env, name)?;
        let io = match name {
            "stdin" => Io { stdin: path.clone(), ..Io::default() },
            _ => Io { stdout: path.clone(), ..Io::default() },
        };
        let task = start(&env, &format!("{AWAIT_GO}; echo a; {IDLE}"), io)?;
        let script = format!("exec {ROOTFS}/bin/berth-probe hold 1 /run/{name}.held 1<>{path}");
        let client = env.daemon("client", &["sh", "-c", &script])?;
        eventually(|| env.read(format!("/run/{name}.held")))?;
        hold(&env, &task, || await_asleep(&env, ".held"))?;
        assert_served(&env, &task)?;
        task.remove().and_then(|()| env.stop(client, "KILL"))?;
    }
    Ok(())
}
