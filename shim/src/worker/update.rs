//! Changing a running container's resources. Engines resend whole blocks, so whatever repeats the
//! present state changes nothing.

use anyhow::Result;
use berth_config::CpuSet;
use berth_hooks::cgroup::Cgroup;
use berth_hooks::{Node, quota_is_redundant};
use oci_spec::runtime::{LinuxCpu, LinuxResources};

use crate::bundle::Record;
use crate::cgroup::{DevicePolicy, controls, kills_as_group};
use crate::engine::Subject;
use crate::fault::{Fault, Kind, unsupported};
use crate::spec;

pub fn update(mut subject: Subject, json: &str) -> Result<()> {
    let json = spec::parse::<LinuxResources>(json.as_bytes())?.into();
    let mut resources = spec::read::<LinuxResources>(&json)?.accept(subject.record.native_only)?;
    let controls = controls(&subject.cgroup);
    controls.check(&resources)?;
    let created_with = spec::resources(&subject.spec).cloned().unwrap_or_default();
    check_changeable(&subject.cgroup, &created_with, &resources)?;
    let devices = DevicePolicy::new(created_with.devices().as_deref().unwrap_or_default())?;
    let Some(cpu) = resources.cpu_mut() else { return controls.apply(&resources, &devices) };
    place(&mut subject, cpu)?;

    let Subject { bundle, record, .. } = subject;
    // A quota that was lifted counts again once the CPUs or the period have outgrown it.
    let quota = cpu.quota().filter(|&quota| quota != 0).or(record.quota);
    let period = cpu.period().filter(|&period| period > 0).or_else(|| controls.cpu_period());
    if let Some(own) = &record.reserved {
        cpu.set_quota(if quota_is_redundant(quota, period, own) { Some(-1) } else { quota });
    }
    controls.apply(&resources, &devices)?;
    if record.reserved.is_some() && quota != record.quota {
        bundle.write_record(&Record { quota, ..record })?;
    }
    Ok(())
}

/// Refuses a change of what can be set only at the create.
fn check_changeable(
    cgroup: &Cgroup,
    old: &LinuxResources,
    new: &LinuxResources,
) -> Result<(), Fault> {
    if new.devices().as_ref().is_some_and(|rules| !rules.is_empty())
        && new.devices() != old.devices()
    {
        return Err(unsupported("changing a running container's device rules"));
    }
    let was_grouped = kills_as_group(old).unwrap_or(false);
    if cgroup.scope().is_some() && kills_as_group(new).is_some_and(|is| is != was_grouped) {
        return Err(unsupported("changing memory.oom.group under systemd, which would undo that"));
    }
    Ok(())
}

/// Deals with the cpuset, and takes out memory nodes that are not to be applied.
fn place(subject: &mut Subject, cpu: &mut LinuxCpu) -> Result<()> {
    let (cpus, mems) = (list("cpus", cpu.cpus())?, list("mems", cpu.mems())?);
    if cpus.is_empty() && mems.is_empty() {
        return Ok(());
    }
    let Subject { bundle, record, cgroup, .. } = subject;
    let mut node = Node::lock(&record.state_dir, cgroup.layout())?;
    if !mems.is_empty()
        && !berth_hooks::takes_mems(&node.claim(&record.cgroup, bundle.dir())?, &mems)?
    {
        cpu.set_mems(None);
    }
    if !cpus.is_empty() {
        berth_hooks::reassign(&mut node, cgroup, bundle.dir(), cpus, cpu.shares())?;
        let own = node.claim(&record.cgroup, bundle.dir())?.own_cpus();
        if record.reserved.as_ref().is_some_and(|before| *before != own) {
            record.reserved = Some(own);
            bundle.write_record(record)?;
        }
    }
    Ok(())
}

fn list(field: &str, text: &Option<String>) -> Result<CpuSet, Fault> {
    let parsed = text.as_deref().unwrap_or_default().parse();
    parsed.map_err(|error| Kind::InvalidArgument.because(format_args!("cpu.{field}: {error}")))
}
