//! Which CPUs a container gets: a pure function of the machine, its tenants and the request.

mod refusal;
#[cfg(test)]
mod tests;

use berth_config::{Cores, CpuSet, Reservation};
use serde::{Deserialize, Serialize};

pub use self::refusal::{Reason, Refusal};
use crate::Topology;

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
    /// A reserved container's CPUs; for the others, those they would have if none were reserved.
    pub cpus: CpuSet,
}

impl Placement {
    /// The CPUs that the container runs on while `reserved` are taken.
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

/// Every CPU that some tenant has reserved.
pub fn reserved(tenants: &[Tenant]) -> CpuSet {
    let owners = tenants.iter().filter(|tenant| tenant.placement.class == Class::Reserved);
    owners.fold(CpuSet::default(), |all, owner| &all | &owner.placement.cpus)
}

/// Places a container. `tenants` must hold every reserved container and, if `demand` has a
/// reservation, all the others too.
pub fn place(
    topology: &Topology,
    policy: &Cores,
    tenants: &[Tenant],
    demand: &Demand,
) -> Result<Placement, Refusal> {
    let taken = reserved(tenants);
    let system = policy.system.clone().unwrap_or_else(|| topology.default_system());
    let usable = &topology.online & &demand.within;
    let bound = demand.pinned.as_ref().map_or_else(|| usable.clone(), |pinned| pinned & &usable);
    let free = &(&bound - &system) - &taken;
    let refuse = |reason| Refusal::new(reason, &free, &system, tenants);

    if let Some(pinned) = &demand.pinned
        && !pinned.is_subset(&usable)
    {
        return Err(refuse(Reason::Unusable { cpus: pinned - &usable, usable }));
    }
    let Some(reservation) = &demand.reservation else {
        let placement = match &demand.pinned {
            Some(pinned) => Placement { class: Class::Pinned, cpus: pinned.clone() },
            None => {
                let pool = &usable - &topology.isolated;
                let cpus = if policy.share_system { pool } else { &pool - &system };
                Placement { class: Class::Shared, cpus }
            }
        };
        if placement.current(&taken).is_empty() {
            return Err(refuse(Reason::NothingLeft { of: placement.cpus }));
        }
        return Ok(placement);
    };

    check_limits(policy, reservation.count(), taken.len()).map_err(refuse)?;
    let neighbours = Neighbours::new(tenants, &taken, &topology.online);
    let cpus = match reservation {
        Reservation::Exact(cpus) if !cpus.is_subset(&bound) => {
            return Err(refuse(Reason::Unusable { cpus: cpus - &bound, usable: bound }));
        }
        Reservation::Exact(cpus) if !cpus.is_subset(&free) => {
            return Err(refuse(Reason::NotFree { cpus: cpus - &free }));
        }
        Reservation::Exact(cpus) => match neighbours.starved_by(cpus) {
            Some(name) => return Err(refuse(Reason::WouldStarve { name: name.to_owned() })),
            None => cpus.clone(),
        },
        Reservation::Count(_) => {
            choose(topology, &free, reservation.count(), &neighbours).map_err(refuse)?
        }
    };
    Ok(Placement { class: Class::Reserved, cpus })
}

fn check_limits(policy: &Cores, wanted: usize, taken: usize) -> Result<(), Reason> {
    match (policy.max_per_container, policy.max_reserved) {
        (Some(max), _) if wanted > max => Err(Reason::AboveContainerLimit { wanted, max }),
        (_, Some(max)) if wanted + taken > max => {
            Err(Reason::AboveNodeLimit { wanted, taken, max })
        }
        _ => Ok(()),
    }
}

/// Takes whole free cores while they fit, then threads of cores that are already in use, and only
/// then splits another core.
fn choose(
    topology: &Topology,
    free: &CpuSet,
    wanted: usize,
    neighbours: &Neighbours<'_>,
) -> Result<CpuSet, Reason> {
    if free.len() < wanted {
        return Err(Reason::TooFew { wanted });
    }
    let (whole, partial): (Vec<_>, Vec<_>) =
        topology.cores.iter().partition(|core| core.is_subset(free));
    let threads = partial.iter().chain(&whole).flat_map(|core| core.iter());
    let threads = threads.filter(|&cpu| free.contains(cpu)).map(|cpu| CpuSet::from_iter([cpu]));

    let mut chosen = CpuSet::default();
    let mut spared = "";
    for unit in whole.iter().copied().cloned().chain(threads) {
        let grown = &chosen | &unit;
        if grown.len() > wanted {
            continue;
        }
        match neighbours.starved_by(&grown) {
            Some(name) => spared = name,
            None if grown.len() == wanted => return Ok(grown),
            None => chosen = grown,
        }
    }
    Err(Reason::WouldStarve { name: spared.to_owned() })
}

/// The distinct CPU sets that unreserved containers run on now, each with one of their names.
struct Neighbours<'a>(Vec<(&'a str, CpuSet)>);

impl<'a> Neighbours<'a> {
    fn new(tenants: &'a [Tenant], taken: &CpuSet, online: &CpuSet) -> Self {
        let mut sets: Vec<(&str, CpuSet)> = Vec::new();
        for tenant in tenants.iter().filter(|tenant| tenant.placement.class != Class::Reserved) {
            let cpus = &tenant.placement.current(taken) & online;
            if !cpus.is_empty() && sets.iter().all(|(_, known)| *known != cpus) {
                sets.push((&tenant.name, cpus));
            }
        }
        Self(sets)
    }

    fn starved_by(&self, reservation: &CpuSet) -> Option<&'a str> {
        self.0.iter().find(|(_, cpus)| cpus.is_subset(reservation)).map(|&(name, _)| name)
    }
}
