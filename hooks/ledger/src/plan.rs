//! What follows from a container's spec and the settings alone: its request, and its cgroup.

use std::path::Path;

use berth_cgroups::{Cgroup, Layout};
use berth_config::CpuSet;
use berth_config::request::{Isolation, Request, RequestError, Reservation, Scope};
use berth_config::settings::Settings;
use berth_placement::{Reason, Refusal};

use crate::cgroup_parent::{self, CgroupLocation, Inputs};
use crate::claim::Claim;
use crate::error::Error;
use crate::spec::RawSpec;

/// The container that is to be placed.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct ContainerRef<'a> {
    /// Its containerd namespace, or what a hook uses for one.
    pub namespace: &'a str,
    /// Its id.
    pub id: &'a str,
    /// Its bundle.
    pub bundle: &'a Path,
}

impl<'a> ContainerRef<'a> {
    /// The container `id` in `namespace`.
    pub fn new(namespace: &'a str, id: &'a str, bundle: &'a Path) -> Self {
        Self { namespace, id, bundle }
    }
}

/// A container's checked request.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Plan {
    /// Its annotations.
    pub request: Request,
    /// Its cgroup.
    pub location: CgroupLocation,
    /// The spec's `cpu.cpus` and `cpu.mems`.
    pub(crate) pinned: Option<CpuSet>,
    pub(crate) mems: Option<CpuSet>,
    /// In a pod, the CPUs that the container requests. The scheduler has set aside no more.
    pub(crate) requested: Option<usize>,
    /// Whether `pinned` is a reservation of kubelet's or Nomad's, which berth adopts.
    pub(crate) is_adopted: bool,
}

impl Plan {
    /// Checks a container's request and chooses its cgroup. Changes nothing.
    pub fn new(
        settings: &Settings,
        container: ContainerRef<'_>,
        spec: &RawSpec,
    ) -> Result<Self, Error> {
        let ContainerRef { namespace, id, .. } = container;
        let scope = spec.scope();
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
        if let Some((adopted, annotated)) = adopted.zip(request.reservation.as_ref()) {
            check_adoption_satisfies(annotated, adopted)?;
        }
        let is_adopted = adopted.is_some();
        let reserves = is_adopted || request.reservation.is_some();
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

        let inputs = Inputs {
            namespace,
            id,
            cgroups_path: spec.cgroups_path(),
            requested: request.cgroup_parent.as_ref(),
            origin: spec.origin(),
            reserves,
        };
        let location = cgroup_parent::choose(&settings.cgroups, inputs)?;
        Ok(Self { request, location, pinned, mems: spec.mems()?, requested, is_adopted })
    }

    /// The container's cgroup on this host.
    pub fn cgroup_in(&self, layout: &Layout) -> Cgroup {
        Cgroup::new(layout, self.location.path.clone(), self.location.driver)
    }

    /// Writes the container's cgroup, `cpus` and memory node into its spec.
    pub fn inject(&self, spec: &mut RawSpec, claim: &Claim, cpus: &CpuSet) -> Result<(), Error> {
        spec.set_placement(&self.location.in_spec, cpus)?;
        if claim.is_reserved() {
            spec.set_reserved(cpus)?;
        }
        claim.terms.node.map_or(Ok(()), |node| spec.bind_memory(node))
    }
}

/// Only one allocator decides for a container. If that is kubelet or Nomad, its choice has to
/// satisfy the annotation.
fn check_adoption_satisfies(annotated: &Reservation, adopted: &CpuSet) -> Result<(), Refusal> {
    match annotated {
        Reservation::Exact(cpus) if !cpus.is_subset(adopted) => {
            Err(Reason::Unusable { cpus: cpus - adopted, usable: adopted.clone() }.into())
        }
        _ if annotated.count() > adopted.len() => {
            Err(Reason::AboveAdoption { wanted: annotated.count(), own: adopted.clone() }.into())
        }
        _ => Ok(()),
    }
}
