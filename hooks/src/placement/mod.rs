//! Which CPUs a container gets: a pure function of the machine, its tenants and the request.

mod fit;
mod floor;
#[cfg(test)]
mod properties;
mod refusal;
mod reserve;
mod search;
#[cfg(test)]
mod tests;

use berth_config::{Cores, CpuSet, Numa, Reservation, Smt};
use serde::{Deserialize, Serialize};

pub use self::refusal::{Reason, Refusal};
use self::reserve::Reserver;
use crate::{Locality, Topology};

/// How a container relates to the CPUs it runs on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Class {
    /// They are its own.
    Reserved,
    /// The engine named them; it yields those that someone reserves.
    Pinned,
    /// They are whatever nobody has reserved.
    Shared,
}

/// A container's standing claim, from which its CPUs follow at any moment.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    /// The kind of claim.
    pub class: Class,
    /// What a reserved container holds, idle siblings included. For the others, the CPUs that they
    /// would have if none were reserved.
    pub cpus: CpuSet,
}

impl Placement {
    /// The CPUs that the container has while `reserved` are taken.
    pub fn current(&self, reserved: &CpuSet) -> CpuSet {
        match self.class {
            Class::Reserved => self.cpus.clone(),
            Class::Pinned | Class::Shared => &self.cpus - reserved,
        }
    }
}

/// A container that is already placed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Tenant {
    /// What to call it in a message.
    pub name: String,
    /// Its claim.
    pub placement: Placement,
}

/// What a container wants.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Demand {
    /// From its annotations.
    pub reservation: Option<Reservation>,
    /// The cpuset in its spec, which also bounds a reservation.
    pub pinned: Option<CpuSet>,
    /// The CPUs of its parent cgroup.
    pub within: CpuSet,
}

/// What bears on a demand besides its CPUs.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Conditions {
    /// `berth.smt`.
    pub smt: Smt,
    /// `berth.numa`.
    pub numa: Numa,
    /// The nodes whose memory the container may use; `None` for all.
    pub mems: Option<CpuSet>,
    /// In a pod, the CPUs that the container requests, which is the most that it may hold.
    pub requested: Option<usize>,
    /// The engine has chosen the reservation. It yields to nothing but another reservation.
    pub is_adopted: bool,
    /// A shared container is placed even though nothing is left of the pool.
    pub may_fall_back: bool,
}

/// What a container is given.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Grant {
    /// Its claim.
    pub placement: Placement,
    /// The CPUs of a reservation on which nothing runs.
    pub idle: CpuSet,
    /// The node to which its memory is bound.
    pub node: Option<u32>,
}

/// Every CPU that some tenant has reserved.
pub fn reserved(tenants: &[Tenant]) -> CpuSet {
    let owners = tenants.iter().filter(|tenant| tenant.placement.class == Class::Reserved);
    owners.map(|owner| &owner.placement.cpus).sum()
}

/// [`grant`] with the default conditions, on a machine with one node and one cache.
pub fn place(
    topology: &Topology,
    policy: &Cores,
    tenants: &[Tenant],
    demand: &Demand,
) -> Result<Placement, Refusal> {
    let (locality, conditions) = Default::default();
    grant(topology, &locality, policy, tenants, demand, &conditions).map(|grant| grant.placement)
}

/// Places a container. `tenants` must hold every reserved container and, if `demand` has a
/// reservation, all the others too.
pub fn grant(
    topology: &Topology,
    locality: &Locality,
    policy: &Cores,
    tenants: &[Tenant],
    demand: &Demand,
    conditions: &Conditions,
) -> Result<Grant, Refusal> {
    let taken = reserved(tenants);
    let system = system(topology, policy);
    let usable = &topology.online & &demand.within;
    let bound = demand.pinned.as_ref().map_or_else(|| usable.clone(), |pinned| pinned & &usable);
    let open = if conditions.is_adopted { &usable - &taken } else { &(&usable - &system) - &taken };
    let free = &open & &bound;
    let refuse = |reason| Refusal::new(reason, &free, &system, tenants, &topology.online);

    if let Some(pinned) = &demand.pinned
        && !pinned.is_subset(&usable)
    {
        return Err(refuse(Reason::Unusable { cpus: pinned - &usable, usable }));
    }
    if let Some(reservation) = &demand.reservation {
        let (taken, bound, open) = (&taken, &bound, &open);
        let reserver =
            Reserver { topology, locality, policy, tenants, conditions, taken, bound, open };
        return reserver.reserve(reservation).map_err(refuse);
    }
    let placement = match &demand.pinned {
        Some(pinned) => Placement { class: Class::Pinned, cpus: pinned.clone() },
        None => {
            let pool = &usable - &topology.isolated;
            let cpus = if policy.share_system { pool } else { &pool - &system };
            Placement { class: Class::Shared, cpus }
        }
    };
    let falls_back = conditions.may_fall_back && placement.class == Class::Shared;
    if placement.current(&taken).is_empty() && (!falls_back || placement.cpus.is_empty()) {
        return Err(refuse(Reason::NothingLeft { of: placement.cpus }));
    }
    Ok(Grant { placement, idle: CpuSet::default(), node: None })
}

/// The CPUs that berth never chooses for a reservation.
pub fn system(topology: &Topology, policy: &Cores) -> CpuSet {
    policy.system.clone().unwrap_or_else(|| topology.default_system())
}
