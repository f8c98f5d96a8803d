//! Restarts and crashes of containerd and of the shim.

use anyhow::Result;
use berth_integration::{
    BERTH, CONTAINERDS, Events, Io, Options, Status, TestEnv, await_eq, eventually,
};
use serde_json::json;

use crate::{IDLE, MASK, SIGKILL, assert_contains, await_exit, reserving};

#[test]
fn a_task_keeps_its_cpu_and_its_execs_through_a_restart_of_every_containerd() -> Result<()> {
    for containerd in CONTAINERDS {
        let env = TestEnv::with(Options { containerd, ..Options::default() })?;
        let script = "trap 'echo during' USR1; echo before; while :; do sleep 600 & wait; done";
        let task = env.launch("c", &reserving(&env, script)?)?;
        let exec = task.add_exec("e", &task.process(IDLE), Io::default())?;
        exec.start()?;
        task.await_output("before")?;

        env.stop_containerd("KILL")?;
        env.kill("USR1", task.pid)?;
        task.await_output("before\nduring\n")?;
        env.start_containerd()?;
        task.reconnect()?;

        assert_eq!(task.exec(MASK)?, "1", "{containerd}");
        assert_contains(
            &Status::of(env.create("rival", &reserving(&env, IDLE)?))?.message,
            "CPU 1 is reserved by default/c",
        );
        exec.kill(SIGKILL)?;
        assert_eq!(exec.wait()?, 137);
        task.remove()?;
        env.assert_clean()?;
    }
    Ok(())
}

#[test]
fn an_exit_while_containerd_is_down_is_kept_and_announced_once() -> Result<()> {
    for containerd in CONTAINERDS {
        let env = TestEnv::with(Options { containerd, ..Options::default() })?;
        let task =
            env.launch("c", &env.spec("trap 'exit 42' USR1; echo ready; sleep 600 & wait")?)?;
        task.await_output("ready")?;
        env.stop_containerd("TERM")?;
        env.kill("USR1", task.pid)?;
        await_exit(&env, task.pid)?;

        env.start_containerd()?;
        let mut events = Events::subscribe(&env)?;
        assert_eq!(events.until("exit")?, ["exit c 42"], "{containerd}");
        task.reconnect()?;
        assert_eq!([task.wait()?, task.delete()?], [42, 42]);
        assert_eq!(events.until("delete")?, ["delete"]);
        env.assert_clean()?;
    }
    Ok(())
}

#[test]
fn a_killed_shim_leaves_nothing_and_the_neighbours_get_its_cpu_back() -> Result<()> {
    for containerd in CONTAINERDS {
        let env = TestEnv::with(Options { containerd, ..Options::default() })?;
        let owner = env.launch("owner", &reserving(&env, IDLE)?)?;
        let shim = env.shims()[0].pid;
        let shared = env.launch("shared", &env.spec(IDLE)?)?;
        owner.pause()?;
        let mut events = Events::subscribe(&env)?;
        env.kill("KILL", shim)?;
        assert!(events.until("delete")?.contains(&"exit owner 137".to_owned()), "{containerd}");
        assert_eq!(env.mask(shared.pid)?, "0-1");
        shared.remove()?;
        env.assert_clean()?;
    }
    Ok(())
}

#[test]
fn an_exit_status_outlives_the_shim() -> Result<()> {
    let env = TestEnv::new()?;
    let spec = env.spec("exit 42")?;
    let mut events = Events::subscribe(&env)?;
    env.launch("c", &spec)?;
    events.until("exit")?;
    env.kill("KILL", env.shims()[0].pid)?;
    assert_eq!(events.until("delete")?, ["exit c 42", "delete"]);
    env.assert_clean()
}

#[test]
fn a_claim_whose_container_died_unobserved_is_released() -> Result<()> {
    let env = TestEnv::new()?;
    let first = env.launch("first", &reserving(&env, IDLE)?)?;
    let shim = env.shims()[0].pid;
    env.kill("STOP", shim)?;
    env.kill("KILL", first.pid)?;

    let second = eventually(|| env.launch("second", &reserving(&env, IDLE)?))?;
    env.kill("CONT", shim)?;
    assert_eq!([first.wait()?, first.delete()?], [137, 137]);
    assert_eq!(env.run_spec(BERTH, &env.spec(MASK)?)?.ok()?, "0");
    second.remove()?;
    env.assert_clean()
}

#[test]
fn a_create_is_undone_when_containerd_or_the_shim_dies_in_the_middle() -> Result<()> {
    for victim in ["containerd", "shim"] {
        // A hook that runc started outlives runc, as it does under the stock shim.
        let env = if victim == "shim" { TestEnv::native()? } else { TestEnv::new()? };
        let mut spec = reserving(&env, IDLE)?;
        spec["root"] = json!({"path": berth_integration::ROOTFS, "readonly": true});
        spec["hooks"] = json!({"createRuntime": [{"path": "/bin/sh", "args": ["sh", "-c", "touch /run/tmp/hung; exec sleep 600"]}]});
        env.write("/run/tmp/spec.json", spec.to_string())?;
        let _client = env.daemon(
            "ctr",
            &["ctr", "run", "--null-io", "--runtime", BERTH, "--config", "/run/tmp/spec.json", "c"],
        )?;
        eventually(|| env.read("/run/tmp/hung"))?;
        assert_eq!(env.ledger("reserved").len(), 1);

        if victim == "containerd" {
            env.stop_containerd("KILL")?;
        } else {
            env.kill("KILL", env.shims()[0].pid)?;
        }
        env.assert_clean()?;
    }
    Ok(())
}

#[test]
fn a_stopped_shim_whose_task_containerd_deleted_exits_when_it_resumes() -> Result<()> {
    let env = TestEnv::new()?;
    env.launch("c", &reserving(&env, IDLE)?)?;
    let shim = env.shims()[0].pid;
    env.kill("STOP", shim)?;
    env.stop_containerd("KILL").and_then(|()| env.start_containerd())?;
    await_eq(|| Ok(env.path(env.bundle("c")).exists()), false)?;
    env.kill("CONT", shim)?;
    env.assert_clean()
}

#[test]
fn replacing_the_binary_does_not_disturb_a_running_shim() -> Result<()> {
    let env = TestEnv::new()?;
    let copy = "/var/lib/bin/containerd-shim-berth-v2";
    env.sh(&format!("install -D $(command -v containerd-shim-berth-v2) {copy}"))?;
    let task = env.create_with(copy, "c", &env.spec(IDLE)?, Io::to_file())?;
    task.start()?;
    env.sh(&format!("mv {copy} {copy}.old; cp /bin/false {copy}"))?;
    assert_eq!(task.exec("echo served")?, "served");
    Ok(())
}
