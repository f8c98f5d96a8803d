//! A container's way in: request, placement, injected spec, cgroup.

use std::path::Path;

use berth_config::{CpuSet, Request, Scope, Settings};

use crate::cgroup::Cgroup;
use crate::cgroup::systemd::Opening;
use crate::ledger::{self, Creator, Record};
use crate::parent::{self, Facts, Location};
use crate::placement::{Class, Demand, Placement, Reason, Refusal, place};
use crate::{Error, Node, RawSpec, Topology};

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
    let mut request = Request::parse(spec.annotations()?, spec.scope())?;
    if let (Scope::InPod(_), Some(reservation)) = (spec.scope(), &request.reservation) {
        // The scheduler has set aside only what the container requests.
        let (wanted, requested) = (reservation.count(), spec.requested_cpus());
        if wanted > requested && request.reservation_is_targeted {
            return Err(Refusal::from(Reason::AboveRequest { wanted, requested }).into());
        } else if wanted > requested {
            log::info!("{} requests {requested} CPUs, so it reserves none", applicant.id);
            request.reservation = None;
        }
    }
    let facts = Facts {
        namespace: applicant.namespace,
        id: applicant.id,
        engine_path: spec.cgroups_path(),
        requested: request.cgroup_parent.as_ref(),
        origin: spec.origin(),
        reserves: request.reservation.is_some(),
    };
    let location = parent::choose(&settings.cgroups, facts)?;
    Ok(Plan { request, location, pinned: spec.cpuset()? })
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
    let demand = Demand {
        reservation: plan.request.reservation.clone(),
        pinned: plan.pinned.clone(),
        within: cgroup.cpus_of_parent()?,
    };
    let tenants = if demand.reservation.is_some() { node.tenants()? } else { node.owners() };
    let placement = place(&Topology::read()?, &settings.cores, &tenants, &demand)?;
    let class = placement.class;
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
    let cpus = node.enter(record, opening)?;
    spec.set_placement(&plan.location.in_spec, &cpus)?;
    if class == Class::Reserved {
        spec.set_reserved(&cpus)?;
    }
    Ok(Admitted { class, cpus })
}

/// Gives a running container the cpuset that its engine sent in an update. A reserved container
/// keeps its CPUs, and refuses a set that leaves any of them out.
pub fn repin(node: &Node<'_>, cgroup: &Cgroup, bundle: &Path, to: CpuSet) -> Result<(), Error> {
    let record = node.record(cgroup.path(), bundle)?;
    let Placement { class, cpus: own } = record.placement.clone();
    match class {
        Class::Reserved if own.is_subset(&to) => Ok(()),
        Class::Reserved => Err(Refusal::from(Reason::Immovable { own, to }).into()),
        // The last attempt may have failed after it was recorded.
        Class::Pinned if own == to => node.change(&record),
        Class::Pinned | Class::Shared => {
            let within = cgroup.cpus_of_parent()?;
            let demand = Demand { reservation: None, pinned: Some(to), within };
            // No setting bears on a pinned set.
            let placement =
                place(&Topology::read()?, &Default::default(), &node.owners(), &demand)?;
            node.change(&Record { placement, ..record })
        }
    }
}
