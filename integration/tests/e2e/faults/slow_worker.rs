//! A worker that has answered, and is slow to exit. Until then it can be the parent of what it forked.

use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result};
use berth_integration::{Io, Options, Process, TestEnv, await_eq};
use serde_json::json;

use crate::{IDLE, with_user_namespace};

const ANSWERED: &str = "launch.exit";
const PROGRAM: [&str; 2] = ["/bin/berth-probe", "die-with-parent"];
/// How long a start that does not wait for the worker is given to show it.
const HEAD_START: Duration = Duration::from_secs(1);

fn native_with_failpoints() -> Result<TestEnv> {
    TestEnv::with(Options { engine: "native", failpoints: true, ..Options::default() })
}

/// Returns the worker that has stopped at [`ANSWERED`].
fn stopped_worker(env: &TestEnv) -> Result<u32> {
    let worker = env.await_hit(ANSWERED)?;
    await_eq(|| Ok(env.status(worker, "State")?.remove(0)), 'T').map(|()| worker)
}

/// Starts [`PROGRAM`] while its worker is stopped, and asserts that it outlives the worker.
fn assert_outlives_worker(env: &TestEnv, process: &Process<'_>) -> Result<()> {
    let (is_ready, ready) = mpsc::channel();
    let pid = std::thread::scope(|scope| {
        let resumer = scope.spawn(move || {
            let worker = stopped_worker(env)?;
            let _ = ready.recv_timeout(HEAD_START);
            env.kill("CONT", worker)?;
            await_eq(|| Ok(env.status(worker, "State").is_err()), true)
        });
        let pid = process.start()?;
        process.await_output("ready")?;
        let _ = is_ready.send(());
        resumer.join().expect("the thread panicked").map(|()| pid)
    })?;
    await_eq(|| Ok(env.status(pid, "State")?.remove(0)), 'S').context("it has been killed")?;
    assert_eq!(env.status(pid, "PPid")?, env.shims()[0].pid.to_string());
    process.kill(9).and_then(|()| process.wait()).map(drop)
}

#[test]
fn its_exit_sends_init_no_parent_death_signal() -> Result<()> {
    let env = native_with_failpoints()?;
    let mut spec = env.spec("")?;
    spec["process"]["args"] = json!(PROGRAM);
    env.arm(ANSWERED, "stop")?;
    let task = env.create("c", &spec)?;
    assert_outlives_worker(&env, &task)?;
    task.delete().and_then(|_| env.assert_clean())
}

#[test]
fn its_exit_sends_an_exec_in_a_user_namespace_no_parent_death_signal() -> Result<()> {
    let env = native_with_failpoints()?;
    let mut spec = env.spec(IDLE)?;
    with_user_namespace(&mut spec);
    let task = env.launch("c", &spec)?;
    let mut process = task.process("");
    process["args"] = json!(PROGRAM);
    env.arm(ANSWERED, "stop")?;
    assert_outlives_worker(&env, &task.add_exec("e", &process, Io::to_file())?)?;
    task.remove().and_then(|()| env.assert_clean())
}

#[test]
fn one_that_stays_stopped_does_not_keep_its_container_from_being_removed() -> Result<()> {
    let env = native_with_failpoints()?;
    env.arm(ANSWERED, "stop")?;
    let task = env.create("c", &env.spec(IDLE)?)?;
    stopped_worker(&env)?;
    task.remove().and_then(|()| env.assert_clean())
}
