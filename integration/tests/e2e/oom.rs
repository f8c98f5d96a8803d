//! An OOM event comes before the exit, and only for a kill by the kernel.

use anyhow::{Context, Result};
use berth_integration::{Events, Options, TestEnv, eventually};

use crate::{IDLE, MEMORY_HOG, await_file, iterations, limited};

#[test]
fn an_oom_kill_is_announced_before_the_exit_and_also_without_one() -> Result<()> {
    let env = TestEnv::new()?;
    let mut events = Events::subscribe(&env)?;
    for _ in iterations(20) {
        assert_eq!(
            env.create("c", &limited(&env, &format!("exec {MEMORY_HOG}"), 8)?)?.run()?.status,
            137
        );
        assert_eq!(events.until("delete")?, ["create", "start", "oom", "exit c 137", "delete"]);
    }
    let survivor = env.launch("c", &limited(&env, &format!("{MEMORY_HOG}; {IDLE}"), 8)?)?;
    assert_eq!(events.until("oom")?, ["create", "start", "oom"]);
    survivor.remove()?;
    assert_eq!(events.until("delete")?, ["exit c 137", "delete"]);
    Ok(())
}

#[test]
fn neither_a_neighbours_oom_kill_nor_sigkill_is_reported_as_an_oom_kill() -> Result<()> {
    let env = TestEnv::new()?;
    let task = env.launch("c", &limited(&env, IDLE, 8)?)?;
    let mut events = Events::subscribe(&env)?;
    env.create("neighbour", &limited(&env, &format!("exec {MEMORY_HOG}"), 8)?)?.run()?;
    assert_eq!(events.until("delete")?, ["create", "start", "oom", "exit neighbour 137", "delete"]);
    env.kill("KILL", task.pid)?;
    assert_eq!(events.until("exit")?, ["exit c 137"]);
    Ok(())
}

#[test]
#[ignore = "needs the guest: systemd"]
fn an_oom_kill_is_announced_although_systemd_has_removed_the_cgroup() -> Result<()> {
    let env = TestEnv::with(Options { systemd: true, ..Options::default() })?;
    let mut events = Events::subscribe(&env)?;
    let script = format!("trap 'exec {MEMORY_HOG}' USR1; touch /tmp/ready; sleep 600 & wait");
    // The second container has the same cgroup path, and must not inherit the first one's OOM kill.
    for (signal, expected) in [("USR1", &["oom", "exit c 137"][..]), ("KILL", &["exit c 137"])] {
        let task = env.launch("c", &limited(&env, &script, 8)?)?;
        await_file(&env, task.pid, "/tmp/ready")?;
        events.until("start")?;
        let shim = env.shims()[0].pid;
        env.kill("STOP", shim).and(env.kill(signal, task.pid))?;
        let dir = env.path(env.cgroup_dir("memory", &env.cgroup_of("shared", "c")));
        eventually(|| (!dir.exists()).then_some(()).context("the cgroup is still there"))?;
        env.kill("CONT", shim)?;
        assert_eq!(events.until("exit")?, expected);
        task.wait().and(task.delete())?;
        env.assert_clean()?;
    }
    Ok(())
}
