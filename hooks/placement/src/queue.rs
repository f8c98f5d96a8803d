//! Serving the containers that wait for CPUs in the order in which they came.

use berth_config::CpuSet;
use berth_config::request::{CoreType, Numa, Reservation};
use berth_config::settings::Cores;

use crate::allocate::allocate;
use crate::capacity::system_cpus;
use crate::locality::Locality;
use crate::placement::{PlacedContainer, reserved_cpus};
use crate::request::{Constraints, CpuRequest, Held};
use crate::topology::Topology;

/// A container that waits for a reservation.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Waiter {
    /// What follows "is held for" in a message.
    pub name: String,
    /// What it asks for.
    pub request: CpuRequest,
    /// With the holds that are in its way.
    pub constraints: Constraints,
}

impl Waiter {
    /// A waiter that has these inputs to [`allocate`].
    pub fn new(name: String, request: CpuRequest, constraints: Constraints) -> Self {
        Self { name, request, constraints }
    }
}

/// The CPUs that a later request must leave to `waiters`, which are in order.
///
/// A waiter that can be served now keeps the CPUs that it will get. One that cannot keeps every free
/// CPU that it could use, so that small requests do not pass it for ever. But it keeps those only
/// from a request that `can_wait` too.
pub fn kept_for_waiters(
    topology: &Topology,
    locality: &Locality,
    settings: &Cores,
    containers: &[PlacedContainer],
    waiters: &[Waiter],
    can_wait: bool,
) -> Vec<Held> {
    let taken = &reserved_cpus(containers) | &system_cpus(topology, settings);
    let mut kept: Vec<(Held, bool)> = Vec::new();
    for Waiter { name, request, constraints } in waiters {
        let mut constraints = constraints.clone();
        constraints.held.extend(kept.iter().map(|(held, _)| held.clone()));
        let allocation = allocate(topology, locality, settings, containers, request, &constraints);
        let is_served = allocation.is_ok();
        let cpus = allocation.map(|it| it.placement.cpus).unwrap_or_else(|_| {
            let held: CpuSet = constraints.held.iter().map(|it| &it.cpus).sum();
            &(&usable_by(topology, locality, request, &constraints) - &taken) - &held
        });
        if !cpus.is_empty() {
            kept.push((Held::new(name.clone(), cpus), is_served));
        }
    }
    kept.into_iter().filter(|&(_, is_served)| is_served || can_wait).map(|(it, _)| it).collect()
}

fn usable_by(
    topology: &Topology,
    locality: &Locality,
    request: &CpuRequest,
    constraints: &Constraints,
) -> CpuSet {
    let listed = match &request.reservation {
        Some(Reservation::Exact(cpus)) => Some(cpus),
        _ => None,
    };
    let of_nodes = match constraints.numa {
        Numa::Node(node) => Some(locality.cpus_of_nodes(&CpuSet::from_iter([node]))),
        Numa::Require if !constraints.near.is_empty() => {
            Some(locality.cpus_of_nodes(&constraints.near))
        }
        _ => None,
    };
    // A host that shows no nodes has all of its CPUs on the first.
    let of_nodes = of_nodes.filter(|cpus| !cpus.is_empty());
    let of_kind = match constraints.core_type {
        Some(CoreType::Performance) => Some(&topology.online - &locality.efficiency_cpus()),
        Some(CoreType::Efficiency) => Some(locality.efficiency_cpus()),
        _ => None,
    };
    let limits = [
        Some(&request.within),
        request.pinned.as_ref(),
        listed,
        of_nodes.as_ref(),
        of_kind.as_ref(),
    ];
    limits.into_iter().flatten().fold(topology.online.clone(), |usable, limit| &usable & limit)
}
