//! Reservations on a machine with SMT and two NUMA nodes, read back from its kernel.

use anyhow::{Result, ensure};
use berth_integration::{Bed, Status, Task};
use serde_json::json;

use crate::{IDLE, annotated, assert_contains};

fn launch<'a>(bed: &'a Bed, id: &str, keys: &str) -> Result<Task<'a>> {
    let keys: Vec<_> = keys.split(' ').filter_map(|pair| pair.split_once('=')).collect();
    bed.launch(id, &annotated(bed, IDLE, &keys)?)
}

#[test]
#[ignore = "needs the guest: SMT and NUMA"]
fn a_reservation_lies_on_one_node_in_whole_cores_and_leaves_room_for_a_large_one() -> Result<()> {
    let bed = Bed::whole_guest()?;
    let shared = launch(&bed, "shared", "")?;
    let tasks = [("a", 2), ("b", 1), ("c", 4)]
        .map(|(id, count)| bed.mask(launch(&bed, id, &format!("berth.cores={count}"))?.pid));
    assert_eq!(tasks.into_iter().collect::<Result<Vec<_>>>()?, ["2-3", "1", "4-7"]);
    assert_eq!((bed.mask(shared.pid)?, bed.shim_masks()?), ("0".into(), vec!["0".into()]));
    Ok(())
}

#[test]
#[ignore = "needs the guest: SMT and NUMA"]
fn whole_cores_fill_the_machine_and_are_the_same_after_a_restart() -> Result<()> {
    let bed = Bed::whole_guest()?;
    let shared = launch(&bed, "shared", "")?;
    let whole = |id, count| launch(&bed, id, &format!("berth.cores={count} berth.smt=whole"));
    let owners = [whole("a", 2)?, whole("b", 1)?, whole("c", 2)?];
    let masks = || {
        owners.iter().chain([&shared]).map(|task| bed.mask(task.pid)).collect::<Result<Vec<_>>>()
    };
    assert_eq!(masks()?, ["2-3", "4", "6-7", "0-1"]);

    bed.stop_containerd("KILL")?;
    bed.start_containerd()?;
    let refusal = Status::of(whole("d", 1))?.message;
    assert_contains(&refusal, "1 CPUs in whole cores: too few are free (free: 1;");
    assert_contains(&refusal, "default/b holds 4-5");
    assert_contains(&Status::of(launch(&bed, "d", "berth.cpuset=5"))?.message, "not free");
    assert_eq!(masks()?, ["2-3", "4", "6-7", "0-1"]);
    Ok(())
}

#[test]
#[ignore = "needs the guest: SMT and NUMA"]
fn with_smt_off_nothing_runs_on_the_siblings() -> Result<()> {
    let bed = Bed::whole_guest()?;
    let shared = launch(&bed, "shared", "")?;
    let owner = launch(&bed, "owner", "berth.cores=2 berth.smt=off")?;
    assert_eq!([bed.mask(owner.pid)?, owner.exec("echo $BERTH_CPUS")?], ["4,6", "4,6"]);
    assert_eq!((bed.mask(shared.pid)?, bed.shim_masks()?), ("0-3".into(), vec!["0-3".into()]));
    owner.remove()?;
    assert_eq!(bed.mask(shared.pid)?, "0-7");
    Ok(())
}

#[test]
#[ignore = "needs the guest: SMT and NUMA"]
fn memory_is_bound_to_a_required_or_named_node_and_stays_so() -> Result<()> {
    let bed = Bed::whole_guest()?;
    let placed = |task: &Task<'_>| {
        anyhow::Ok([bed.mask(task.pid)?, bed.status(task.pid, "Mems_allowed_list")?])
    };
    for (keys, expected) in [
        ("berth.cores=4 berth.numa=require", ["4-7", "1"]),
        ("berth.cores=4 berth.numa=spread", ["2-5", "0-1"]),
        ("berth.cores=5", ["1,4-7", "0-1"]),
    ] {
        let task = launch(&bed, "c", keys)?;
        assert_eq!(placed(&task)?, expected, "{keys}");
        task.remove()?;
    }
    let refusal = Status::of(launch(&bed, "c", "berth.cores=5 berth.numa=require"))?.message;
    assert_contains(&refusal, "5 CPUs on one NUMA node");

    let task = launch(&bed, "c", "berth.cores=1 berth.numa=1")?;
    task.update(&json!({"cpu": {"mems": "0-1"}}))?;
    assert_contains(&Status::of(task.update(&json!({"cpu": {"mems": "0"}})))?.message, "node 1");
    if bed.systemd {
        bed.sh("systemctl daemon-reload")?;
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
fn an_offline_cpu_stays_its_holders_and_is_given_to_nobody() -> Result<()> {
    let bed = Bed::whole_guest()?;
    let shared = launch(&bed, "shared", "")?;
    let owner = launch(&bed, "owner", "berth.cpuset=4-5")?;
    let offline = [Offline::take(5)?, Offline::take(7)?];
    let refusal = Status::of(launch(&bed, "c", "berth.cores=5"))?.message;
    assert_contains(&refusal, "(free: 1-3,6; system: 0; default/owner holds 4-5, with 5 offline)");
    assert_contains(&Status::of(launch(&bed, "c", "berth.cpuset=7"))?.message, "offline");
    let other = launch(&bed, "other", "berth.cores=4")?;
    assert_eq!([bed.mask(other.pid)?, bed.mask(owner.pid)?], ["1-3,6", "4"]);

    drop(offline);
    other.remove()?;
    assert_eq!([bed.mask(owner.pid)?, bed.mask(shared.pid)?], ["4-5", "0-3,6-7"]);
    Ok(())
}

#[test]
#[ignore = "needs the guest, booted with isolcpus=6-7"]
fn isolcpus_go_only_to_reservations_with_a_warning() -> Result<()> {
    let isolated = std::fs::read_to_string("/sys/devices/system/cpu/isolated")?;
    ensure!(isolated.trim() == "6-7", "the guest was not booted with isolcpus=6-7");
    let bed = Bed::whole_guest()?;
    let shared = launch(&bed, "shared", "")?;
    assert_eq!(bed.mask(shared.pid)?, "0-5");
    let first = launch(&bed, "first", "berth.cores=4")?;
    assert_eq!(bed.mask(first.pid)?, "2-5");
    assert!(!bed.log().contains("isolcpus"));

    let second = launch(&bed, "second", "berth.cores=2")?;
    assert_eq!(bed.mask(second.pid)?, "6-7");
    bed.await_log("gets CPUs 6-7, which isolcpus names: the kernel balances no load among them")?;
    [first, second].into_iter().try_for_each(Task::remove)?;
    assert_eq!((bed.mask(shared.pid)?, bed.shim_masks()?), ("0-5".into(), vec!["0-5".into()]));

    bed.set_settings("allow_host_isolation = true")?;
    bed.allow_partitions("1-7")?;
    assert_eq!(bed.mask(launch(&bed, "c", "berth.cpuset=7 berth.isolation=host")?.pid)?, "7");
    Ok(())
}
