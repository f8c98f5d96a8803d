//! Changing a running container's resources. Docker and kubelet resend whole blocks, so whatever
//! repeats the present state changes nothing.

use anyhow::Result;
use berth_cgroups::{DevicePolicy, oom_group};
use berth_config::CpuSet;
use berth_config::settings::Source;
use berth_engine::{Container, MemoryLimits, spec};
use berth_ledger::{Claim, Ledger, quota_is_redundant};
use berth_sys::describe;
use berth_sys::failpoint::reach as failpoint;
use oci_spec::runtime::{LinuxCpu, LinuxMemory, LinuxResources};

use super::recover;
use super::resize::{self, period_of};
use crate::status::{Code, Status};

pub fn update(mut container: Container, source: &Source, json: &str) -> Result<()> {
    let json = spec::parse::<LinuxResources>(json.as_bytes())?.into();
    let mut resources =
        spec::read::<LinuxResources>(&json)?.accept(container.record.native_only)?;
    let created_with = spec::resources(&container.spec).cloned().unwrap_or_default();
    let last_memory = container.record.memory.unwrap_or_else(|| limits_of(created_with.memory()));
    let memory = resources.memory_mut().as_mut().and_then(|it| complete(it, last_memory));
    container.cgroup.check_limits(&resources)?;
    warn_of_unchangeable(&container, &created_with, &resources);
    let devices = DevicePolicy::new(created_with.devices().as_deref().unwrap_or_default())?;

    let last_period = container.record.period.or_else(|| period_of(&created_with));
    let period = period_of(&resources).or(last_period);
    let (mut quota, mut old_claim) = (container.record.quota, None);
    if let Some(cpu) = resources.cpu_mut() {
        old_claim = update_placement(&mut container, cpu)?;
        if let Some(shares) = cpu.shares().filter(|&it| it > 0 && container.record.follows_request)
        {
            container = resize::follow_request(container, source, shares)?;
            old_claim.take_if(|old| old.is_reserved() || container.record.reserved.is_some());
        }
        quota = cpu.quota().filter(|&quota| quota != 0).or(quota);
        if let Some(own) = &container.record.reserved {
            // A quota that was removed as redundant applies again once it is less than the CPUs deliver.
            let period = period.or_else(|| container.cgroup.cpu_period());
            cpu.set_quota(if quota_is_redundant(quota, period, own) { Some(-1) } else { quota });
        }
        // systemd resets the period of a cgroup that has no quota.
        if container.cgroup.is_scope() && cpu.quota() > Some(0) {
            cpu.set_period(period);
        }
    }
    let mems = resources.cpu().as_ref().and_then(|cpu| cpu.mems().as_ref()?.parse().ok());
    let best_effort = take_best_effort(&mut resources);
    let update_limits = || {
        failpoint("update.limits")?;
        anyhow::Ok(container.update_limits(&resources, &devices)?)
    };
    if let Err(error) = update_limits() {
        if let Some(Err(error)) = old_claim.map(|claim| restore_cpus(&mut container, &claim)) {
            log::warn!("undo an update that failed: {error:#}");
        }
        return Err(error);
    }
    if let Err(error) = container.cgroup.set_limits(&best_effort, &devices) {
        log::warn!("ignoring a part of the update, as runc does: {}", describe(&error));
    }

    failpoint("update.write_record")?;
    let Container { bundle, mut record, .. } = container;
    if (quota, period) != (record.quota, last_period)
        || memory.is_some_and(|memory| memory != last_memory)
        || (mems.is_some() && mems != record.mems)
    {
        record.mems = mems.or(record.mems);
        (record.quota, record.period, record.memory) = (quota, period, memory.or(record.memory));
        bundle.write_record(&record)?;
    }
    Ok(())
}

fn limits_of(memory: &Option<LinuxMemory>) -> MemoryLimits {
    let memory = memory.unwrap_or_default();
    MemoryLimits::new(memory.limit().unwrap_or(0), memory.swap().unwrap_or(0))
}

