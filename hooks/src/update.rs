//! What becomes of the cpuset that an engine sends for a running container.

use std::path::Path;

use berth_config::{CpuSet, Reservation};

use crate::cgroup::Cgroup;
use crate::ledger::{Claim, Record, Terms};
use crate::placement::{Class, Conditions, Demand, Reason, Refusal, grant, place};
use crate::spec::SHARES_PER_CPU;
use crate::{Error, Locality, Node, Topology};

/// Gives a running container the cpuset that its engine sent in an update. An adopted reservation
/// moves to it. One that was asked for by annotation refuses any that is new. `shares` are the
/// update's, if it has any.
pub fn reassign(
    node: &mut Node<'_>,
    cgroup: &Cgroup,
    bundle: &Path,
    to: CpuSet,
    shares: Option<u64>,
) -> Result<(), Error> {
    let claim = node.claim(cgroup.path(), bundle)?;
    let Terms { adopted, node: bound_to, idle, in_pod, .. } = &claim.terms;
    // kubelet makes a set exclusive only if it is as large as the request.
    let requested = shares.filter(|&shares| shares > 0).map(|shares| shares / SHARES_PER_CPU);
    let is_exclusive =
        !in_pod || to.len() as u64 == requested.unwrap_or(claim.terms.bound.len() as u64);
    // What its annotations asked of the old CPUs is not known to hold for others.
    if adopted.is_none() || !is_exclusive || bound_to.is_some() || !idle.is_empty() {
        return repin(node, cgroup, bundle, to);
    } else if claim.own_cpus() == to {
        return node.relocate(&claim, &to);
    }
    let mut others = node.tenants()?;
    others.retain(|other| *other != claim.tenant());
    let reservation = Some(Reservation::Exact(to.clone()));
    let demand = Demand { reservation, pinned: None, within: node.within(cgroup)? };
    let conditions = Conditions { is_adopted: true, ..Conditions::default() };
    let (topology, flat) = (Topology::read()?, Locality::default());
    grant(&topology, &flat, &Default::default(), &others, &demand, &conditions)?;
    node.relocate(&claim, &to)
}

/// [`reassign`], except that it moves no reservation.
pub fn repin(node: &Node<'_>, cgroup: &Cgroup, bundle: &Path, to: CpuSet) -> Result<(), Error> {
    let claim = node.claim(cgroup.path(), bundle)?;
    let (own, Terms { bound, in_pod, .. }) = (claim.own_cpus(), &claim.terms);
    match claim.placement.class {
        Class::Reserved if to == own || to == *bound || (*in_pod && own.is_subset(&to)) => Ok(()),
        Class::Reserved => Err(Refusal::from(Reason::Immovable { own, to }).into()),
        // The last attempt may have failed after it was recorded.
        Class::Pinned if own == to => node.change(&claim),
        Class::Pinned | Class::Shared => {
            let demand =
                Demand { reservation: None, pinned: Some(to), within: node.within(cgroup)? };
            // No setting bears on a pinned set.
            let placement =
                place(&Topology::read_outline()?, &Default::default(), &node.owners(), &demand)?;
            node.change(&Record { placement, ..claim.record })
        }
    }
}

/// Whether the memory nodes of an update are to be applied. A container whose memory is bound
/// keeps its node, and refuses a set that leaves it out.
pub fn takes_mems(claim: &Claim, to: &CpuSet) -> Result<bool, Error> {
    match claim.terms.node {
        None => Ok(true),
        Some(node) if to.contains(node) => Ok(false),
        Some(node) => Err(Refusal::from(Reason::MemoryIsBound { node, to: to.clone() }).into()),
    }
}
