//! Quiet CPUs under kubelet and Nomad, with no annotation.

use anyhow::{Result, ensure};
use berth_integration::{ClusterOptions, Kubernetes, TestEnv, await_eq, eventually, require_guest};
use serde_json::{Value, json};

use super::{NONE, host};
use crate::adoption::nomad_task;
use crate::device_plugin::{granted, pod_of};
use crate::kubernetes::{READY, container, delete_all, logs, pid};
use crate::{IDLE, MASK, findings};

fn make_quiet(env: &TestEnv) -> Result<()> {
    env.override_cores("isolation = 'quiet'").and(env.allow_partitions("1-7"))
}

/// The CPUs of the host's root cgroup, which has none of a partition's.
fn hosts_cpus() -> Result<String> {
    host::sh("cat /sys/fs/cgroup/cpuset.cpus.effective")
}

/// Runs a pod that gets two CPUs, through a crash and a reload.
fn check_pod(cluster: &Kubernetes, app: Value) -> Result<()> {
    let before = host::affinities()?;
    cluster.create_pod("db", json!({}), pod_of(json!([app])))?;
    cluster.await_field("pod/db", READY, "True")?;
    let cpus = eventually(|| logs(cluster, "db", "app"))?;
    let check_quiet = || {
        assert_eq!(cluster.mask(pid(cluster, "db", "app")?)?, cpus);
        let (own, hosts): (berth_config::CpuSet, berth_config::CpuSet) =
            (cpus.parse()?, hosts_cpus()?.parse()?);
        assert_eq!((own.len(), hosts.len(), own.intersects(&hosts)), (2, 6, false));
        assert_eq!(host::reaching(&cpus)?, NONE);
        anyhow::Ok(())
    };
    check_quiet()?;
    ensure!(cluster.kill_now(pid(cluster, "db", "app")?), "it is not running");
    cluster.await_field(
        "pod/db",
        "{.status.containerStatuses[0]['restartCount','ready']}",
        "1 true",
    )?;
    check_quiet()?;
    if cluster.systemd {
        cluster.sh("systemctl daemon-reload")?;
    }
    check_quiet()?;
    assert_eq!(findings(cluster, "fail")?, "");

    delete_all(cluster)?;
    await_eq(hosts_cpus, "0-7")?;
    assert_eq!(host::affinities()?, before);
    let marks = "find /sys/fs/cgroup -mindepth 2 -name cpuset.cpus.exclusive -exec cat {} +";
    await_eq(|| cluster.sh(marks), "")
}

#[test]
#[ignore = "needs the guest: it moves the host's interrupts"]
fn a_pod_is_scheduled_onto_quiet_cpus_and_keeps_them_through_a_crash_and_a_reload() -> Result<()> {
    require_guest()?;
    let options = ClusterOptions { controllers: true, cpus: "0-7", ..ClusterOptions::default() };
    let cluster = &Kubernetes::with(options)?;
    make_quiet(cluster)?;
    let _plugin = cluster.start_device_plugin()?;
    check_pod(cluster, granted("app", &format!("{MASK}; {IDLE}"), 2, 2))?;
    await_eq(|| cluster.berth("cores | tail -n 1")?.ok(), "7 of 8 CPUs can still be reserved.")
}

#[test]
#[ignore = "needs the guest: it moves the host's interrupts"]
fn the_cpus_that_kubelet_chooses_are_quiet_by_the_setting() -> Result<()> {
    require_guest()?;
    let options = ClusterOptions { cpu_policy: "static", cpus: "0-7", ..ClusterOptions::default() };
    let cluster = &Kubernetes::with(options)?;
    make_quiet(cluster)?;
    let stock = json!({"containers": [container("app", IDLE)]});
    cluster.create_pod("stock", json!({}), stock)?;
    cluster.await_field("pod/stock", READY, "True")?;
    let mut app = container("app", &format!("{MASK}; {IDLE}"));
    app["resources"] = json!({"limits": {"cpu": "2", "memory": "32Mi"}});
    check_pod(cluster, app)
}

#[test]
#[ignore = "needs the guest: it moves the host's interrupts"]
fn the_cpus_that_nomad_chooses_are_quiet_by_the_setting() -> Result<()> {
    let env = TestEnv::whole_guest()?;
    make_quiet(&env)?;
    let before = host::affinities()?;
    let task = env.launch("task", &nomad_task(&env, "4-5")?)?;
    assert_eq!([env.mask(task.pid)?, hosts_cpus()?], ["4-5", "0-3,6-7"]);
    assert_eq!(host::reaching("4-5")?, NONE);
    task.remove()?;
    assert_eq!((hosts_cpus()?.as_str(), host::affinities()?), ("0-7", before));
    env.assert_clean()
}
