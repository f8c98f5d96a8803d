//! A container's way in: request, placement, injected spec, cgroup.

use std::path::Path;

use berth_config::{CpuSet, Isolation, Request, RequestError, Reservation, Scope, Settings};

use crate::cgroup::systemd::Opening;
use crate::cgroup::{Cgroup, Layout};
use crate::ledger::{self, Claim, Creator, Record, Terms};
use crate::parent::{self, Facts, Location};
use crate::placement::{self, Class, Conditions, Demand, Grant, Reason, Refusal, grant};
use crate::{Error, Locality, Node, RawSpec, Survey, Topology};

/// Who is asking.
#[derive(Debug, Clone, Copy)]
pub struct Applicant<'a> {
    /// The engine's namespace.
    pub namespace: &'a str,
    /// The container's id.
    pub id: &'a str,
    /// Its bundle.
    pub bundle: &'a Path,
}

/// What follows from the spec and the settings alone.
#[derive(Debug, Clone)]
pub struct Plan {
    /// The checked annotations.
    pub request: Request,
    /// The container's cgroup.
    pub location: Location,
    pinned: Option<CpuSet>,
    mems: Option<CpuSet>,
    /// In a pod, the CPUs that the container requests. The scheduler has set aside no more.
    requested: Option<usize>,
    /// Whether `pinned` is the engine's own reservation.
    is_adopted: bool,
}

impl Plan {
    pub(crate) fn cgroup_in(&self, layout: &Layout) -> Cgroup {
        layout.cgroup(self.location.path.clone()).with_driver(self.location.driver)
    }
}

/// What a container was given.
#[derive(Debug, Clone)]
pub struct Admitted {
    /// Its class.
    pub class: Class,
    /// Its CPUs at this moment.
    pub cpus: CpuSet,
}

/// Checks a container's request and chooses its cgroup. Changes nothing.
pub fn plan(settings: &Settings, applicant: Applicant<'_>, spec: &RawSpec) -> Result<Plan, Error> {
    let (scope, id) = (spec.scope(), applicant.id);
    let mut request = spec.request()?;
    let requested = matches!(scope, Scope::InPod(_)).then(|| spec.requested_cpus());
    if let Some((reservation, requested)) = request.reservation.as_ref().zip(requested) {
        let wanted = reservation.count();
        if wanted > requested && request.reservation_is_targeted {
            return Err(Refusal::from(Reason::AboveRequest { wanted, requested }).into());
        } else if wanted > requested {
            log::info!("{id} requests {requested} CPUs, so it reserves none");
            request.reservation = None;
        }
    }
    let pinned = spec.cpuset()?;
    let adopted = pinned.as_ref().filter(|cpus| spec.is_exclusive(cpus));
    if let Some((engines, asked)) = adopted.zip(request.reservation.as_ref()) {
        check_adoption_meets(asked, engines)?;
    }
    let reserves = adopted.is_some() || request.reservation.is_some();
    match (request.key_that_needs_a_reservation().filter(|_| !reserves), scope) {
        (Some(key), Scope::Alone) => return Err(RequestError::NoReservation(key).into()),
        (Some(key), Scope::InPod(_)) => {
            log::info!("{id} reserves no CPUs, so {key} does not apply")
        }
        (None, _) | (_, Scope::Pause) => {}
    }
    if request.isolation == Isolation::Host && !settings.cores.allow_host_isolation {
        return Err(Error::HostIsolationForbidden);
    }
    let facts = Facts {
        namespace: applicant.namespace,
        id,
        engine_path: spec.cgroups_path(),
        requested: request.cgroup_parent.as_ref(),
        origin: spec.origin(),
        reserves,
    };
    let (location, is_adopted) = (parent::choose(&settings.cgroups, facts)?, adopted.is_some());
    Ok(Plan { request, location, pinned, mems: spec.mems()?, requested, is_adopted })
}

/// One allocator decides for a container, so an annotation can only be met by the engine's choice.
fn check_adoption_meets(asked: &Reservation, engines: &CpuSet) -> Result<(), Refusal> {
    match asked {
        Reservation::Exact(cpus) if !cpus.is_subset(engines) => {
            Err(Reason::Unusable { cpus: cpus - engines, usable: engines.clone() }.into())
        }
        asked if asked.count() > engines.len() => {
            Err(Reason::AboveAdoption { wanted: asked.count(), own: engines.clone() }.into())
        }
        _ => Ok(()),
    }
}

