//! Compares the ledger with the cpusets and CPU affinities that the kernel reports.
//!
//! A check gives its `ok` beside any problems, since `confirm` may find that none of those lasts.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use berth_cgroups::Layout;
use berth_config::CpuSet;
use berth_config::settings::Settings;
use berth_ledger::{Claim, Snapshot, Store, events};
use berth_placement::Class;
use berth_sys::lock;

use super::finding::{Check, Finding, key_of};
use super::{boot, interrupts, nomad, other_processes, pod_quota, requests};
use crate::host::process;
use crate::inventory::{self, Container};
use crate::output::text::{count, short_list};
use crate::shim_client::ShimClient;
use crate::{counters, noise};

const REPAIR: &str = "run berth doctor --repair";
/// An event that has been queued for this long is overdue.
const EVENT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the reserved CPUs are watched.
const NOISE_INTERVAL: Duration = Duration::from_millis(500);

pub fn check(
    settings: &Settings,
    layout: &Layout,
    client: &dyn ShimClient,
    cri_sockets: &[PathBuf],
) -> Result<Vec<Finding>> {
    let snapshot = Snapshot::take(&settings.state_dir, layout)?;
    let containers = inventory::from_snapshot(&snapshot, layout)?;
    let owners = containers.iter().filter(|it| it.claim.placement.class == Class::Reserved);
    let owners = Vec::from_iter(owners);
    let shims = BTreeSet::from_iter(containers.iter().filter_map(|it| snapshot.shim_of(&it.claim)));
    // Listed before the cgroups are read, so that a process that a container forks in between is
    // not reported as an outside one.
    let mut others = Vec::from_iter(process::list());
    let mut berth_pids = shims.clone();

    let mut findings = check_locks(settings);
    findings.extend(check_ledger(&snapshot, &containers, &owners)?);
    let mut misplaced = Vec::new();
    for container in &containers {
        let pids = container.cpuset_cgroup().processes()?;
        misplaced.extend(check_placement(
            container,
            &snapshot.desired_cpus(&container.claim)?,
            &pids,
        ));
        berth_pids.extend(pids);
        if let Some(execs) = container.claim.execs_claim() {
            misplaced.extend(check_execs(&execs, &snapshot.desired_cpus(&execs)?, layout));
            berth_pids.extend(container.cgroup.processes()?);
        }
    }
    let claimed = owners.iter().map(|it| &it.claim.placement.cpus);
    let corrupt = snapshot.corrupt_records()?;
    let reserved: CpuSet = claimed.chain(corrupt.iter().map(|(_, cpus)| cpus)).sum();
    for &shim in &shims {
        let overlap = &process::allowed_cpus(shim) & &reserved;
        let message = format!("shim {shim} can run on the reserved CPUs {overlap}");
        let fix = format!("{REPAIR}; containerd's cgroup must have some CPU that is not reserved");
        misplaced.extend((!overlap.is_empty()).then(|| Check("placement").fail(message, fix)));
    }
    let checked = [count(containers.len(), "container"), count(shims.len(), "shim")].join(" and ");
    misplaced.push(
        Check("placement").ok(format!("every thread of {checked} has the right CPU affinity")),
    );
    findings.extend(misplaced);
    findings.extend(check_shims_respond(&snapshot, &containers, client)?);
    others.retain(|process| !berth_pids.contains(&process.pid));
    findings.extend(requests::check(&containers, &others, cri_sockets));
    findings.extend(pod_quota::check(&containers));
    findings.extend(nomad::check(settings, layout)?);
    findings.extend(check_events(settings)?);
    let context = noise::Context { layout, snapshot: &snapshot, containers: &containers };
    let noise = if owners.is_empty() {
        Vec::new()
    } else {
        noise::measure(&context, &owners, NOISE_INTERVAL)?
    };
    findings.extend(other_processes::check(&owners, &others, &noise));
    findings.extend(interrupts::check(&snapshot, &owners, &others, &noise)?);
    findings.extend(boot::check(&owners)?);
    Ok(findings)
}

fn check_locks(settings: &Settings) -> Vec<Finding> {
    let check = |path: PathBuf| {
        let holder = lock::holder(&path)?;
        let message = format!("{holder} holds {path:?}, so creates and deletes can fail");
        Some(
            Check("ledger")
                .fail(message, holder.remedy())
                .with_keys([format!("{path:?} {:?}", holder.pid)]),
        )
    };
    Store::locks(&settings.state_dir).into_iter().filter_map(check).collect()
}

fn check_ledger(
    snapshot: &Snapshot<'_>,
    all: &[Container],
    owners: &[&Container],
) -> Result<Vec<Finding>> {
    let (check, mut findings) = (Check("ledger"), Vec::new());
    for (corrupt, _) in snapshot.corrupt_records()? {
        let message = format!("{:?} blocks new reservations: {}", corrupt.path, corrupt.problem);
        let fix = format!("stop the container that it is named after, if that runs, and {REPAIR}");
        findings.push(check.fail(message, fix));
    }
    for stale in snapshot.stale_reservations() {
        let message = format!(
            "{} has exited, but still reserves CPUs {}",
            stale.name(),
            stale.placement.cpus
        );
        findings.push(check.fail(message, REPAIR).with_keys([key_of(stale)]));
    }
    for lost in snapshot.unrecorded()? {
        let message = format!("{} is running, but the ledger has lost its record", lost.name());
        findings.push(check.fail(message, REPAIR));
    }
    for (at, a) in owners.iter().enumerate() {
        let sharing = owners[..at].iter().filter(|b| a.claim.shares_cpus_with(&b.claim));
        findings.extend(sharing.map(|b| check_sharing(a, b)));
    }
    findings.push(check.ok(format!(
        "{}, {} reserved",
        count(all.len(), "container"),
        owners.len()
    )));
    Ok(findings)
}