/// The swap limit includes memory, so the two are always set together. As in
/// `runc update`, one that is not named keeps its last value, but removing the memory limit removes
/// both. Returns the two, if either was named.
fn complete(memory: &mut LinuxMemory, last: MemoryLimits) -> Option<MemoryLimits> {
    // Older versions of dockerd send a limit of 0 with every update that leaves it alone.
    let named = memory.limit().filter(|&limit| limit != 0);
    named.or(memory.swap())?;
    let limit = named.unwrap_or(last.limit);
    let swap = memory.swap().unwrap_or(if named == Some(-1) { 0 } else { last.swap });
    memory.set_limit(Some(limit)).set_swap(Some(swap));
    Some(MemoryLimits::new(limit, swap))
}

/// What `runc update` ignores. berth sets it where it can, and the update does not fail for it.
fn take_best_effort(resources: &mut LinuxResources) -> LinuxResources {
    let mut best_effort = LinuxResources::default();
    best_effort.set_hugepage_limits(resources.hugepage_limits_mut().take());
    best_effort.set_network(resources.network_mut().take()).set_rdma(resources.rdma_mut().take());
    best_effort
}

fn warn_of_unchangeable(container: &Container, old: &LinuxResources, new: &LinuxResources) {
    if new.devices().as_ref().is_some_and(|rules| !rules.is_empty())
        && new.devices() != old.devices()
    {
        log::warn!("ignoring the device rules of an update, as runc does");
    }
    let was_grouped = oom_group(old).unwrap_or(false);
    if container.cgroup.is_scope() && oom_group(new).is_some_and(|is| is != was_grouped) {
        log::warn!("systemd will undo the change of memory.oom.group when it reloads");
    }
}

/// Applies the cpuset, and takes out memory nodes that are not to be applied. Returns the claim
/// as it was, if it may have changed.
fn update_placement(container: &mut Container, cpu: &mut LinuxCpu) -> Result<Option<Claim>> {
    let (cpus, mems) = (list("cpus", cpu.cpus())?, list("mems", cpu.mems())?);
    cpu.set_mems(None);
    if cpus.is_empty() && mems.is_empty() {
        return Ok(None);
    }
    let layout = container.cgroup.layout().clone();
    let mut ledger = Ledger::lock(&container.record.state_dir, &layout)?;
    let claim = ledger.claim(&container.record.cgroup, container.bundle.dir())?;
    if !mems.is_empty() && claim.accepts_mems(&mems)? {
        cpu.set_mems(Some(mems.to_string()));
    }
    if cpus.is_empty() {
        return Ok(None);
    }
    update_cpuset(container, &mut ledger, cpus, cpu.shares())?;
    Ok(Some(claim))
}

fn update_cpuset(
    container: &mut Container,
    ledger: &mut Ledger<'_>,
    cpus: CpuSet,
    shares: Option<u64>,
) -> Result<()> {
    let Container { bundle, record, .. } = container;
    failpoint("update.cpuset")?;
    let updated = ledger.update_cpuset(&record.cgroup, bundle.dir(), cpus, shares);
    if (ledger.has_deferred_any() || updated.is_err()) && ledger.has_unfinished_work() {
        recover::start(&record.state_dir);
    }
    updated?;
    let own = ledger.claim(&record.cgroup, bundle.dir())?.own_cpus();
    if record.reserved.as_ref().is_some_and(|before| *before != own) {
        record.reserved = Some(own);
        bundle.write_record(record)?;
    }
    Ok(())
}

/// A reservation goes back only if nobody has taken its old CPUs meanwhile.
fn restore_cpus(container: &mut Container, old: &Claim) -> Result<()> {
    let layout = container.cgroup.layout().clone();
    let mut ledger = Ledger::lock(&container.record.state_dir, &layout)?;
    match old.is_reserved() {
        true => update_cpuset(container, &mut ledger, old.own_cpus(), None),
        false => Ok(ledger.update_claim(old)?),
    }
}

fn list(field: &str, text: &Option<String>) -> Result<CpuSet, Status> {
    let parsed = berth_ledger::parse_cpuset(field, text.as_deref().unwrap_or_default());
    parsed.map_err(|error| Status::new(Code::InvalidArgument, format_args!("cpu.{field}: {error}")))
}
