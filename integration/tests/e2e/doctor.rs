//! `berth doctor`.

use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use berth_integration::{BERTH, Io, Options, RUNC, TestEnv};

use crate::{IDLE, assert_contains, await_exit, findings, reserving, soak_iterations};

#[test]
fn a_healthy_host_passes_and_only_those_that_run_on_a_reserved_cpu_are_named() -> Result<()> {
    let env = TestEnv::new()?;
    env.launch("web", &env.spec(IDLE)?)?;
    assert_eq!(findings(&env, "warn")? + &findings(&env, "fail")?, "");
    env.launch("db", &reserving(&env, IDLE)?)?;
    let idle = env.daemon("idle", &["taskset", "-c", "1", "sleep", "700"])?;
    berth_integration::await_eq(|| env.status(idle.pid, "Name"), "sleep")?;
    assert_eq!(findings(&env, "warn")?, "");

    let mut spec = env.spec("while :; do :; done")?;
    spec["linux"]["resources"]["cpu"]["cpus"] = "1".into();
    let busy = env.create_with(RUNC, "busy", &spec, Io::default())?.start()?;
    let expected =
        format!("foreigners: 1 other process ran on the reserved CPUs 1: sh ({busy}) for ");
    assert_contains(&findings(&env, "warn")?, &expected);
    assert_eq!(findings(&env, "fail")?, "");
    Ok(())
}

#[test]
fn drift_from_the_ledger_is_found_and_repaired() -> Result<()> {
    let env = TestEnv::new()?;
    let db = env.launch("db", &reserving(&env, IDLE)?)?;
    let shim = env.shims()[0].pid;
    let web = env.launch("web", &env.spec(IDLE)?)?;
    env.write(
        format!("{}/cpuset.cpus", env.cgroup_dir("cpuset", &env.cgroup_of("shared", "web"))),
        "0-1",
    )?;
    env.sh(&format!("taskset -p 3 {shim}; echo '{{' >/run/berth/ledger/pooled/gone.json"))?;
    let failures = findings(&env, "fail")?;
    for part in [
        "default/web has CPUs 0-1 instead of 0",
        &format!("shim {shim} can run on the reserved CPUs 1"),
        "gone.json\" blocks",
    ] {
        assert_contains(&failures, part);
    }
    assert_eq!(env.mask(web.pid)?, "0-1");
    env.berth("doctor --repair")?.ok()?;
    assert_eq!([env.mask(web.pid)?, env.mask(shim)?, env.mask(db.pid)?], ["0", "0", "1"]);

    // A reserved container dies while its shim is stopped.
    env.kill("STOP", shim)?;
    assert_contains(&findings(&env, "warn")?, "no response for default/db");
    env.kill("KILL", db.pid)?;
    berth_integration::await_eq(|| Ok(env.status(db.pid, "State")?.remove(0)), 'Z')?;
    assert_contains(&findings(&env, "fail")?, "default/db has exited, but still reserves CPUs 1");
    env.berth("doctor --repair")?.ok()?;
    assert_eq!(env.mask(web.pid)?, "0-1");
    env.kill("CONT", shim).and_then(|()| await_exit(&env, db.pid))?;
    db.wait().and(db.delete()).and(web.remove()).and(env.assert_clean())
}

#[test]
fn a_process_that_was_taken_out_of_its_cpuset_is_found() -> Result<()> {
    let env = TestEnv::with(Options { systemd: false, ..Options::default() })?;
    let task = env.launch("db", &reserving(&env, "sleep 700 & wait")?)?;
    berth_integration::await_eq(|| Ok(crate::count_of(&env, "sleep 700")), 1)?;
    let outside = env.cgroup_dir("cpuset", if env.is_cgroup_v2() { "/daemons" } else { "" });
    env.sh(&format!("echo {} >{outside}/cgroup.procs", task.pid))?;
    assert_contains(
        &findings(&env, "fail")?,
        &format!("can leave CPUs 1, in process {}", task.pid),
    );
    Ok(())
}