/// Chooses the container's CPUs, clears them of neighbours if it reserves them, creates `cgroup`
/// with that cpuset, and writes both into `spec`.
///
/// The claim lasts while this process lives or the cgroup has processes. After a failure,
/// [`Node::leave`] and [`Cgroup::remove`] undo whatever was done.
pub fn admit(
    node: &mut Node<'_>,
    settings: &Settings,
    applicant: Applicant<'_>,
    plan: &Plan,
    cgroup: &Cgroup,
    opening: Option<&Opening>,
    spec: &mut RawSpec,
) -> Result<Admitted, Error> {
    let claim = decide(node, settings, applicant, plan, cgroup)?;
    let cpus = node.book(claim.clone(), |cgroup, cpus| cgroup.create(cpus, opening))?;
    inject(spec, plan, &claim, &cpus)?;
    Ok(Admitted { class: claim.placement.class, cpus })
}

impl Survey<'_> {
    /// The claim that a container would get.
    pub fn decide(
        &self,
        settings: &Settings,
        applicant: Applicant<'_>,
        plan: &Plan,
    ) -> Result<Claim, Error> {
        decide(self.node(), settings, applicant, plan, &plan.cgroup_in(self.node().layout()))
    }
}

/// The claim that a container would get now, with the caller as its creator. Changes nothing.
pub(crate) fn decide(
    node: &Node<'_>,
    settings: &Settings,
    applicant: Applicant<'_>,
    plan: &Plan,
    cgroup: &Cgroup,
) -> Result<Claim, Error> {
    let adopted = plan.pinned.clone().filter(|_| plan.is_adopted).map(Reservation::Exact);
    let reservation = adopted.or_else(|| plan.request.reservation.clone());
    let demand = Demand { reservation, pinned: plan.pinned.clone(), within: node.within(cgroup)? };
    let is_optional = !plan.request.reservation_is_targeted && !plan.is_adopted;
    let reserved =
        match demand.reservation.as_ref().map(|_| reserve(node, settings, plan, cgroup, &demand)) {
            Some(Err(Error::Refused(
                refusal @ Refusal { reason: Reason::AboveRequest { .. }, .. },
            ))) if is_optional => {
                log::info!("{} reserves no CPUs: {}", applicant.id, refusal.reason);
                None
            }
            reserved => reserved.transpose()?,
        };
    let (placement, terms) = match reserved {
        Some(reserved) => reserved,
        None => {
            let demand = Demand { reservation: None, ..demand };
            let conditions =
                Conditions { may_fall_back: node.has_adoptions(), ..Default::default() };
            let (topology, flat) = (Topology::read_outline()?, Locality::default());
            let shared =
                grant(&topology, &flat, &settings.cores, &node.owners(), &demand, &conditions)?;
            (shared.placement, Terms::default())
        }
    };
    let record = Record {
        version: ledger::VERSION,
        namespace: applicant.namespace.to_owned(),
        id: applicant.id.to_owned(),
        bundle: applicant.bundle.to_owned(),
        cgroup: cgroup.path().clone(),
        placement,
        driver: cgroup.driver(),
        creator: Creator::current()?,
    };
    Ok(Claim { record, terms })
}

fn reserve(
    node: &Node<'_>,
    settings: &Settings,
    plan: &Plan,
    cgroup: &Cgroup,
    demand: &Demand,
) -> Result<(placement::Placement, Terms), Error> {
    let Plan { request: Request { smt, numa, isolation, .. }, requested, is_adopted, .. } = *plan;
    let partition = isolation == Isolation::Host;
    if partition {
        cgroup.check_can_isolate()?;
    }
    let of_parent = if numa.binds_memory() { cgroup.mems_of_parent()? } else { None };
    let mems = of_parent.into_iter().chain(plan.mems.clone()).reduce(|a, b| &a & &b);
    let conditions = Conditions { smt, numa, mems, requested, is_adopted, may_fall_back: false };
    let topology = Topology::read()?;
    let (locality, tenants) = (Locality::read(&topology.online)?, node.tenants()?);
    let Grant { placement, idle, node } =
        grant(&topology, &locality, &settings.cores, &tenants, demand, &conditions)?;
    let unbalanced = &(&placement.cpus - &idle) & &topology.isolated;
    if !unbalanced.is_empty() {
        log::warn!(
            "{} gets CPUs {unbalanced}, which isolcpus names: the kernel balances no load among them",
            cgroup.path()
        );
    }
    let adopted = is_adopted.then(|| placement::system(&topology, &settings.cores));
    let (bound, in_pod) = (plan.pinned.clone().unwrap_or_default(), requested.is_some());
    Ok((placement, Terms { idle, node, partition, adopted, bound, in_pod, lease: None }))
}

/// Writes a container's cgroup and `cpus` into its spec.
pub(crate) fn inject(
    spec: &mut RawSpec,
    plan: &Plan,
    claim: &Claim,
    cpus: &CpuSet,
) -> Result<(), Error> {
    spec.set_placement(&plan.location.in_spec, cpus)?;
    if claim.placement.class == Class::Reserved {
        spec.set_reserved(cpus)?;
    }
    claim.terms.node.map_or(Ok(()), |node| spec.bind_memory(node))
}
