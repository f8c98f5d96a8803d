//! Reservations on a host with SMT and two NUMA nodes, read back from its kernel.

use anyhow::{Result, ensure};
use berth_integration::{Status, Task, TestEnv};
use serde_json::json;

use crate::{IDLE, annotated, assert_contains};

fn launch<'a>(env: &'a TestEnv, id: &str, keys: &str) -> Result<Task<'a>> {
    let keys: Vec<_> = keys.split(' ').filter_map(|pair| pair.split_once('=')).collect();
    env.launch(id, &annotated(env, IDLE, &keys)?)
}

#[test]
#[ignore = "needs the guest: SMT and NUMA"]
fn a_reservation_lies_on_one_node_in_whole_cores_and_leaves_room_for_a_large_one() -> Result<()> {
    let env = TestEnv::whole_guest()?;
    let shared = launch(&env, "shared", "")?;
    let tasks = [("a", 2), ("b", 1), ("c", 4)]
        .map(|(id, count)| env.mask(launch(&env, id, &format!("berth.cores={count}"))?.pid));
    assert_eq!(tasks.into_iter().collect::<Result<Vec<_>>>()?, ["2-3", "1", "4-7"]);
    assert_eq!((env.mask(shared.pid)?, env.shim_masks()?), ("0".into(), vec!["0".into()]));
    Ok(())
}

#[test]
#[ignore = "needs the guest: SMT and NUMA"]
fn whole_cores_fill_the_host_and_are_the_same_after_a_restart() -> Result<()> {
    let env = TestEnv::whole_guest()?;
    let shared = launch(&env, "shared", "")?;
    let whole = |id, count| launch(&env, id, &format!("berth.cores={count} berth.smt=whole"));
    let owners = [whole("a", 2)?, whole("b", 1)?, whole("c", 2)?];
    let masks = || {
        owners.iter().chain([&shared]).map(|task| env.mask(task.pid)).collect::<Result<Vec<_>>>()
    };
    assert_eq!(masks()?, ["2-3", "4", "6-7", "0-1"]);

    env.stop_containerd("KILL")?;
    env.start_containerd()?;
    let refusal = Status::of(whole("d", 1))?.message;
    assert_contains(&refusal, "1 CPUs in whole cores: too few are free (free: 1;");
    assert_contains(&refusal, "CPUs 4-5 are reserved by default/b");
    assert_contains(&Status::of(launch(&env, "d", "berth.cpuset=5"))?.message, "not free");
    assert_eq!(masks()?, ["2-3", "4", "6-7", "0-1"]);
    Ok(())
}

#[test]
#[ignore = "needs the guest: SMT and NUMA"]
fn with_smt_off_nothing_runs_on_the_siblings() -> Result<()> {
    let env = TestEnv::whole_guest()?;
    let shared = launch(&env, "shared", "")?;
    let owner = launch(&env, "owner", "berth.cores=2 berth.smt=off")?;
    assert_eq!([env.mask(owner.pid)?, owner.exec("echo $BERTH_CPUS")?], ["4,6", "4,6"]);
    assert_eq!((env.mask(shared.pid)?, env.shim_masks()?), ("0-3".into(), vec!["0-3".into()]));
    owner.remove()?;
    assert_eq!(env.mask(shared.pid)?, "0-7");
    Ok(())
}

#[test]
#[ignore = "needs the guest: SMT and NUMA"]
fn memory_is_bound_to_a_required_or_named_node_and_stays_so() -> Result<()> {
    let env = TestEnv::whole_guest()?;
    let placed = |task: &Task<'_>| {
        anyhow::Ok([env.mask(task.pid)?, env.status(task.pid, "Mems_allowed_list")?])
    };
    for (keys, expected) in [
        ("berth.cores=4 berth.numa=require", ["4-7", "1"]),
        ("berth.cores=4 berth.numa=spread", ["2-5", "0-1"]),
        ("berth.cores=5", ["1,4-7", "0-1"]),
    ] {
        let task = launch(&env, "c", keys)?;
        assert_eq!(placed(&task)?, expected, "{keys}");
        task.remove()?;
    }
    let refusal = Status::of(launch(&env, "c", "berth.cores=5 berth.numa=require"))?.message;
    assert_contains(&refusal, "5 CPUs on one NUMA node");

    let task = launch(&env, "c", "berth.cores=1 berth.numa=1")?;
    task.update(&json!({"cpu": {"mems": "0-1"}}))?;
    assert_contains(&Status::of(task.update(&json!({"cpu": {"mems": "0"}})))?.message, "node 1");
    if env.systemd {
        env.sh("systemctl daemon-reload")?;
    }
    assert_eq!(placed(&task)?, ["4", "1"]);
    Ok(())
}

/// Keeps a CPU of the guest offline.
struct Offline(String);

impl Offline {
    fn take(cpu: u32) -> Result<Self> {
        let switch = format!("/sys/devices/system/cpu/cpu{cpu}/online");
        std::fs::write(&switch, "0")?;
        Ok(Self(switch))
    }
}

impl Drop for Offline {
    fn drop(&mut self) {
        let _ = std::fs::write(&self.0, "1");
    }
}

#[test]
#[ignore = "needs the guest: it takes CPUs offline"]
fn an_offline_cpu_stays_reserved_and_is_given_to_nobody_else() -> Result<()> {
    let env = TestEnv::whole_guest()?;
    let shared = launch(&env, "shared", "")?;
    let owner = launch(&env, "owner", "berth.cpuset=4-5")?;
    let offline = [Offline::take(5)?, Offline::take(7)?];
    let refusal = Status::of(launch(&env, "c", "berth.cores=5"))?.message;
    assert_contains(
        &refusal,
        "(free: 1-3,6; system: 0; CPUs 4-5 are reserved by default/owner, with 5 offline)",
    );
    assert_contains(&Status::of(launch(&env, "c", "berth.cpuset=7"))?.message, "offline");
    let other = launch(&env, "other", "berth.cores=4")?;
    assert_eq!([env.mask(other.pid)?, env.mask(owner.pid)?], ["1-3,6", "4"]);

    drop(offline);
    other.remove()?;
    assert_eq!([env.mask(owner.pid)?, env.mask(shared.pid)?], ["4-5", "0-3,6-7"]);
    Ok(())
}

#[test]
#[ignore = "needs the guest, booted with isolcpus=6-7"]
fn isolcpus_go_only_to_reservations_with_a_warning() -> Result<()> {
    let isolated = std::fs::read_to_string("/sys/devices/system/cpu/isolated")?;
    ensure!(isolated.trim() == "6-7", "the guest was not booted with isolcpus=6-7");
    let env = TestEnv::whole_guest()?;
    let shared = launch(&env, "shared", "")?;
    assert_eq!(env.mask(shared.pid)?, "0-5");
    let first = launch(&env, "first", "berth.cores=4")?;
    assert_eq!(env.mask(first.pid)?, "2-5");
    assert!(!env.log().contains("isolcpus"));

    let second = launch(&env, "second", "berth.cores=2")?;
    assert_eq!(env.mask(second.pid)?, "6-7");
    env.await_log("gets CPUs 6-7, which isolcpus names: the kernel balances no load among them")?;
    [first, second].into_iter().try_for_each(Task::remove)?;
    assert_eq!((env.mask(shared.pid)?, env.shim_masks()?), ("0-5".into(), vec!["0-5".into()]));

    env.set_settings("allow_host_isolation = true")?;
    env.allow_partitions("1-7")?;
    assert_eq!(env.mask(launch(&env, "c", "berth.cpuset=7 berth.isolation=host")?.pid)?, "7");
    Ok(())
}
