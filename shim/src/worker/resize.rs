//! The worker's part of `berth resize`, and of a pod's in-place resize.

use anyhow::{Context, Result};
use berth_cgroups::DevicePolicy;
use berth_config::request::Resize;
use berth_config::settings::{Settings, Source};
use berth_engine::{Container, spec};
use berth_ledger::{Claim, Ledger, RawSpec, quota_is_redundant};
use berth_sys::failpoint::reach as failpoint;
use oci_spec::runtime::{LinuxCpu, LinuxResources};

use super::recover;

/// `source` is the one that the container was created with.
pub fn resize(container: Container, source: &Source, keys: &Resize) -> Result<()> {
    let Container { bundle, record, cgroup, .. } = &container;
    let (settings, spec) = (Settings::load(source)?, RawSpec::from(bundle.read_spec()?));
    let mut ledger = Ledger::lock(&record.state_dir, cgroup.layout())?;
    ledger.resize(&settings, cgroup, bundle.dir(), &spec, record.mems.clone(), keys)?;
    drop(ledger);
    // An earlier resize may have failed to set the limits.
    follow_claim(container, true)
}

/// Fits the reservation of a pod's container to the `shares` of an update. Returns the container as it
/// is afterwards.
pub fn follow_request(container: Container, source: &Source, shares: u64) -> Result<Container> {
    let Container { bundle, record, cgroup, .. } = &container;
    let (settings, spec) = (Settings::load(source)?, RawSpec::from(bundle.read_spec()?));
    let mut ledger = Ledger::lock(&record.state_dir, cgroup.layout())?;
    let mems = record.mems.clone();
    let has_changed =
        ledger.follow_request(&settings, cgroup, bundle.dir(), &spec, mems, shares)?;
    drop(ledger);
    if !has_changed {
        return Ok(container);
    }
    let bundle = bundle.clone();
    follow_claim(container, true)?;
    Ok(Container::load(bundle)?)
}

/// Gives the container what follows from its claim: `BERTH_CPUS` for its execs, its CFS quota and its
/// memory nodes. The server also has this done after a resize that has failed or was killed.
pub fn follow_claim(container: Container, even_if_unchanged: bool) -> Result<()> {
    let Container { bundle, record, cgroup, .. } = &container;
    let ledger = Ledger::lock(&record.state_dir, cgroup.layout());
    if ledger.as_ref().map_or(true, Ledger::has_unfinished_work) {
        recover::start(&record.state_dir);
    }
    let claim = ledger?.claim(&record.cgroup, bundle.dir())?;
    let mut followed = record.clone();
    followed.reserved = claim.is_reserved().then(|| claim.own_cpus());
    (followed.has_partition, followed.node) = (claim.terms.partition, claim.terms.node);
    if !even_if_unchanged && (&followed.reserved, followed.node) == (&record.reserved, record.node)
    {
        return Ok(());
    }
    failpoint("resize.limits")?;
    let limited = set_limits(&container, &claim);
    if limited.is_err() {
        followed.node = record.node;
    }
    failpoint("resize.write_record")?;
    bundle.write_record(&followed)?;
    limited.context("the container has its new CPUs, but not their quota or memory nodes")
}

fn set_limits(container: &Container, claim: &Claim) -> Result<()> {
    let Container { record, cgroup, spec, .. } = container;
    let created_with = spec::resources(spec).cloned().unwrap_or_default();
    let mut cpu = LinuxCpu::default();
    if let Some(quota) = record.quota.filter(|&quota| quota > 0) {
        // systemd resets the period of a cgroup that has no quota.
        let period =
            record.period.or_else(|| period_of(&created_with)).or_else(|| cgroup.cpu_period());
        match claim.is_reserved() && quota_is_redundant(Some(quota), period, &claim.own_cpus()) {
            true => cpu.set_quota(Some(-1)),
            false => cpu.set_quota(Some(quota)).set_period(period),
        };
    }
    if claim.terms.node != record.node {
        let unbound = record.mems.clone().or(cgroup.mems_of_parent()?);
        let bound = claim.terms.node.map(|node| node.to_string());
        cpu.set_mems(bound.or(unbound.map(|nodes| nodes.to_string())));
    }
    if cpu == LinuxCpu::default() {
        return Ok(());
    }
    let mut resources = LinuxResources::default();
    resources.set_cpu(Some(cpu));
    let devices = DevicePolicy::new(created_with.devices().as_deref().unwrap_or_default())?;
    Ok(container.update_limits(&resources, &devices)?)
}

/// The CFS period that `resources` set. `unified` is written last.
pub fn period_of(resources: &LinuxResources) -> Option<u64> {
    let unified =
        || resources.unified().as_ref()?.get("cpu.max")?.split_whitespace().nth(1)?.parse().ok();
    unified().or_else(|| resources.cpu().as_ref()?.period()).filter(|&period| period > 0)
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
