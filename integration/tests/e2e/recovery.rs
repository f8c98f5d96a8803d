//! Restarts and crashes of containerd and of the shim.

use anyhow::Result;
use berth_integration::{
    BERTH, Bed, CONTAINERDS, Events, Io, Options, Status, await_eq, eventually,
};
use serde_json::json;

use crate::{IDLE, MASK, SIGKILL, assert_contains, await_death, reserving};

#[test]
fn a_task_keeps_its_cpu_and_its_execs_through_a_restart_of_every_containerd() -> Result<()> {
    for containerd in CONTAINERDS {
        let bed = Bed::with(Options { containerd, ..Options::default() })?;
        let script = "trap 'echo during' USR1; echo before; while :; do sleep 600 & wait; done";
        let task = bed.launch("c", &reserving(&bed, script)?)?;
        let exec = task.add_exec("e", &task.process(IDLE), Io::default())?;
        exec.start()?;
        task.await_output("before")?;

        bed.stop_containerd("KILL")?;
        bed.kill("USR1", task.pid)?;
        task.await_output("before\nduring\n")?;
        bed.start_containerd()?;
        task.reconnect()?;

        assert_eq!(task.exec(MASK)?, "1", "{containerd}");
        assert_contains(
            &Status::of(bed.create("rival", &reserving(&bed, IDLE)?))?.message,
            "default/c holds 1",
        );
        exec.kill(SIGKILL)?;
        assert_eq!(exec.wait()?, 137);
        task.remove()?;
        bed.assert_clean()?;
    }
    Ok(())
}

#[test]
fn an_exit_while_containerd_is_away_is_kept_and_announced_once() -> Result<()> {
    for containerd in CONTAINERDS {
        let bed = Bed::with(Options { containerd, ..Options::default() })?;
        let task =
            bed.launch("c", &bed.spec("trap 'exit 42' USR1; echo ready; sleep 600 & wait")?)?;
        task.await_output("ready")?;
        bed.stop_containerd("TERM")?;
        bed.kill("USR1", task.pid)?;
        await_death(&bed, task.pid)?;

        bed.start_containerd()?;
        let mut events = Events::subscribe(&bed)?;
        assert_eq!(events.until("exit")?, ["exit c 42"], "{containerd}");
        task.reconnect()?;
        assert_eq!([task.wait()?, task.delete()?], [42, 42]);
        assert_eq!(events.until("delete")?, ["delete"]);
        bed.assert_clean()?;
    }
    Ok(())
}

#[test]
fn a_killed_shim_leaves_nothing_and_the_neighbours_get_its_cpu_back() -> Result<()> {
    for containerd in CONTAINERDS {
        let bed = Bed::with(Options { containerd, ..Options::default() })?;
        let owner = bed.launch("owner", &reserving(&bed, IDLE)?)?;
        let shim = bed.shims()[0].pid;
        let shared = bed.launch("shared", &bed.spec(IDLE)?)?;
        owner.pause()?;
        let mut events = Events::subscribe(&bed)?;
        bed.kill("KILL", shim)?;
        assert!(events.until("delete")?.contains(&"exit owner 137".to_owned()), "{containerd}");
        assert_eq!(bed.mask(shared.pid)?, "0-1");
        shared.remove()?;
        bed.assert_clean()?;
    }
    Ok(())
}

#[test]
fn an_exit_status_outlives_the_shim() -> Result<()> {
    let bed = Bed::new()?;
    let spec = bed.spec("exit 42")?;
    let mut events = Events::subscribe(&bed)?;
    bed.launch("c", &spec)?;
    events.until("exit")?;
    bed.kill("KILL", bed.shims()[0].pid)?;
    assert_eq!(events.until("delete")?, ["exit c 42", "delete"]);
    bed.assert_clean()
}

#[test]
fn a_claim_whose_container_died_unobserved_is_taken_back() -> Result<()> {
    let bed = Bed::new()?;
    let first = bed.launch("first", &reserving(&bed, IDLE)?)?;
    let shim = bed.shims()[0].pid;
    bed.kill("STOP", shim)?;
    bed.kill("KILL", first.pid)?;

    let second = eventually(|| bed.launch("second", &reserving(&bed, IDLE)?))?;
    bed.kill("CONT", shim)?;
    assert_eq!([first.wait()?, first.delete()?], [137, 137]);
    assert_eq!(bed.run_spec(BERTH, &bed.spec(MASK)?)?.ok()?, "0");
    second.remove()?;
    bed.assert_clean()
}

#[test]
fn a_create_is_undone_when_containerd_or_the_shim_dies_in_the_middle() -> Result<()> {
    for victim in ["containerd", "shim"] {
        // A hook that runc started outlives runc, as it does under the stock shim.
        let bed = if victim == "shim" { Bed::native()? } else { Bed::new()? };
        let mut spec = reserving(&bed, IDLE)?;
        spec["root"] = json!({"path": berth_integration::ROOTFS, "readonly": true});
        spec["hooks"] = json!({"createRuntime": [{"path": "/bin/sh", "args": ["sh", "-c", "touch /run/tmp/hung; exec sleep 600"]}]});
        bed.write("/run/tmp/spec.json", spec.to_string())?;
        let _client = bed.daemon(
            "ctr",
            &["ctr", "run", "--null-io", "--runtime", BERTH, "--config", "/run/tmp/spec.json", "c"],
        )?;
        eventually(|| bed.read("/run/tmp/hung"))?;
        assert_eq!(bed.ledger("reserved").len(), 1);

        if victim == "containerd" {
            bed.stop_containerd("KILL")?;
        } else {
            bed.kill("KILL", bed.shims()[0].pid)?;
        }
        bed.assert_clean()?;
    }
    Ok(())
}

#[test]
fn a_shim_that_a_new_containerd_gives_up_on_leaves_when_it_runs_again() -> Result<()> {
    let bed = Bed::new()?;
    bed.launch("c", &reserving(&bed, IDLE)?)?;
    let shim = bed.shims()[0].pid;
    bed.kill("STOP", shim)?;
    bed.stop_containerd("KILL").and_then(|()| bed.start_containerd())?;
    await_eq(|| Ok(bed.path(bed.bundle("c")).exists()), false)?;
    bed.kill("CONT", shim)?;
    bed.assert_clean()
}

#[test]
fn replacing_the_binary_does_not_disturb_a_running_shim() -> Result<()> {
    let bed = Bed::new()?;
    let copy = "/var/lib/bin/containerd-shim-berth-v2";
    bed.sh(&format!("install -D $(command -v containerd-shim-berth-v2) {copy}"))?;
    let task = bed.create_with(copy, "c", &bed.spec(IDLE)?, Io::to_file())?;
    task.start()?;
    bed.sh(&format!("mv {copy} {copy}.old; cp /bin/false {copy}"))?;
    assert_eq!(task.exec("echo served")?, "served");
    Ok(())
}
