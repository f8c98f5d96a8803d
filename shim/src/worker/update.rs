//! Changing a running container's resources. Engines resend whole blocks, so whatever repeats the
//! present state changes nothing.

use anyhow::Result;
use berth_config::CpuSet;
use berth_hooks::ledger::Claim;
use berth_hooks::placement::Class;
use berth_hooks::{Node, quota_is_redundant};
use oci_spec::runtime::{LinuxCpu, LinuxMemory, LinuxResources};

use crate::bundle::MemoryLimits;
use crate::cgroup::{DevicePolicy, controls, kills_as_group};
use crate::engine::Subject;
use crate::fault::{Fault, Kind};
use crate::spec;

pub fn update(mut subject: Subject, json: &str) -> Result<()> {
    let json = spec::parse::<LinuxResources>(json.as_bytes())?.into();
    let mut resources = spec::read::<LinuxResources>(&json)?.accept(subject.record.native_only)?;
    let created_with = spec::resources(&subject.spec).cloned().unwrap_or_default();
    let remembered = subject.record.memory.unwrap_or_else(|| limits_of(created_with.memory()));
    let memory = resources.memory_mut().as_mut().and_then(|it| complete(it, remembered));
    let controls = controls(&subject.cgroup);
    controls.check(&resources)?;
    warn_of_unchangeable(&subject, &created_with, &resources);
    let devices = DevicePolicy::new(created_with.devices().as_deref().unwrap_or_default())?;

    let last_period = subject.record.period.or_else(|| period_of(&created_with));
    let period = period_of(&resources).or(last_period);
    let (mut quota, mut old_claim) = (subject.record.quota, None);
    if let Some(cpu) = resources.cpu_mut() {
        old_claim = place(&mut subject, cpu)?;
        if let Some(own) = &subject.record.reserved {
            // A quota that was lifted counts again once the CPUs or the period have outgrown it.
            quota = cpu.quota().filter(|&quota| quota != 0).or(quota);
            let period = period.or_else(|| controls.cpu_period());
            cpu.set_quota(if quota_is_redundant(quota, period, own) { Some(-1) } else { quota });
        }
        // systemd resets the period of a cgroup that has no quota.
        if subject.cgroup.scope().is_some() && cpu.quota() > Some(0) {
            cpu.set_period(period);
        }
    }
    let extras = take_extras(&mut resources);
    if let Err(error) = controls.update(&resources, &devices) {
        if let Some(Err(error)) = old_claim.map(|claim| restore_cpus(&mut subject, &claim)) {
            log::warn!("undo an update that failed: {error:#}");
        }
        return Err(error);
    }
    if let Err(error) = controls.apply(&extras, &devices) {
        log::warn!("ignoring a part of the update, as runc does: {error:#}");
    }

    let Subject { bundle, mut record, .. } = subject;
    if (quota, period) != (record.quota, last_period)
        || memory.is_some_and(|memory| memory != remembered)
    {
        (record.quota, record.period, record.memory) = (quota, period, memory.or(record.memory));
        bundle.write_record(&record)?;
    }
    Ok(())
}

/// The CFS period that `resources` set. `unified` is written last.
fn period_of(resources: &LinuxResources) -> Option<u64> {
    let unified =
        || resources.unified().as_ref()?.get("cpu.max")?.split_whitespace().nth(1)?.parse().ok();
    unified().or_else(|| resources.cpu().as_ref()?.period()).filter(|&period| period > 0)
}

fn limits_of(memory: &Option<LinuxMemory>) -> MemoryLimits {
    let memory = memory.unwrap_or_default();
    MemoryLimits { limit: memory.limit().unwrap_or(0), swap: memory.swap().unwrap_or(0) }
}

