//! Limits, updates, statistics and OOM kills, checked against the cgroup's own files.

use anyhow::Result;
use berth_integration::{BERTH, Bed, Events, Options, Status};
use containerd_shim_protos::protobuf::Message;
use containerd_shim_protos::{cgroups, cgroups_v2};
use serde_json::json;

use crate::{IDLE, SIGKILL, assert_contains, reserving};

const MIB: u64 = 1 << 20;

/// Reads a file of container `c`'s cgroup, by its v1 or its v2 name.
fn file(bed: &Bed, class: &str, v1: &str, v2: &str) -> Result<String> {
    let name = if bed.is_cgroup_v2() { v2 } else { v1 };
    let dir = bed.cgroup_dir(name.split('.').next().unwrap_or(name), &bed.cgroup_of(class, "c"));
    Ok(bed.read(format!("{dir}/{name}"))?.split_whitespace().next().unwrap_or_default().to_owned())
}

#[test]
fn limits_reach_the_kernel_and_an_update_changes_only_what_it_names() -> Result<()> {
    let bed = Bed::new()?;
    let mut spec = bed.spec(IDLE)?;
    spec["linux"]["resources"]["memory"] = json!({"limit": 32 * MIB, "swap": 32 * MIB});
    spec["linux"]["resources"]["cpu"] = json!({"shares": 512, "quota": 50_000, "period": 100_000});
    spec["linux"]["resources"]["pids"] = json!({"limit": 20});
    let task = bed.launch("c", &spec)?;
    let limits = || -> Result<Vec<u64>> {
        let files = [
            ("memory.limit_in_bytes", "memory.max"),
            ("memory.memsw.limit_in_bytes", "memory.swap.max"),
            ("cpu.shares", "cpu.weight"),
            ("cpu.cfs_quota_us", "cpu.max"),
            ("pids.max", "pids.max"),
        ];
        files.iter().map(|(v1, v2)| Ok(file(&bed, "shared", v1, v2)?.parse()?)).collect()
    };
    let pick = |v1, v2| if bed.is_cgroup_v2() { v2 } else { v1 };
    assert_eq!(limits()?, [32 * MIB, pick(32 * MIB, 0), pick(512, 59), 50_000, 20]);

    task.update(
        &json!({"memory": {"limit": 64 * MIB, "swap": 80 * MIB}, "cpu": {"period": 200_000}}),
    )?;
    assert_eq!(limits()?, [64 * MIB, pick(80 * MIB, 16 * MIB), pick(512, 59), 50_000, 20]);
    task.update(&json!({"memory": {"limit": 16 * MIB, "swap": 16 * MIB}, "pids": {"limit": 9}}))?;
    assert_eq!(limits()?, [16 * MIB, pick(16 * MIB, 0), pick(512, 59), 50_000, 9]);
    let unknown = Status::of(task.update(&json!({"memory": {"shiny": 1}})))?;
    assert_contains(&unknown.message, "memory.shiny");
    Ok(())
}

#[test]
fn a_reservation_has_no_quota_unless_that_is_below_its_cpus() -> Result<()> {
    let bed = Bed::new()?;
    let mut spec = reserving(&bed, IDLE)?;
    spec["linux"]["resources"]["cpu"] = json!({"quota": 100_000, "period": 100_000});
    let task = bed.launch("c", &spec)?;
    let quota = || {
        file(&bed, "reserved", "cpu.cfs_quota_us", "cpu.max").map(|text| text.replace("max", "-1"))
    };
    assert_eq!(quota()?, "-1");
    task.update(&json!({"cpu": {"quota": 40_000}}))?;
    assert_eq!(quota()?, "40000");
    task.update(&json!({"cpu": {"quota": 100_000}}))?;
    assert_eq!(quota()?, "-1");
    Ok(())
}

#[test]
fn statistics_equal_the_kernels_and_outlast_the_exit() -> Result<()> {
    // systemd removes a scope's cgroup at the exit.
    let bed = Bed::with(Options { systemd: false, ..Options::default() })?;
    let mut spec =
        bed.spec("head -c 8000000 /dev/zero >/dev/shm/held; echo ready; exec sleep 600")?;
    spec["linux"]["resources"]["memory"] = json!({"limit": 64 * MIB});
    let task = bed.launch("c", &spec)?;
    task.await_output("ready")?;
    let read = || -> Result<[u64; 5]> {
        let (kind, bytes) = task.metrics()?;
        if bed.is_cgroup_v2() {
            assert_eq!(kind, "io.containerd.cgroups.v2.Metrics");
            let all = cgroups_v2::metrics::Metrics::parse_from_bytes(&bytes)?;
            return Ok([
                all.cpu.usage_usec,
                all.memory.max_usage,
                all.memory.usage_limit,
                all.memory.usage,
                all.pids.current,
            ]);
        }
        assert_eq!(kind, "io.containerd.cgroups.v1.Metrics");
        let all = cgroups::metrics::Metrics::parse_from_bytes(&bytes)?;
        let memory = &all.memory.usage;
        Ok([all.cpu.usage.total, memory.max, memory.limit, memory.usage, all.pids.current])
    };
    let [_, _, limit, usage, pids] = read()?;
    assert!(limit == 64 * MIB && usage > 8_000_000 && pids == 1, "{:?}", read()?);

    task.kill(SIGKILL)?;
    task.wait()?;
    let [cpu, peak, ..] = read()?;
    assert!(cpu > 0 && peak > 8_000_000);
    assert_eq!(peak.to_string(), file(&bed, "shared", "memory.max_usage_in_bytes", "memory.peak")?);
    Ok(())
}

#[test]
fn an_oom_kill_is_announced_before_the_exit_and_also_without_one() -> Result<()> {
    const GLUTTON: &str = "dd if=/dev/zero of=/dev/null bs=64M count=1";
    let bed = Bed::new()?;
    let mut spec = bed.spec(&format!("exec {GLUTTON}"))?;
    spec["linux"]["resources"]["memory"] = json!({"limit": 8 * MIB, "swap": 8 * MIB});
    let mut events = Events::subscribe(&bed)?;
    assert_eq!(bed.create("c", &spec)?.run()?.status, 137);
    assert_eq!(events.until("delete")?, ["create", "start", "oom", "exit c 137", "delete"]);

    spec["process"]["args"][2] = format!("{GLUTTON}; exec sleep 600").into();
    let survivor = bed.launch("c", &spec)?;
    assert_eq!(events.until("oom")?, ["create", "start", "oom"]);
    survivor.remove()?;
    assert_eq!(events.until("delete")?, ["exit c 137", "delete"]);
    Ok(())
}

#[test]
fn a_container_starts_within_one_mebibyte_or_one_pid() -> Result<()> {
    let bed = Bed::native()?;
    let mut spec = bed.spec(IDLE)?;
    spec["linux"]["resources"]["memory"] = json!({"limit": MIB, "swap": MIB});
    for _ in 0..10 {
        let task = bed.launch("c", &spec)?;
        assert_eq!(task.exec("echo fits")?, "fits");
        task.remove()?;
    }
    let mut single = bed.spec("echo alone")?;
    single["linux"]["resources"]["pids"] = json!({"limit": 1});
    assert_eq!(bed.run_spec(BERTH, &single)?.ok()?, "alone");
    spec["linux"]["resources"]["memory"] = json!({"limit": 8192, "swap": 8192});
    assert!(bed.run_spec(BERTH, &spec).is_err());
    bed.assert_clean()
}
