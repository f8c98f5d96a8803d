//! Finds the processes outside berth's containers and shims that use reserved CPUs.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use berth_config::CpuSet;

use super::finding::{Check, Finding, key_of};
use crate::host::process::{self, Process};
use crate::inventory::Container;
use crate::output::text::{count, short_list};

/// Programs match on this name in the JSON output.
const CHECK: Check = Check("foreigners");
const INTERVAL: Duration = Duration::from_millis(500);
/// The kernel rounds to clock ticks, so one may stand for next to nothing.
const MIN_TICKS: u64 = 2;

pub fn check(owners: &[&Container], others: &[Process]) -> Vec<Finding> {
    let has_partition = |owner: &&&Container| {
        owner.claim.terms.partition
            && !owners.iter().any(|it| it.claim.shares_cpus_with(&owner.claim))
    };
    let (isolated, plain): (Vec<_>, Vec<_>) = owners.iter().partition(has_partition);
    let masks = Vec::from_iter(others.iter().map(|it| (it, process::allowed_cpus(it.pid))));
    let check = |owners: Vec<&&Container>, look: fn(&CpuSet, &[&Process]) -> Option<Finding>| {
        let cpus: CpuSet = owners.iter().map(|owner| &owner.claim.placement.cpus).sum();
        let able = masks.iter().filter(|(_, mask)| mask.intersects(&cpus)).map(|(it, _)| *it);
        let able = Vec::from_iter(able);
        let ok = match able.is_empty() {
            true => format!("no other process can run on CPUs {cpus}"),
            false => {
                format!(
                    "no other process was seen on CPUs {cpus} in {INTERVAL:?}, though some can run there"
                )
            }
        };
        let problem = (!able.is_empty()).then(|| look(&cpus, &able)).flatten();
        // The processes of a build come and go, so it is the owners that make two findings the same.
        let problem = problem.map(|it| it.with_keys(owners.iter().map(|it| key_of(&it.claim))));
        // `confirm` drops the `ok` if the problem lasts.
        problem.into_iter().chain((!cpus.is_empty()).then(|| CHECK.ok(ok)))
    };
    check(isolated, in_partition).chain(check(plain, running_on)).collect()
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

/// A thread's time counts for the CPU that it is on at the end of the interval.
fn running_on(cpus: &CpuSet, able: &[&Process]) -> Option<Finding> {
    let began = Instant::now();
    let before = Vec::from_iter(able.iter().map(|process| process.thread_times()));
    std::thread::sleep(INTERVAL);
    let ticks_in_all =
        began.elapsed().as_secs_f64() * rustix::param::clock_ticks_per_second() as f64;
    let mut busy = Vec::new();
    for (process, before) in able.iter().zip(before) {
        let threads =
            process.thread_times().into_iter().filter(|(_, (_, cpu))| cpus.contains(*cpu));
        let since = |(tid, (ticks, _)): (u32, (u64, u32))| {
            ticks.saturating_sub(before.get(&tid).map_or(0, |&(ticks, _)| ticks))
        };
        busy.extend(
            Some((process, threads.map(since).sum::<u64>())).filter(|it| it.1 >= MIN_TICKS),
        );
    }
    busy.sort_by_key(|&(_, ticks)| Reverse(ticks));
    let describe = |&(it, ticks): &(&&Process, u64)| {
        format!("{} ({}) for {:.0}% of a CPU", it.name, it.pid, ticks as f64 / ticks_in_all * 100.0)
    };
    let (number, names) =
        (count(busy.len(), "other process"), short_list(busy.iter().map(describe)));
    let message = format!("{number} ran on the reserved CPUs {cpus}: {names}");
    let fix = "run its container under berth, or use berth.isolation=host or systemd's CPUAffinity";
    (!busy.is_empty()).then(|| CHECK.warn(message, fix))
}
