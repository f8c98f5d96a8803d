//! Finds the processes outside berth's containers and shims that use reserved CPUs.

use std::collections::BTreeMap;

use berth_config::CpuSet;

use super::finding::{Check, Finding, key_of};
use crate::host::process::{self, Process};
use crate::inventory::Container;
use crate::noise::{CpuReport, Intruder};
use crate::output::text::{count, short_list};

/// Programs match on this name in the JSON output.
const CHECK: Check = Check("foreigners");
/// The share of a CPU from which a process is worth a warning.
const MIN_SHARE: f64 = 0.04;

/// `noise` has each CPU of `owners`.
pub fn check(owners: &[&Container], others: &[Process], noise: &[CpuReport]) -> Vec<Finding> {
    let has_partition = |owner: &&&Container| {
        owner.claim.terms.partition
            && !owners.iter().any(|it| it.claim.shares_cpus_with(&owner.claim))
    };
    let (isolated, plain): (Vec<_>, Vec<_>) = owners.iter().partition(has_partition);
    let masks = Vec::from_iter(others.iter().map(|it| (it, process::allowed_cpus(it.pid))));
    let check = |owners: Vec<&&Container>,
                 look: &dyn Fn(&CpuSet, &[&Process]) -> Option<Finding>| {
        let cpus: CpuSet = owners.iter().map(|owner| &owner.claim.placement.cpus).sum();
        let able = masks.iter().filter(|(_, mask)| mask.intersects(&cpus)).map(|(it, _)| *it);
        let able = Vec::from_iter(able);
        let ok = match able.is_empty() {
            true => format!("no other process can run on CPUs {cpus}"),
            false => format!("no other process was busy on CPUs {cpus}, though some can run there"),
        };
        let problem = (!able.is_empty()).then(|| look(&cpus, &able)).flatten();
        // The processes of a build come and go, so it is the owners that make two findings the same.
        let problem = problem.map(|it| it.with_keys(owners.iter().map(|it| key_of(&it.claim))));
        // `confirm` drops the `ok` if the problem lasts.
        problem.into_iter().chain((!cpus.is_empty()).then(|| CHECK.ok(ok)))
    };
    check(isolated, &in_partition)
        .chain(check(plain, &|cpus, able| running_on(cpus, able, noise)))
        .collect()
}

/// In a partition, even the chance to run is a fault.
fn in_partition(cpus: &CpuSet, able: &[&Process]) -> Option<Finding> {
    let names = short_list(able.iter().map(|it| format!("{} ({})", it.name, it.pid)));
    let message = format!(
        "{} can run on the reserved CPUs {cpus}: {names}",
        count(able.len(), "other process")
    );
    Some(CHECK.fail(message, "run berth doctor --repair"))
}

fn running_on(cpus: &CpuSet, able: &[&Process], noise: &[CpuReport]) -> Option<Finding> {
    let mut by_pid = BTreeMap::<_, Intruder>::new();
    let intruders = noise.iter().filter(|it| cpus.contains(it.cpu)).flat_map(|it| &it.intruders);
    for intruder in intruders {
        let Some(pid) = intruder.pid.filter(|&pid| able.iter().any(|it| it.pid == pid)) else {
            continue;
        };
        by_pid.entry(pid).and_modify(|it| it.share += intruder.share).or_insert(intruder.clone());
    }
    let mut busy = Vec::from_iter(by_pid.iter().filter(|(_, it)| it.share >= MIN_SHARE));
    busy.sort_by(|(_, a), (_, b)| b.share.total_cmp(&a.share));
    let describe = |(pid, it): &(&u32, &Intruder)| {
        format!("{} ({pid}) for {:.0}% of a CPU", it.name, it.share * 100.0)
    };
    let (number, names) =
        (count(busy.len(), "other process"), short_list(busy.iter().map(describe)));
    let message = format!("{number} ran on the reserved CPUs {cpus}: {names}");
    Some(CHECK.warn(message, format!("{}; berth noise has the details", busy.first()?.1.remedy)))
}
