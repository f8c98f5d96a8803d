//! Whether the kernel has every thread where the ledger wants it.

use std::collections::BTreeSet;

use anyhow::Result;
use berth_config::{CpuSet, Settings};
use berth_hooks::Survey;
use berth_hooks::cgroup::Layout;
use berth_hooks::placement::Class;

use super::threads::{self, Process};
use super::{Check, Finding};
use crate::tool::accounts;
use crate::tool::inventory::{self, Container};
use crate::tool::table::{count, some_of};

const REPAIR: &str = "run berth doctor --repair";

pub fn check(settings: &Settings, layout: &Layout) -> Result<Vec<Finding>> {
    let survey = Survey::take(&settings.state_dir, layout)?;
    let containers = inventory::of(&survey, layout)?;
    let owners = containers.iter().filter(|it| it.claim.placement.class == Class::Reserved);
    let owners = Vec::from_iter(owners);
    let shims = BTreeSet::from_iter(containers.iter().filter_map(|it| survey.shim_of(&it.claim)));
    // A process that is born meanwhile is then not taken for a foreigner.
    let mut foreigners = Vec::from_iter(threads::processes());
    let mut ours = shims.clone();

    let mut findings = ledger(&survey, &containers, &owners)?;
    let mut misplaced = Vec::new();
    for container in &containers {
        let pids = container.cgroup.processes()?;
        misplaced.extend(placement(container, &survey.due(&container.claim)?, &pids));
        ours.extend(pids);
    }
    let (held, unreadable) =
        (owners.iter().map(|it| &it.claim.placement.cpus), survey.unreadable()?);
    let reserved: CpuSet = held.chain(unreadable.iter().map(|(_, cpus)| cpus)).sum();
    for &shim in &shims {
        let held = &threads::mask(shim) & &reserved;
        let message = format!("shim {shim} can run on the reserved CPUs {held}");
        let fix = format!("{REPAIR}; containerd's cgroup must have some CPU that is not reserved");
        misplaced.extend((!held.is_empty()).then(|| Check("placement").fail(message, fix)));
    }
    if misplaced.is_empty() {
        let subjects =
            [count(containers.len(), "container"), count(shims.len(), "shim")].join(" and ");
        misplaced
            .push(Check("placement").ok(format!("every thread of {subjects} is in its place")));
    }
    findings.extend(misplaced);
    findings.extend(silent_shims(&survey, &containers)?);
    foreigners.retain(|process| !ours.contains(&process.pid));
    findings.extend(intruders(&owners, &foreigners));
    Ok(findings)
}

fn ledger(survey: &Survey<'_>, all: &[Container], owners: &[&Container]) -> Result<Vec<Finding>> {
    let (check, mut findings) = (Check("ledger"), Vec::new());
    for (corrupt, _) in survey.unreadable()? {
        let message = format!("{:?} blocks new reservations: {}", corrupt.path, corrupt.problem);
        let fix = format!("stop the container that it is named after, if that runs, and {REPAIR}");
        findings.push(check.fail(message, fix));
    }
    for dead in survey.unreleased() {
        let message =
            format!("{} has ended, and still holds {}", dead.tenant().name, dead.placement.cpus);
        findings.push(check.fail(message, REPAIR));
    }
    for (at, a) in owners.iter().enumerate() {
        for b in owners[..at]
            .iter()
            .filter(|b| a.claim.placement.cpus.intersects(&b.claim.placement.cpus))
        {
            let message = format!("{} and {} hold the same CPU", a.title(), b.title());
            findings.push(check.fail(message, "restart one of them"));
        }
    }
    if findings.is_empty() {
        findings.push(check.ok(format!(
            "{}, {} reserved",
            count(all.len(), "container"),
            owners.len()
        )));
    }
    Ok(findings)
}

/// A thread may narrow its own mask, so only a wider one is a fault.
fn placement(container: &Container, due: &CpuSet, pids: &[u32]) -> Option<Finding> {
    let (title, cpus) = (container.title(), container.cpus()?);
    // Nomad gives its shared tasks its own pool, which may be smaller.
    let is_nomads =
        container.identity.task.is_some() && container.claim.placement.class == Class::Shared;
    if cpus != *due && !(is_nomads && cpus.is_subset(due)) {
        let fix = format!(
            "{REPAIR}; if this comes back, find what else writes to {}",
            container.claim.cgroup
        );
        return Some(
            Check("placement").fail(format!("{title} has CPUs {cpus} instead of {due}"), fix),
        );
    }
    let strays = pids.iter().copied().chain(container.pid().filter(|_| !pids.is_empty()));
    let strays = BTreeSet::from_iter(strays.filter(|&pid| !threads::mask(pid).is_subset(due)));
    (!strays.is_empty()).then(|| {
        let strays = some_of(strays.iter().map(u32::to_string));
        let message = format!("{title} has threads that can leave CPUs {due}, in process {strays}");
        Check("placement")
            .fail(message, "restart it, and find what took them out of its cgroup")
            .about(title)
    })
}

fn silent_shims(survey: &Survey<'_>, containers: &[Container]) -> Result<Option<Finding>> {
    let accounts = containers.iter().zip(accounts::of(containers)?);
    let silent = accounts.filter(|(it, account)| account.is_none() && it.pid().is_some());
    let silent = Vec::from_iter(silent.filter_map(|(it, _)| {
        Some(format!("{} (shim {})", it.title(), survey.shim_of(&it.claim)?))
    }));
    Ok((!silent.is_empty()).then(|| {
        let fix = "if the shim is stopped or stuck, restart the container";
        Check("shims").warn(format!("no answer for {}", some_of(silent)), fix)
    }))
}

/// Processes that are not berth's, and can run on reserved CPUs.
fn intruders(owners: &[&Container], foreigners: &[Process]) -> Vec<Finding> {
    let masks = Vec::from_iter(foreigners.iter().map(|it| (it, threads::mask(it.pid))));
    let judge = |is_partition: bool| {
        let owners = owners.iter().filter(|owner| owner.claim.terms.partition == is_partition);
        let cpus: CpuSet = owners.map(|owner| &owner.claim.placement.cpus).sum();
        let mut found = Vec::from_iter(masks.iter().filter(|(_, mask)| mask.intersects(&cpus)));
        // Those that were there last come first.
        found.sort_by_cached_key(|(process, _)| !process.last_cpus().intersects(&cpus));
        let names = some_of(found.iter().map(|(it, _)| format!("{} ({})", it.name, it.pid)));
        let message = format!(
            "{} can run on the reserved CPUs {cpus}: {names}",
            count(found.len(), "other process")
        );
        let check = Check("foreigners");
        (!cpus.is_empty()).then(|| match (found.is_empty(), is_partition) {
            (true, _) => check.ok(format!("no other process can run on CPUs {cpus}")),
            (false, true) => check.fail(message, REPAIR).about(&cpus),
            (false, false) => check
                .warn(message, "if they matter, use berth.isolation=host or systemd's CPUAffinity"),
        })
    };
    [true, false].into_iter().filter_map(judge).collect()
}