/// The swap limit includes memory, so each of the two is set in the light of the other. As in
/// `runc update`, one that is not named keeps its last value, but lifting the memory limit lifts
/// both. Returns the two, if either was named.
fn complete(memory: &mut LinuxMemory, last: MemoryLimits) -> Option<MemoryLimits> {
    // Older versions of dockerd send a limit of 0 with every update that leaves it alone.
    let named = memory.limit().filter(|&limit| limit != 0);
    named.or(memory.swap())?;
    let limit = named.unwrap_or(last.limit);
    let swap = memory.swap().unwrap_or(if named == Some(-1) { 0 } else { last.swap });
    memory.set_limit(Some(limit)).set_swap(Some(swap));
    Some(MemoryLimits { limit, swap })
}

/// What runc leaves out of an update. berth sets it where it can, and the update does not fail for it.
fn take_extras(resources: &mut LinuxResources) -> LinuxResources {
    let mut extras = LinuxResources::default();
    extras.set_hugepage_limits(resources.hugepage_limits_mut().take());
    extras.set_network(resources.network_mut().take()).set_rdma(resources.rdma_mut().take());
    extras
}

fn warn_of_unchangeable(subject: &Subject, old: &LinuxResources, new: &LinuxResources) {
    if new.devices().as_ref().is_some_and(|rules| !rules.is_empty())
        && new.devices() != old.devices()
    {
        log::warn!("ignoring the device rules of an update, as runc does");
    }
    let was_grouped = kills_as_group(old).unwrap_or(false);
    if subject.cgroup.scope().is_some() && kills_as_group(new).is_some_and(|is| is != was_grouped) {
        log::warn!("systemd will undo the change of memory.oom.group when it reloads");
    }
}

/// Deals with the cpuset, and takes out memory nodes that are not to be applied. Returns the claim
/// as it was, if it may have changed.
fn place(subject: &mut Subject, cpu: &mut LinuxCpu) -> Result<Option<Claim>> {
    let (cpus, mems) = (list("cpus", cpu.cpus())?, list("mems", cpu.mems())?);
    cpu.set_mems(None);
    if cpus.is_empty() && mems.is_empty() {
        return Ok(None);
    }
    let layout = subject.cgroup.layout().clone();
    let mut node = Node::lock(&subject.record.state_dir, &layout)?;
    let claim = node.claim(&subject.record.cgroup, subject.bundle.dir())?;
    if !mems.is_empty() && berth_hooks::takes_mems(&claim, &mems)? {
        cpu.set_mems(Some(mems.to_string()));
    }
    if cpus.is_empty() {
        return Ok(None);
    }
    reassign(subject, &mut node, cpus, cpu.shares())?;
    Ok(Some(claim))
}

fn reassign(
    subject: &mut Subject,
    node: &mut Node<'_>,
    cpus: CpuSet,
    shares: Option<u64>,
) -> Result<()> {
    let Subject { bundle, record, cgroup, .. } = subject;
    berth_hooks::reassign(node, cgroup, bundle.dir(), cpus, shares)?;
    let own = node.claim(&record.cgroup, bundle.dir())?.own_cpus();
    if record.reserved.as_ref().is_some_and(|before| *before != own) {
        record.reserved = Some(own);
        bundle.write_record(record)?;
    }
    Ok(())
}

/// A reservation goes back only if nobody has taken its old CPUs meanwhile.
fn restore_cpus(subject: &mut Subject, old: &Claim) -> Result<()> {
    let layout = subject.cgroup.layout().clone();
    let mut node = Node::lock(&subject.record.state_dir, &layout)?;
    match old.placement.class {
        Class::Reserved => reassign(subject, &mut node, old.own_cpus(), None),
        Class::Pinned | Class::Shared => Ok(node.change(&old.record)?),
    }
}

fn list(field: &str, text: &Option<String>) -> Result<CpuSet, Fault> {
    let parsed = berth_hooks::parse_cpuset(field, text.as_deref().unwrap_or_default());
    parsed.map_err(|error| Kind::InvalidArgument.because(format_args!("cpu.{field}: {error}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_period_in_unified_overrides_the_specs() {
        let period = |max: &str| {
            let json = serde_json::json!({"cpu": {"period": 7}, "unified": {"cpu.max": max}});
            period_of(&serde_json::from_value(json).unwrap())
        };
        assert_eq!([period("500000 1000000"), period("max")], [Some(1_000_000), Some(7)]);
    }
}
