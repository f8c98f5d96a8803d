//! An OOM event comes before the exit, and only for a kill by the kernel.

use anyhow::{Context, Result};
use berth_integration::{Bed, Events, Options, eventually};

use crate::{GLUTTON, IDLE, await_file, limited, rounds};

#[test]
fn an_oom_kill_is_announced_before_the_exit_and_also_without_one() -> Result<()> {
    let bed = Bed::new()?;
    let mut events = Events::subscribe(&bed)?;
    for _ in rounds(20) {
        assert_eq!(
            bed.create("c", &limited(&bed, &format!("exec {GLUTTON}"), 8)?)?.run()?.status,
            137
        );
        assert_eq!(events.until("delete")?, ["create", "start", "oom", "exit c 137", "delete"]);
    }
    let survivor = bed.launch("c", &limited(&bed, &format!("{GLUTTON}; {IDLE}"), 8)?)?;
    assert_eq!(events.until("oom")?, ["create", "start", "oom"]);
    survivor.remove()?;
    assert_eq!(events.until("delete")?, ["exit c 137", "delete"]);
    Ok(())
}

#[test]
fn neither_a_neighbours_oom_kill_nor_sigkill_is_taken_for_one() -> Result<()> {
    let bed = Bed::new()?;
    let task = bed.launch("c", &limited(&bed, IDLE, 8)?)?;
    let mut events = Events::subscribe(&bed)?;
    bed.create("neighbour", &limited(&bed, &format!("exec {GLUTTON}"), 8)?)?.run()?;
    assert_eq!(events.until("delete")?, ["create", "start", "oom", "exit neighbour 137", "delete"]);
    bed.kill("KILL", task.pid)?;
    assert_eq!(events.until("exit")?, ["exit c 137"]);
    Ok(())
}

#[test]
#[ignore = "needs the guest: systemd"]
fn an_oom_kill_is_announced_although_systemd_has_removed_the_cgroup() -> Result<()> {
    let bed = Bed::with(Options { systemd: true, ..Options::default() })?;
    let mut events = Events::subscribe(&bed)?;
    let script = format!("trap 'exec {GLUTTON}' USR1; touch /tmp/ready; sleep 600 & wait");
    // The second life has the same cgroup, and must not be blamed for the first.
    for (signal, expected) in [("USR1", &["oom", "exit c 137"][..]), ("KILL", &["exit c 137"])] {
        let task = bed.launch("c", &limited(&bed, &script, 8)?)?;
        await_file(&bed, task.pid, "/tmp/ready")?;
        events.until("start")?;
        let shim = bed.shims()[0].pid;
        bed.kill("STOP", shim).and(bed.kill(signal, task.pid))?;
        let dir = bed.path(bed.cgroup_dir("memory", &bed.cgroup_of("shared", "c")));
        eventually(|| (!dir.exists()).then_some(()).context("the cgroup is still there"))?;
        bed.kill("CONT", shim)?;
        assert_eq!(events.until("exit")?, expected);
        task.wait().and(task.delete())?;
        bed.assert_clean()?;
    }
    Ok(())
}
