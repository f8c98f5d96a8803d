//! Checks cannot hurt the application.

use anyhow::Result;
use berth_integration::{
    BERTH, Bed, Events, Io, Options, Pod, RUNC, RuncOptions, await_eq, patience, with_deadline,
};

use crate::{IDLE, SIGKILL, SIGTERM, await_file, count_of, limited};

/// Holds some MiB, and then makes `/tmp/MARK`.
fn hold(mebibytes: u32, mark: &str) -> String {
    let reader = format!("head -c 1 >/dev/null; touch /tmp/{mark}; sleep 600");
    format!("dd if=/dev/zero bs={mebibytes}M count=1 | ({reader})")
}

#[test]
fn a_check_that_does_not_fit_beside_the_application_dies_in_its_place() -> Result<()> {
    let bed = Bed::new()?;
    let task = bed.launch("c", &limited(&bed, &hold(22, "ready"), 32)?)?;
    await_file(&bed, task.pid, "/tmp/ready")?;
    let mut events = Events::subscribe(&bed)?;
    let check = task.process("exec dd if=/dev/zero of=/dev/null bs=14M count=1");
    assert_eq!(task.add_exec("check", &check, Io::to_file())?.run()?.status, 137);
    let events = events.until("exit")?;
    assert!(events.contains(&"oom".into()) && events.ends_with(&["exit check 137".into()]));
    assert_eq!(task.exec("cat /proc/[0-9]*/comm | grep -x dd")?, "dd");
    Ok(())
}

#[test]
fn a_killed_exec_takes_its_children_along_and_nobody_elses() -> Result<()> {
    kill_execs(Bed::new()?)
}

#[test]
#[ignore = "needs cgroup v1 or the guest: conda-forge builds crun without the eBPF that v2 takes"]
fn under_crun_a_killed_exec_takes_its_children_along_too() -> Result<()> {
    kill_execs(Bed::with(Options { engine: "crun", ..Options::default() })?)
}

fn kill_execs(bed: Bed) -> Result<()> {
    let task = bed.launch("c", &bed.spec(IDLE)?)?;
    task.exec("sleep 700 >&- 2>&- &")?;
    // A child may have a process group of its own. A daemon has left the session.
    let script = "setsid sleep 701 & (sleep 800 &); berth-probe group sleep 800 & sleep 800; true";
    for (round, signal) in [(1, SIGKILL), (2, SIGTERM)] {
        let exec = task.add_exec("e", &task.process(script), Io::to_file())?;
        exec.start()?;
        await_eq(|| Ok(["sleep 800", "sleep 701"].map(|it| count_of(&bed, it))), [3, round])?;
        exec.kill(signal)?;
        assert_eq!([exec.wait()?, exec.delete()?], [128 + signal; 2]);
        await_eq(|| Ok(count_of(&bed, "sleep 800")), 0)?;
    }
    assert_eq!(["sleep 600", "sleep 700", "sleep 701"].map(|it| count_of(&bed, it)), [1, 1, 2]);
    Ok(())
}

#[test]
fn an_exec_leaves_the_shim_as_it_was_however_it_ends() -> Result<()> {
    let bed = Bed::with(Options { cri: true, ..Options::default() })?;
    bed.import_image("k8s.io")?;
    let pod = Pod::run(&bed, "berth", "p", &[])?;
    let app = pod.start("app", 0, IDLE)?;
    let shim = bed.shims()[0].pid;
    let bundle = format!("/run/containerd/io.containerd.runtime.v2.task/k8s.io/{}", app.id);
    let entries = || [bed.descriptors(shim), bed.list(&bundle).len()];
    let [descriptors, files] = entries();
    for script in ["true", "exit 3", "kill -SEGV $$", "exec /missing", "yes | head -c 300000"] {
        app.probe(script, 60)?;
    }
    assert!(app.probe("sleep 800; true", 1).is_err());
    let left = || {
        let children = bed.read(format!("/proc/{shim}/task/{shim}/children"))?;
        let grown = [entries()[0].saturating_sub(descriptors), entries()[1] - files];
        Ok((children.split_whitespace().count(), grown, count_of(&bed, "sleep 800")))
    };
    await_eq(left, (2, [0, 0], 0))
}

#[test]
fn an_execs_background_child_is_heard_for_a_while_and_then_runs_on() -> Result<()> {
    let bed = Bed::new()?;
    let task = bed.launch("c", &bed.spec(IDLE)?)?;
    let after = |mark| format!("until [ -e /tmp/{mark} ]; do sleep 0.01; done");
    let script = format!(
        "({}; echo heard; {}; seq 100000 && touch /tmp/done) &",
        after("exited"),
        after("deleted")
    );
    let exec = task.add_exec("e", &task.process(&script), Io::to_file())?;
    exec.start()?;
    assert_eq!(exec.wait()?, 0);
    bed.write(format!("/proc/{}/root/tmp/exited", task.pid), "")?;
    exec.delete()?;
    // An emulated machine may take longer for that than the stream stays open.
    assert!(exec.output()? == "heard\n" || berth_integration::is_guest());
    bed.write(format!("/proc/{}/root/tmp/deleted", task.pid), "")?;
    await_file(&bed, task.pid, "/tmp/done")?;
    bed.await_log("what its children still write is dropped")
}

#[test]
fn an_exec_that_never_ran_has_the_stock_shims_state_and_status() -> Result<()> {
    let bed = Bed::new()?;
    for runtime in [BERTH, RUNC] {
        let task = bed.create_with(runtime, "c", &bed.spec(IDLE)?, Io::default())?;
        task.start()?;
        assert_eq!(task.add_exec("e", &task.process("exit 3"), Io::default())?.delete()?, 0);
        let missing = serde_json::json!({"args": ["missing"], "cwd": "/"});
        let exec = task.add_exec("e", &missing, Io::default())?;
        assert!(exec.start().is_err());
        assert_eq!(exec.state()?.status, 1, "{runtime}");
        task.remove()?;
    }
    Ok(())
}

#[test]
fn a_delegated_exec_that_is_cancelled_does_not_run_on() -> Result<()> {
    let bed = Bed::new()?;
    // The process runs already, and the runtime has yet to say so.
    let runtime = r#"#!/bin/sh
        runc "$@" || exit
        case " $* " in *" exec "*) touch /run/launched; exec sleep 900 ;; esac"#;
    bed.write("/run/slow-runc", runtime)?;
    bed.sh("chmod +x /run/slow-runc")?;
    let options = RuncOptions { binary_name: "/run/slow-runc".into(), ..RuncOptions::default() };
    let task = bed.create_with(BERTH, "c", &bed.spec(IDLE)?, Io { options, ..Io::default() })?;
    task.start()?;
    let exec = task.add_exec("e", &task.process("sleep 800 & sleep 800; true"), Io::default())?;
    assert!(with_deadline(patience() / 10, || exec.start()).is_err());
    assert!(bed.path("/run/launched").exists());
    await_eq(|| Ok(["sleep 800", "sleep 900"].map(|it| count_of(&bed, it))), [0, 0])?;
    task.remove()?;
    bed.assert_clean()
}
