//! Admitting a container, and updating its cpuset.

use std::path::Path;

use berth_config::{CpuSet, Settings};
use berth_placement::Class;

use super::cgroup::Cgroup;
use super::cgroup::systemd::Opening;
use super::error::Error;
use super::node::Node;
use super::record::Claim;
use super::spec::{Applicant, Plan, RawSpec};

#[deprecated(note = "berth_ledger::Ledger::admit returns the claim and the CPUs")]
#[derive(Debug, Clone)]
pub struct Admitted {
    pub class: Class,
    pub cpus: CpuSet,
}

#[deprecated(note = "use berth_ledger::Ledger::admit")]
pub fn admit(
    node: &mut Node<'_>,
    settings: &Settings,
    applicant: Applicant<'_>,
    plan: &Plan,
    cgroup: &Cgroup,
    opening: Option<&Opening>,
    spec: &mut RawSpec,
) -> Result<Admitted, Error> {
    let (claim, cpus) = node.ledger().admit(
        &settings.clone().into(),
        applicant.to_current(),
        &plan.to_current(),
        &cgroup.current,
        opening.map(Opening::to_current).as_ref(),
        &mut spec.0,
    )?;
    Ok(Admitted { class: claim.placement.class, cpus })
}

#[deprecated(note = "use berth_ledger::Ledger::update_cpuset")]
pub fn reassign(
    node: &mut Node<'_>,
    cgroup: &Cgroup,
    bundle: &Path,
    to: CpuSet,
    shares: Option<u64>,
) -> Result<(), Error> {
    Ok(node.ledger().update_cpuset(cgroup.path(), bundle, to, shares)?)
}

#[deprecated(note = "use berth_ledger::Ledger::update_pinned")]
pub fn repin(node: &Node<'_>, cgroup: &Cgroup, bundle: &Path, to: CpuSet) -> Result<(), Error> {
    Ok(node.ledger().update_pinned(cgroup.path(), bundle, to)?)
}

#[deprecated(note = "use berth_ledger::Claim::accepts_mems")]
pub fn takes_mems(claim: &Claim, to: &CpuSet) -> Result<bool, Error> {
    Ok(claim.to_current().accepts_mems(to)?)
}
