//! Execs, such as health checks, cannot harm the application.

use anyhow::Result;
use berth_integration::{
    BERTH, Events, Io, Options, Pod, RUNC, RuncOptions, TestEnv, await_eq, default_timeout,
    with_deadline,
};

use crate::{IDLE, SIGKILL, SIGTERM, await_file, count_of, limited};

/// A script that allocates some MiB, keeps them, and creates `/tmp/MARK`.
fn allocate(mebibytes: u32, mark: &str) -> String {
    let reader = format!("head -c 1 >/dev/null; touch /tmp/{mark}; sleep 600");
    format!("dd if=/dev/zero bs={mebibytes}M count=1 | ({reader})")
}

#[test]
fn an_exec_that_exceeds_the_memory_limit_is_killed_instead_of_the_application() -> Result<()> {
    let env = TestEnv::new()?;
    let task = env.launch("c", &limited(&env, &allocate(22, "ready"), 32)?)?;
    await_file(&env, task.pid, "/tmp/ready")?;
    let mut events = Events::subscribe(&env)?;
    let check = task.process("exec dd if=/dev/zero of=/dev/null bs=14M count=1");
    assert_eq!(task.add_exec("check", &check, Io::to_file())?.run()?.status, 137);
    let events = events.until("exit")?;
    assert!(events.contains(&"oom".into()) && events.ends_with(&["exit check 137".into()]));
    assert_eq!(task.exec("cat /proc/[0-9]*/comm | grep -x dd")?, "dd");
    Ok(())
}

#[test]
fn killing_an_exec_kills_its_children_and_no_other_process() -> Result<()> {
    kill_execs(TestEnv::new()?)
}

#[test]
#[ignore = "needs cgroup v1 or the guest: conda-forge builds crun without the eBPF that v2 takes"]
fn under_crun_killing_an_exec_kills_its_children_too() -> Result<()> {
    kill_execs(TestEnv::with(Options { engine: "crun", ..Options::default() })?)
}

fn kill_execs(env: TestEnv) -> Result<()> {
    let task = env.launch("c", &env.spec(IDLE)?)?;
    task.exec("sleep 700 >&- 2>&- &")?;
    // A child may have a process group of its own. A daemon has left the session.
    let script = "setsid sleep 701 & (sleep 800 &); berth-probe group sleep 800 & sleep 800; true";
    for (iteration, signal) in [(1, SIGKILL), (2, SIGTERM)] {
        let exec = task.add_exec("e", &task.process(script), Io::to_file())?;
        exec.start()?;
        await_eq(|| Ok(["sleep 800", "sleep 701"].map(|it| count_of(&env, it))), [3, iteration])?;
        exec.kill(signal)?;
        assert_eq!([exec.wait()?, exec.delete()?], [128 + signal; 2]);
        await_eq(|| Ok(count_of(&env, "sleep 800")), 0)?;
    }
    assert_eq!(["sleep 600", "sleep 700", "sleep 701"].map(|it| count_of(&env, it)), [1, 1, 2]);
    Ok(())
}

#[test]
fn an_exec_leaves_the_shim_as_it_was_however_it_ends() -> Result<()> {
    let env = TestEnv::with(Options { cri: true, ..Options::default() })?;
    env.import_image("k8s.io")?;
    let pod = Pod::run(&env, "berth", "p", &[])?;
    let app = pod.start("app", 0, IDLE)?;
    let shim = env.shims()[0].pid;
    let bundle = format!("/run/containerd/io.containerd.runtime.v2.task/k8s.io/{}", app.id);
    let entries = || [env.descriptors(shim), env.list(&bundle).len()];
    let [descriptors, files] = entries();
    for script in ["true", "exit 3", "kill -SEGV $$", "exec /missing", "yes | head -c 300000"] {
        app.probe(script, 60)?;
    }
    assert!(app.probe("sleep 800; true", 1).is_err());
    let left = || {
        let children = env.read(format!("/proc/{shim}/task/{shim}/children"))?;
        let grown = [entries()[0].saturating_sub(descriptors), entries()[1] - files];
        Ok((children.split_whitespace().count(), grown, count_of(&env, "sleep 800")))
    };
    await_eq(left, (2, [0, 0], 0))
}

#[test]
fn an_execs_background_child_is_relayed_for_a_while_and_then_keeps_running() -> Result<()> {
    let env = TestEnv::new()?;
    let task = env.launch("c", &env.spec(IDLE)?)?;
    let after = |mark| format!("until [ -e /tmp/{mark} ]; do sleep 0.01; done");
    let script = format!(
        "({}; echo heard; {}; seq 100000 && touch /tmp/done) &",
        after("exited"),
        after("deleted")
    );
    let exec = task.add_exec("e", &task.process(&script), Io::to_file())?;
    exec.start()?;
    assert_eq!(exec.wait()?, 0);
    env.write(format!("/proc/{}/root/tmp/exited", task.pid), "")?;
    exec.delete()?;
    // In the guest, the stream may close before the child has written.
    assert!(exec.output()? == "heard\n" || berth_integration::is_guest());
    env.write(format!("/proc/{}/root/tmp/deleted", task.pid), "")?;
    await_file(&env, task.pid, "/tmp/done")?;
    env.await_log("what its children still write is dropped")
}

#[test]
fn an_exec_that_never_ran_has_the_stock_shims_state_and_status() -> Result<()> {
    let env = TestEnv::new()?;
    for runtime in [BERTH, RUNC] {
        let task = env.create_with(runtime, "c", &env.spec(IDLE)?, Io::default())?;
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
fn a_delegated_exec_that_is_cancelled_is_killed() -> Result<()> {
    let env = TestEnv::new()?;
    // This runtime starts the process, and then hangs instead of returning.
    let runtime = r#"#!/bin/sh
        runc "$@" || exit
        case " $* " in *" exec "*) touch /run/launched; exec sleep 900 ;; esac"#;
    env.write("/run/slow-runc", runtime)?;
    env.sh("chmod +x /run/slow-runc")?;
    let options = RuncOptions { binary_name: "/run/slow-runc".into(), ..RuncOptions::default() };
    let task = env.create_with(BERTH, "c", &env.spec(IDLE)?, Io { options, ..Io::default() })?;
    task.start()?;
    let exec = task.add_exec("e", &task.process("sleep 800 & sleep 800; true"), Io::default())?;
    assert!(with_deadline(default_timeout() / 10, || exec.start()).is_err());
    assert!(env.path("/run/launched").exists());
    await_eq(|| Ok(["sleep 800", "sleep 900"].map(|it| count_of(&env, it))), [0, 0])?;
    task.remove()?;
    env.assert_clean()
}
