//! Turning a plan into a claim, given the live claims and the host's topology.

use berth_cgroups::Cgroup;
use berth_config::request::{Isolation, Request, Reservation};
use berth_config::settings::Settings;
use berth_placement::{
    Allocation, Constraints, CpuRequest, Locality, Placement, Reason, Refusal, Topology, allocate,
    system_cpus,
};

use crate::claim::{Claim, Terms};
use crate::claims::Claims;
use crate::error::Error;
use crate::plan::{ContainerRef, Plan};
use crate::pool;
use crate::process_id::ProcessId;

/// The claim that a container would get now, with the caller as its creator. Changes nothing.
pub fn decide(
    claims: &Claims<'_>,
    settings: &Settings,
    container: ContainerRef<'_>,
    plan: &Plan,
    cgroup: &Cgroup,
) -> Result<Claim, Error> {
    let adopted = plan.pinned.clone().filter(|_| plan.is_adopted).map(Reservation::Exact);
    let request = CpuRequest {
        reservation: adopted.or_else(|| plan.request.reservation.clone()),
        pinned: plan.pinned.clone(),
        within: claims.cpus_below_parent(cgroup.path())?,
    };
    // An annotation for a whole pod leaves out the containers that request too few CPUs for it.
    let is_optional = !plan.request.reservation_is_targeted && !plan.is_adopted;
    let reserved =
        request.reservation.as_ref().map(|_| reserve(claims, settings, plan, cgroup, &request));
    let reserved = match reserved {
        Some(Err(Error::Refused(Refusal {
            reason: reason @ Reason::AboveRequest { .. }, ..
        }))) if is_optional => {
            log::info!("{} reserves no CPUs: {reason}", container.id);
            None
        }
        reserved => reserved.transpose()?,
    };
    let (placement, terms) = match reserved {
        Some(reserved) => reserved,
        None => (
            share(claims, settings, CpuRequest { reservation: None, ..request })?,
            Terms::default(),
        ),
    };
    Ok(Claim {
        version: Claim::VERSION,
        namespace: container.namespace.to_owned(),
        id: container.id.to_owned(),
        bundle: container.bundle.to_owned(),
        cgroup: cgroup.path().clone(),
        driver: cgroup.driver(),
        placement,
        creator: ProcessId::current()?,
        terms,
    })
}

/// Places a pinned or shared container.
fn share(
    claims: &Claims<'_>,
    settings: &Settings,
    request: CpuRequest,
) -> Result<Placement, Error> {
    let mut constraints = Constraints::default();
    // kubelet or Nomad may have left the pool empty, and then expects the container to start.
    constraints.may_fall_back = claims.reserved.iter().any(|claim| claim.terms.adopted.is_some());
    let (topology, flat) = (Topology::read_outline()?, Locality::default());
    let others = claims.reservations();
    Ok(allocate(&topology, &flat, &settings.cores, &others, &request, &constraints)?.placement)
}

fn reserve(
    claims: &Claims<'_>,
    settings: &Settings,
    plan: &Plan,
    cgroup: &Cgroup,
    request: &CpuRequest,
) -> Result<(Placement, Terms), Error> {
    let Plan { request: Request { smt, numa, isolation, .. }, requested, is_adopted, .. } = *plan;
    let partition = isolation == Isolation::Host;
    if partition {
        cgroup.check_partition_support()?;
    }
    let of_parent = if numa.binds_memory() { cgroup.mems_of_parent()? } else { None };
    let mut constraints = Constraints::default();
    constraints.smt = smt;
    constraints.numa = numa;
    constraints.mems = of_parent.into_iter().chain(plan.mems.clone()).reduce(|a, b| &a & &b);
    constraints.requested = requested;
    constraints.is_adopted = is_adopted;

    let topology = Topology::read()?;
    let (locality, others) = (Locality::read(&topology.online)?, pool::placed_containers(claims)?);
    let Allocation { placement, idle, node, .. } =
        allocate(&topology, &locality, &settings.cores, &others, request, &constraints)?;
    let unbalanced = &(&placement.cpus - &idle) & &topology.isolated;
    if !unbalanced.is_empty() {
        log::warn!(
            "{} gets CPUs {unbalanced}, which isolcpus names: the kernel balances no load among them",
            cgroup.path()
        );
    }
    let terms = Terms {
        idle,
        node,
        partition,
        adopted: is_adopted.then(|| system_cpus(&topology, &settings.cores)),
        bound: plan.pinned.clone().unwrap_or_default(),
        in_pod: requested.is_some(),
        lease: None,
    };
    Ok((placement, terms))
}
