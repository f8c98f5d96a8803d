//! Limits and updates, checked against the cgroup's own files.

use anyhow::Result;
use berth_integration::{BERTH, Code, Events, Options, Status, TestEnv};
use serde_json::json;

use crate::{IDLE, MIB, assert_contains, cgroup_file, iterations, limited, reserving};

/// Reads a file of container `c`'s cgroup, by its v1 or its v2 name.
fn file(env: &TestEnv, class: &str, v1: &str, v2: &str) -> Result<String> {
    let text = cgroup_file(env, class, "c", if env.is_cgroup_v2() { v2 } else { v1 })?;
    Ok(text.split_whitespace().next().unwrap_or_default().to_owned())
}

#[test]
fn limits_reach_the_kernel_and_an_update_changes_only_what_it_names() -> Result<()> {
    let env = TestEnv::new()?;
    let mut spec = env.spec(IDLE)?;
    spec["linux"]["resources"]["memory"] = json!({"limit": 32 * MIB, "swap": 32 * MIB});
    spec["linux"]["resources"]["cpu"] = json!({"shares": 512, "quota": 50_000, "period": 100_000});
    spec["linux"]["resources"]["pids"] = json!({"limit": 20});
    let task = env.launch("c", &spec)?;
    let limits = || -> Result<Vec<u64>> {
        let files = [
            ("memory.limit_in_bytes", "memory.max"),
            ("memory.memsw.limit_in_bytes", "memory.swap.max"),
            ("cpu.shares", "cpu.weight"),
            ("cpu.cfs_quota_us", "cpu.max"),
            ("pids.max", "pids.max"),
        ];
        files.iter().map(|(v1, v2)| Ok(file(&env, "shared", v1, v2)?.parse()?)).collect()
    };
    let pick = |v1, v2| if env.is_cgroup_v2() { v2 } else { v1 };
    assert_eq!(limits()?, [32 * MIB, pick(32 * MIB, 0), pick(512, 59), 50_000, 20]);

    task.update(
        &json!({"memory": {"limit": 64 * MIB, "swap": 80 * MIB}, "cpu": {"period": 200_000}}),
    )?;
    assert_eq!(limits()?, [64 * MIB, pick(80 * MIB, 16 * MIB), pick(512, 59), 50_000, 20]);
    task.update(&json!({"memory": {"limit": 16 * MIB, "swap": 16 * MIB}, "pids": {"limit": 9}}))?;
    assert_eq!(limits()?, [16 * MIB, pick(16 * MIB, 0), pick(512, 59), 50_000, 9]);
    task.update(&json!({"memory": {"limit": 0, "shiny": 1}}))?;
    env.await_log("memory.shiny")?;

    // Nothing of an update is applied if a later part of it is wrong.
    let pages = json!([{"pageSize": "../2MB", "limit": 0}]);
    let wrong = json!({"cpu": {"cpus": "0", "quota": 70_000}, "hugepageLimits": pages});
    assert_eq!(Status::of(task.update(&wrong))?.code, Code::INVALID_ARGUMENT);
    assert_eq!((limits()?[3], &*env.mask(task.pid)?), (50_000, "0-1"));
    // Nor if the kernel refuses a part.
    let wrong = json!({"cpu": {"cpus": "0", "quota": 70_000}, "pids": {"limit": 1 << 30}});
    assert_contains(&Status::of(task.update(&wrong))?.message, "pids.max");
    assert_eq!((limits()?[3], &*env.mask(task.pid)?), (50_000, "0-1"));
    Ok(())
}

#[test]
fn a_reservation_has_no_quota_unless_that_is_below_its_cpus() -> Result<()> {
    let env = TestEnv::new()?;
    let mut spec = reserving(&env, IDLE)?;
    spec["linux"]["resources"]["cpu"] = json!({"quota": 100_000, "period": 100_000});
    let task = env.launch("c", &spec)?;
    let quota = || {
        file(&env, "reserved", "cpu.cfs_quota_us", "cpu.max").map(|text| text.replace("max", "-1"))
    };
    assert_eq!(quota()?, "-1");
    task.update(&json!({"cpu": {"quota": 40_000}}))?;
    assert_eq!(quota()?, "40000");
    task.update(&json!({"cpu": {"quota": 100_000}}))?;
    assert_eq!(quota()?, "-1");
    Ok(())
}

#[test]
fn a_hundred_starts_within_two_mebibytes_see_no_oom_kill() -> Result<()> {
    let env = TestEnv::native()?;
    let (spec, mut events) = (limited(&env, "echo fits", 2)?, Events::subscribe(&env)?);
    for _ in iterations(100) {
        assert_eq!(env.create("c", &spec)?.run()?.ok()?, "fits");
        assert_eq!(events.until("delete")?, ["create", "start", "exit c 0", "delete"]);
    }
    Ok(())
}

#[test]
fn a_container_starts_within_one_mebibyte_or_one_pid() -> Result<()> {
    let env = TestEnv::native()?;
    let mut spec = limited(&env, IDLE, 1)?;
    for _ in 0..10 {
        let task = env.launch("c", &spec)?;
        assert_eq!(task.exec("echo fits")?, "fits");
        task.remove()?;
    }
    let mut single = env.spec("echo alone")?;
    single["linux"]["resources"]["pids"] = json!({"limit": 1});
    assert_eq!(env.run_spec(BERTH, &single)?.ok()?, "alone");
    spec["linux"]["resources"]["memory"] = json!({"limit": 8192, "swap": 8192});
    assert!(env.run_spec(BERTH, &spec).is_err());
    env.assert_clean()
}

#[test]
fn a_period_is_kept_while_there_is_no_quota() -> Result<()> {
    let env = TestEnv::new()?;
    let task = env.launch("c", &env.spec(IDLE)?)?;
    task.update(&json!({"cpu": {"period": 50_000}}))?;
    task.update(&json!({"cpu": {"quota": 20_000}}))?;
    let name = if env.is_cgroup_v2() { "cpu.max" } else { "cpu.cfs_period_us" };
    let text = cgroup_file(&env, "shared", "c", name)?;
    assert!(text.ends_with("50000"), "{text}");
    Ok(())
}

#[test]
fn the_memory_limit_need_not_hold_a_copy_of_the_hosts_mounts() -> Result<()> {
    // systemd would make a unit of each mount, and in the guest not answer meanwhile.
    let env = TestEnv::with(Options { engine: "native", systemd: false, ..Options::default() })?;
    // Each bind doubles them, to 8,192. A copy takes more than 3 MiB.
    env.sh(
        "mkdir /run/many && cd /run/many && mount -t tmpfs --make-private tmpfs . && cd $PWD &&
        for i in $(seq 13); do mkdir $i && mount --rbind . $i || exit; done",
    )?;
    let mut spec = env.spec("echo started")?;
    spec["linux"]["resources"]["memory"] = json!({"limit": 2 * MIB, "swap": 2 * MIB});
    assert_eq!(env.run_spec(BERTH, &spec)?.ok()?, "started");
    Ok(())
}