#[test]
fn bad_settings_a_missing_shim_and_a_handler_that_drops_annotations_fail() -> Result<()> {
    let env = TestEnv::with(Options {
        containerd: "containerd-1.6",
        wrapper: &["sh", "-c", r#"PATH=${PATH#*:} exec "$@""#, "sh"],
        ..Options::default()
    })?;
    env.set_settings("share_sytem = true")?;
    env.sh(r#"sed -i 's|, "berth.\*/\*"||' /run/containerd.toml"#)?;
    let failures = findings(&env, "fail")?;
    for part in [
        "share_sytem",
        "would not find containerd-shim-berth-v2",
        "drops annotations",
        "1.6 ignores runtime_path",
    ] {
        assert_contains(&failures, part);
    }
    Ok(())
}

#[test]
fn containerd_is_asked_for_what_it_has_loaded() -> Result<()> {
    const SET_UP: &str = "setup containerd --file /run/containerd.toml";
    for containerd in berth_integration::CONTAINERDS {
        let env = TestEnv::with(Options { containerd, cri: true, ..Options::default() })?;
        let restart = || env.stop_containerd("TERM").and_then(|()| env.start_containerd());
        env.sh("sed -i '/containerd.runtimes.berth/,$d' /run/containerd.toml")
            .and_then(|_| restart())?;
        let not_default =
            "kubernetes: CRI's default handler is \"runc\", whose pods stay on reserved CPUs\n";
        let stale = "kubernetes: containerd has not loaded berth's configuration from \"/run/containerd.toml\"\n";
        let await_warnings =
            |text: &str| berth_integration::await_eq(|| findings(&env, "warn"), text);
        await_warnings(not_default)?;

        env.berth(&format!("{SET_UP} --write --default"))?.ok()?;
        assert_eq!(findings(&env, "warn")?, format!("{stale}{not_default}"));
        assert!(!findings(&env, "ok")?.contains("kubernetes"));
        restart().and_then(|()| await_warnings(""))?;
        assert_contains(&findings(&env, "ok")?, "passes berth's annotations");

        env.berth(&format!("{SET_UP} --remove"))?.ok()?;
        assert_eq!(findings(&env, "warn")?, stale);
        env.sh("echo '[' >>/run/containerd.toml")?;
        assert_contains(&findings(&env, "warn")?, "would not start again");
    }
    Ok(())
}

#[test]
fn a_handler_with_another_cgroup_driver_than_the_default_gets_a_warning() -> Result<()> {
    let env = TestEnv::new()?;
    env.sh(&format!("echo 'options.SystemdCgroup = {}' >>/run/containerd.toml", !env.systemd))?;
    assert_contains(&findings(&env, "warn")?, "differ in SystemdCgroup");
    Ok(())
}

#[test]
fn containers_that_come_and_go_raise_no_alarm() -> Result<()> {
    let env = TestEnv::new()?;
    env.launch("web", &env.spec(IDLE)?)?;
    let is_over = AtomicBool::new(false);
    let churn = |spec: serde_json::Value| {
        while !is_over.load(Ordering::Relaxed) {
            env.run_spec(BERTH, &spec)?.ok()?;
        }
        anyhow::Ok(())
    };
    let specs = [env.spec("true")?, reserving(&env, "true")?];
    std::thread::scope(|scope| {
        let churning = specs.map(|spec| scope.spawn(|| churn(spec)));
        let audits = soak_iterations(15, 200).map(|_| env.berth_json("doctor"));
        let audits = audits.collect::<Result<Vec<_>>>();
        is_over.store(true, Ordering::Relaxed);
        let audits = audits?;
        let all = audits.iter().filter_map(serde_json::Value::as_array).flatten();
        let alarms = Vec::from_iter(all.filter(|finding| finding["status"] != "ok"));
        assert!(alarms.is_empty(), "{alarms:#?}");
        churning.into_iter().try_for_each(|thread| thread.join().expect("the churn panicked"))
    })
}
