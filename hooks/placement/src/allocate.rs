//! Placing one container, of any class.

use berth_config::CpuSet;
use berth_config::settings::Cores;

use crate::capacity::system_cpus;
use crate::locality::Locality;
use crate::placement::{Allocation, Class, PlacedContainer, Placement, reserved_cpus};
use crate::refusal::{Reason, Refusal};
use crate::request::{Constraints, CpuRequest};
use crate::reserve::Reserver;
use crate::topology::Topology;

/// Places a container. `containers` must include every reserved container and, if `request` has a
/// reservation, all the others too.
pub fn allocate(
    topology: &Topology,
    locality: &Locality,
    settings: &Cores,
    containers: &[PlacedContainer],
    request: &CpuRequest,
    constraints: &Constraints,
) -> Result<Allocation, Refusal> {
    let held = if constraints.is_adopted { &[] } else { &constraints.held[..] };
    let reserved = &reserved_cpus(containers) | &held.iter().map(|it| &it.cpus).sum();
    let system = system_cpus(topology, settings);
    let usable = &topology.online & &request.within;
    let allowed = request.pinned.as_ref().map_or_else(|| usable.clone(), |pinned| pinned & &usable);
    let reservable =
        if constraints.is_adopted { &usable - &reserved } else { &(&usable - &system) - &reserved };
    let free = &reservable & &allowed;
    let refuse = |reason| Refusal::new(reason, &free, &system, containers, held, &topology.online);

    if let Some(pinned) = &request.pinned
        && !pinned.is_subset(&usable)
    {
        return Err(refuse(Reason::Unusable { cpus: pinned - &usable, usable }));
    }
    if let Some(reservation) = &request.reservation {
        let reserver = Reserver {
            topology,
            locality,
            settings,
            containers,
            constraints,
            reserved: &reserved,
            allowed: &allowed,
            reservable: &reservable,
        };
        return reserver.reserve(reservation).map_err(refuse);
    }
    let placement = match &request.pinned {
        Some(pinned) => Placement { class: Class::Pinned, cpus: pinned.clone() },
        None => {
            let pool = &usable - &topology.isolated;
            let cpus = if settings.share_system { pool } else { &pool - &system };
            Placement { class: Class::Shared, cpus }
        }
    };
    let falls_back = constraints.may_fall_back && placement.class == Class::Shared;
    if placement.current(&reserved).is_empty() && (!falls_back || placement.cpus.is_empty()) {
        return Err(refuse(Reason::NothingLeft { of: placement.cpus }));
    }
    Ok(Allocation { placement, idle: CpuSet::default(), node: None })
}
