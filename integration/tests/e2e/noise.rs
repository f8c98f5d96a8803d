//! `berth noise`.

use anyhow::{Result, ensure};
use berth_integration::{Io, SETTINGS, TestEnv, await_eq, eventually};
use serde_json::Value;

use crate::{IDLE, assert_contains, reserving};

const SPIN: &str = "while :; do :; done";

/// Waits until the intruders on CPU 1 that took more than 2% are `pids`, in that order.
fn await_intruders(report: impl Fn() -> Result<Value>, pids: &[u32]) -> Result<Value> {
    eventually(|| {
        let report = report()?[0].take();
        let intruders = report["intruders"].as_array().into_iter().flatten();
        let busy = intruders.filter(|it| it["share"].as_f64() > Some(0.02)).map(|it| &it["pid"]);
        ensure!(busy.eq(pids) && report["cpu"] == 1, "{report:#}");
        Ok(report)
    })
}

#[test]
fn intruders_are_ranked_by_the_time_that_they_took_and_the_owner_is_none() -> Result<()> {
    let env = TestEnv::new()?;
    assert_eq!(env.berth("noise")?.ok()?, "No CPU is reserved.");
    env.launch("web", &env.spec(IDLE)?)?;
    env.launch("db", &reserving(&env, SPIN)?)?;
    assert_contains(&env.berth("noise web")?.stderr, "default/web has no reserved CPUs");
    let on = |cpu, nice, script| {
        env.daemon("load", &["taskset", "-c", cpu, "nice", "-n", nice, "sh", "-c", script])
    };
    // The first only forks: its children do the work, and end at once.
    let forking =
        on("1", "5", "while :; do sh -c 'i=0; while [ $i -lt 3000 ]; do i=$((i+1)); done'; done")?;
    let (spinning, _asleep, _elsewhere) =
        (on("1", "0", SPIN)?, on("1", "0", IDLE)?, on("0", "19", SPIN)?);

    let report = await_intruders(|| env.berth_json("noise db"), &[spinning.pid, forking.pid])?;
    assert_eq!([&report["intruders"][0]["name"], &report["owner"]], ["sh", "default/db"]);
    assert_contains(&report["intruders"][0]["remedy"].to_string(), "berth.isolation=host");
    assert!(report["waiting_share"].as_f64() > Some(0.05), "{report:#}");
    assert!(report["interrupts"][0]["count"].as_u64() > Some(0), "{report:#}");
    assert_contains(&report["unseen"].to_string(), "outside this PID namespace");

    // Without these capabilities the kernel shows no context switches.
    let restricted = format!(
        "setpriv --bounding-set -perfmon,-sys_admin berth --config {SETTINGS} noise --json"
    );
    await_intruders(
        || Ok(serde_json::from_str(&env.sh(&restricted)?)?),
        &[spinning.pid, forking.pid],
    )?;
    let shown = env.berth("noise --interval 200ms")?.ok()?;
    println!("{shown}");
    assert!(shown.lines().all(|line| line.chars().count() <= 80));
    assert_contains(&shown, &format!("%  sh ({})", spinning.pid));

    let watcher =
        env.daemon("noise", &["berth", "--config", SETTINGS, "noise", "--interval", "1h"])?;
    await_eq(|| env.mask(watcher.pid), "0")
}

#[test]
fn an_exec_counts_against_its_own_container() -> Result<()> {
    let env = TestEnv::new()?;
    let db = env.launch("db", &reserving(&env, IDLE)?)?;
    let exec = db.add_exec("check", &db.process(SPIN), Io::default())?.start()?;
    let report = await_intruders(|| env.berth_json("noise --interval 0.3"), &[exec])?;
    let intruder = &report["intruders"][0];
    assert_eq!([&intruder["kind"], &intruder["remedy"]], ["exec", "use berth.exec-cpus=shared"]);
    Ok(())
}
