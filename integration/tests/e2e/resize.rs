//! `berth resize`.

use anyhow::Result;
use berth_integration::{Status, TestEnv};
use serde_json::json;

use crate::adoption::nomad_task;
use crate::holds::holding;
use crate::{IDLE, MASK, SIGKILL, assert_contains, cgroup_file, findings, history, reserving};

#[test]
fn a_container_gains_grows_shrinks_and_gives_up_a_reservation_in_its_cgroup() -> Result<()> {
    let env = TestEnv::new()?;
    env.override_cores("system = ''")?;
    let mut spec = env.spec(IDLE)?;
    spec["linux"]["resources"]["cpu"]["quota"] = 100_000.into();
    let db = env.launch("db", &spec)?;
    let after = |keys: &str| {
        env.berth(&format!("resize db {keys}"))?.ok()?;
        let file = if env.is_cgroup_v2() { "cpu.max" } else { "cpu.cfs_quota_us" };
        let is_limited = cgroup_file(&env, "shared", "db", file)?.starts_with("100000");
        let of_exec = db.exec(&format!("echo $({MASK}) [$BERTH_CPUS]"))?;
        anyhow::Ok(format!("{} {of_exec} {is_limited}", env.mask(db.pid)?))
    };
    assert_eq!(after("cpuset=1")?, "1 1 [1] false");
    assert_eq!(after("cores=1")?, "1 1 [1] false");
    assert_eq!(after("berth.cores=2")?, "0-1 0-1 [0-1] true");
    assert_eq!(after("cpuset=0")?, "0 0 [0] false");

    let web = env.launch("web", &env.spec(IDLE)?)?;
    assert_eq!((env.mask(web.pid)?, env.shim_masks()?), ("1".into(), vec!["1".into()]));
    assert_eq!(after("cores=0")?, "0-1 0-1 [] true");
    assert_eq!((env.mask(web.pid)?, findings(&env, "warn")?), ("0-1".into(), String::new()));
    assert_eq!(after("cpuset=1")?, "1 1 [1] false");
    assert_eq!(env.mask(web.pid)?, "0");
    assert_eq!(env.berth_json("ps db")?[0]["reason"], "berth resize cpuset=1");

    // The exit returns the CPU, though the container began without one.
    db.kill(SIGKILL).and_then(|()| db.wait())?;
    assert_eq!(env.mask(web.pid)?, "0-1");
    let resized =
        ["1", "0-1", "0", "", "1"].map(|cpus| format!("resized db {cpus}").trim().to_owned());
    assert_eq!(history(&env, "")?, [&resized[..], &["released db 1".into()]].concat());
    db.delete().and(web.remove()).and(env.assert_clean())
}

#[test]
fn a_refused_resize_names_its_reason_and_changes_nothing() -> Result<()> {
    let env = TestEnv::new()?;
    let (web, db) =
        (env.launch("web", &env.spec(IDLE)?)?, env.launch("db", &reserving(&env, IDLE)?)?);
    let task = env.launch("task", &nomad_task(&env, "")?)?;
    let refused = |words: &str, reason: &str| {
        let result = env.berth(&format!("resize {words}"))?;
        assert!(result.status > 0 && result.stderr.contains(reason), "{result:?}");
        assert_eq!([env.mask(db.pid)?, env.mask(web.pid)?, env.mask(task.pid)?], ["1", "0", "0"]);
        anyhow::Ok(())
    };
    for (words, reason) in [
        ("db cores=2", "too few are free"),
        ("db cpuset=0", "they are not free"),
        ("db numa=9", "NUMA node 9"),
        ("db core=1", "the nearest valid key is berth.cores"),
        ("db isolation=host", "a resize changes only"),
        ("db", "KEY=VALUE"),
        ("web cores=1", "CPU 1 is reserved by default/db"),
        ("web smt=off", "add berth.cores"),
        ("task cores=1", "Nomad chooses a task's CPUs"),
        ("nobody cores=1", "no container"),
    ] {
        refused(words, reason)?;
    }
    assert_eq!(db.exec("echo $BERTH_CPUS")?, "1");

    // A shim of the first release writes no version.
    env.sh(&format!(r#"sed -i 's/"shim_version"/"other"/' {}/berth.json"#, env.bundle("db")))?;
    assert_eq!(env.berth_json("ps db")?[0]["shim_version"], "0.1.0");
    assert_eq!(env.berth_json("ps web")?[0]["shim_version"], env!("CARGO_PKG_VERSION"));
    refused("db cores=0", "its shim is of the older version 0.1.0")?;
    env.override_cores("wait = '5s'")?;
    assert_eq!(findings(&env, "fail")?, "");
    env.set_settings("wait = '5s'")?;
    assert_contains(&findings(&env, "fail")?, "refuse cores.wait in the settings file: default/db");
    Ok(())
}

#[test]
fn a_hold_and_a_pinned_cpuset_follow_a_resize() -> Result<()> {
    let env = TestEnv::new()?;
    env.override_cores("system = ''")?;
    let db = env.launch("db", &holding(&env, "cache")?)?;
    let other = if env.mask(db.pid)? == "0" { "1" } else { "0" };
    env.berth(&format!("resize db cpuset={other}"))?.ok().and(db.remove())?;
    assert_eq!(env.berth_json(&format!("cores {other}"))?[0]["use"], "held");
    let db = env.launch("db", &holding(&env, "cache")?)?;
    assert_eq!(env.mask(db.pid)?, other);
    env.berth("resize db cores=0")?.ok().and(db.remove())?;
    assert_eq!(env.ledger("holds"), [""; 0]);

    let mut spec = env.spec(IDLE)?;
    spec["linux"]["resources"]["cpu"]["cpus"] = "1".into();
    let pinned = env.launch("pinned", &spec)?;
    assert_eq!(env.berth("resize pinned cores=1")?.ok()?, "default/pinned is reserved on CPUs 1.");
    pinned.update(&json!({"cpu": {"cpus": "1"}}))?;
    assert_contains(
        &Status::of(pinned.update(&json!({"cpu": {"cpus": "0"}})))?.message,
        "has reserved 1",
    );
    assert_eq!(env.berth("resize pinned cores=0")?.ok()?, "default/pinned is pinned on CPUs 1.");
    assert!(!env.log().contains("falls back"));
    Ok(())
}