/// Two reservations have the same CPU in one pod, and for a while in a hand-over or under one hold.
fn check_sharing(a: &Container, b: &Container) -> Finding {
    let (check, both) = (Check("ledger"), format!("{} and {}", a.title(), b.title()));
    let cpus = &a.claim.placement.cpus & &b.claim.placement.cpus;
    let has_partition = a.claim.terms.partition || b.claim.terms.partition;
    let gap = if has_partition { ", which are open to the host meanwhile" } else { "" };
    match a.claim.hold().filter(|&hold| Some(hold) == b.claim.hold()) {
        Some(hold) => check.warn(
            format!("{both} have the hold {hold}, and share CPUs {cpus}{gap}"),
            "stop one of them, or give each replica its own berth.hold",
        ),
        None if a.claim.has_same_pod(&b.claim) && has_partition => check.warn(
            format!("{both} are in one pod, and share CPUs {cpus}{gap}"),
            "give each container CPUs of its own",
        ),
        None if a.claim.has_same_pod(&b.claim) => {
            check.ok(format!("{both} are in one pod, and share CPUs {cpus}"))
        }
        None if a.claim.has_same_allocator(&b.claim) => check.warn(
            format!("{both} were both given CPUs {cpus} by their container manager{gap}"),
            "if the older one does not end by itself, stop it",
        ),
        None => check.fail(format!("{both} have reserved the same CPU"), "restart one of them"),
    }
}

fn check_events(Settings { state_dir, logs, .. }: &Settings) -> Result<Option<Finding>> {
    let oldest =
        events::queued(state_dir, &logs.dir)?.first().and_then(|it| it.at()?.elapsed().ok());
    let message =
        format!("events have yet to be written to {:?}, and a reboot would lose them", logs.dir);
    let fix = format!("make that directory writable, or free its disk, and {REPAIR}");
    Ok((oldest > Some(EVENT_TIMEOUT)).then(|| Check("events").warn(message, fix)))
}

/// A thread may narrow its own affinity, so only a wider one is an error.
fn check_placement(container: &Container, desired: &CpuSet, pids: &[u32]) -> Option<Finding> {
    let (title, cpus) = (container.title(), container.cpus()?);
    // Nomad gives its shared tasks its own pool, and an older shim's claim does not follow that.
    let is_shared_nomad_task =
        container.identity.task.is_some() && container.claim.placement.class == Class::Shared;
    if cpus != *desired && !(is_shared_nomad_task && cpus.is_subset(desired)) {
        let fix = format!(
            "{REPAIR}; if this recurs, find what else writes to {}",
            container.claim.cgroup
        );
        let message = format!("{title} has CPUs {cpus} instead of {desired}");
        let key = format!("{} {cpus} {desired}", key_of(&container.claim));
        return Some(Check("placement").fail(message, fix).with_keys([key]));
    }
    let escaped = pids.iter().copied().chain(container.pid().filter(|_| !pids.is_empty()));
    let escaped =
        BTreeSet::from_iter(escaped.filter(|&pid| !process::allowed_cpus(pid).is_subset(desired)));
    (!escaped.is_empty()).then(|| {
        let pids = short_list(escaped.iter().map(u32::to_string));
        let message =
            format!("{title} has threads that can leave CPUs {desired}, in process {pids}");
        Check("placement")
            .fail(message, "restart it, and find what took them out of its cgroup")
            .with_keys([key_of(&container.claim)])
    })
}

fn check_execs(execs: &Claim, desired: &CpuSet, layout: &Layout) -> Option<Finding> {
    let cgroup = execs.cgroup_in(layout);
    let cpus = cgroup.effective_cpus().ok().filter(|cpus| cgroup.exists() && cpus != desired)?;
    Some(
        Check("placement")
            .fail(format!("{} have CPUs {cpus} instead of {desired}", execs.name()), REPAIR),
    )
}

fn check_shims_respond(
    snapshot: &Snapshot<'_>,
    containers: &[Container],
    client: &dyn ShimClient,
) -> Result<Option<Finding>> {
    let responses = containers.iter().zip(counters::fetch(containers, client)?);
    let is_running =
        |it: &Container| it.pid().is_some() && it.cgroup.is_populated().unwrap_or(true);
    let silent = responses.filter(|(it, counters)| counters.is_none() && is_running(it));
    let silent = Vec::from_iter(silent.filter_map(|(it, _)| {
        Some(format!("{} (shim {})", it.title(), snapshot.shim_of(&it.claim)?))
    }));
    Ok((!silent.is_empty()).then(|| {
        let message = format!("no response for {}", short_list(silent.iter().cloned()));
        let fix = "if the shim is stopped or stuck, restart the container";
        Check("shims").warn(message, fix).with_keys(silent)
    }))
}
