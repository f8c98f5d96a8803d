//! What follows from a container's spec and the settings alone: its request, and its cgroup.

use std::path::{Path, PathBuf};

use berth_cgroups::{Cgroup, Layout};
use berth_config::request::{
    Balance, CoresFull, ExecCpus, Isolation, Numa, Request, RequestError, Reservation, Resize,
    Scope,
};
use berth_config::settings::Settings;
use berth_config::{CgroupPath, CpuSet};
use berth_placement::huge_pages::HugePages;
use berth_placement::{Class, Reason, Refusal};
use berth_sys::describe;

use crate::cgroup_parent::{self, CgroupLocation, Inputs, Origin};
use crate::claim::Claim;
use crate::error::Error;
use crate::events::record_refusal;
use crate::hold_name::{HoldName, HoldTerms};
use crate::pod_request::{InPod, PodRequest};
use crate::spec::RawSpec;
use crate::{dra, hardware, names};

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
    /// The name by which users know it.
    pub user_name: Option<String>,
    pub(crate) hold: Option<HoldTerms>,
    /// Why an annotation for its whole pod gives it no reservation.
    pub(crate) unmet: Option<String>,
    /// The spec's `cpu.cpus` and `cpu.mems`.
    pub(crate) pinned: Option<CpuSet>,
    pub(crate) mems: Option<CpuSet>,
    /// In a pod, the CPUs that the container requests. The scheduler has set aside no more.
    pub(crate) requested: Option<usize>,
    /// The file of its grant from the device plugin.
    pub(crate) grant: Option<PathBuf>,
    /// For a Nomad task without cores, the cpuset of its spec. Nomad will write others.
    pub(crate) managed: Option<CpuSet>,
    /// Whether `pinned` is a reservation of kubelet's or Nomad's, which berth adopts.
    pub(crate) is_adopted: bool,
    /// `berth.isolation`, or else `cores.isolation`.
    pub(crate) isolation: Isolation,
    /// The NUMA nodes of `berth.near`.
    pub(crate) near: CpuSet,
    /// Whether a resize names `berth.near`.
    pub(crate) is_moving_near: bool,
    pub(crate) huge_pages: HugePages,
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
        let inputs = |reserves| Inputs {
            namespace,
            id,
            cgroups_path: spec.cgroups_path(),
            requested: None,
            origin: spec.origin(),
            reserves,
        };
        let (mut of_pod, mut pod) = (None, None);
        if let Scope::InPod(name) = scope {
            let own = cgroup_parent::choose(&settings.cgroups, inputs(false))?.path;
            let in_pod =
                InPod { pod: pod.insert(own.parent().unwrap_or_else(CgroupPath::root)), name };
            let granted = PodRequest::with_grant(
                settings,
                in_pod,
                spec,
                spec.requested_cpus(),
                &mut request,
            )?;
            of_pod = Some(granted.limit(in_pod, &mut request)?);
        }

        let mut pinned = spec.cpuset()?;
        let is_managed = spec.origin() == Origin::Nomad { has_cores: false };
        let managed = is_managed.then(|| pinned.take().unwrap_or_default());
        let is_claimed = |cpus| pod.as_ref().is_some_and(|pod| dra::has_claimed(spec, pod, cpus));
        let adopted = pinned.as_ref().filter(|cpus| spec.is_exclusive(cpus) || is_claimed(cpus));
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
        check_is_allowed(settings, &request)?;
        let isolation = request.isolation.unwrap_or(settings.cores.isolation);
        let mut near = CpuSet::default();
        if reserves {
            check_is_consistent(&request, isolation)?;
            near = hardware::nodes_near(&request, spec)?;
        }
        let hold = hold_of(settings, namespace, spec, &request);
        if request.hold.is_some() && reserves && (is_adopted || hold.is_none()) {
            let why = if is_adopted { "its CPUs are adopted" } else { "cores.hold_for is 0" };
            log::warn!("ignoring berth.hold of {id}: {why}");
        }

        let inputs = Inputs { requested: request.cgroup_parent.as_ref(), ..inputs(reserves) };
        let requested = of_pod.as_ref().map(|it| it.requested.max(adopted.map_or(0, CpuSet::len)));
        let PodRequest { grant, unmet, .. } = of_pod.unwrap_or_default();
        let location = cgroup_parent::choose(&settings.cgroups, inputs)?;
        Ok(Self {
            request,
            location,
            user_name: names::of(spec, namespace, id),
            hold: hold.filter(|_| !is_adopted),
            unmet,
            pinned,
            mems: spec.mems()?,
            requested,
            grant,
            managed,
            is_adopted,
            isolation,
            near,
            is_moving_near: false,
            huge_pages: hardware::huge_pages(spec),
        })
    }

    /// [`new`](Self::new) for a container that is being created. A refusal becomes an event.
    pub fn for_create(
        settings: &Settings,
        container: ContainerRef<'_>,
        spec: &RawSpec,
    ) -> Result<Self, Error> {
        let (plan, ContainerRef { namespace, id, .. }) =
            (Self::new(settings, container, spec), container);
        if let Some(error) = plan.as_ref().err().filter(|error| error.is_refusal()) {
            let name = names::of(spec, namespace, id);
            record_refusal(settings, namespace, id, name.as_deref(), &describe(error));
        }
        plan
    }

    /// The plan of a running container, with `keys` in place of its annotations.
    pub(crate) fn of_resize(
        settings: &Settings,
        claim: &Claim,
        spec: &RawSpec,
        mems: Option<CpuSet>,
        keys: &Resize,
        names_near: bool,
    ) -> Result<Self, Error> {
        match spec.origin() {
            Origin::Pod => return Err(Error::NotResizable("Kubernetes accounts for a pod's CPUs")),
            Origin::Nomad { .. } => return Err(Error::NotResizable("Nomad chooses a task's CPUs")),
            Origin::Plain | Origin::Realtime => {}
        }
        let mut request = spec.request()?;
        request.cores_full = CoresFull::Fail;
        let request = keys.apply(request)?;
        if let Some(key) =
            request.key_that_needs_a_reservation().filter(|_| request.reservation.is_none())
        {
            return Err(RequestError::NoReservation(key).into());
        }
        check_is_allowed(settings, &request)?;
        Self::of_running(settings, claim, spec, mems, request, names_near)
    }

    /// The plan of a running container that now asks for `request`. The cpuset and the memory nodes in
    /// its `spec` are berth's own by now.
    pub(crate) fn of_running(
        settings: &Settings,
        claim: &Claim,
        spec: &RawSpec,
        mems: Option<CpuSet>,
        request: Request,
        names_near: bool,
    ) -> Result<Self, Error> {
        // A reservation keeps its isolation, even if the setting has changed since.
        let isolation = match claim.is_reserved() {
            true if claim.terms.quiet => Isolation::Quiet,
            true if claim.terms.partition => Isolation::Host,
            true => Isolation::Containers,
            false => request.isolation.unwrap_or(settings.cores.isolation),
        };
        check_is_consistent(&request, isolation)?;
        if request.exec_cpus == ExecCpus::Shared
            && request.reservation.is_some()
            && claim.terms.execs.is_none()
        {
            return Err(Error::NotResizable(
                "berth.exec-cpus=shared needs a reservation from the start; restart it with one",
            ));
        }
        let pinned = match claim.placement.class {
            Class::Pinned => &claim.placement.cpus,
            Class::Reserved | Class::Shared => &claim.terms.bound,
        };
        let (path, in_spec) = (claim.cgroup.clone(), spec.cgroups_path().to_owned());
        Ok(Self {
            location: CgroupLocation { path, driver: claim.driver, in_spec },
            user_name: names::of(spec, &claim.namespace, &claim.id),
            hold: hold_of(settings, &claim.namespace, spec, &request),
            unmet: None,
            pinned: Some(pinned.clone()).filter(|cpus| !cpus.is_empty()),
            mems,
            requested: None,
            grant: None,
            managed: None,
            is_adopted: false,
            isolation,
            near: match claim.is_reserved() && !names_near {
                true => claim.terms.near.clone(),
                false => hardware::nodes_near(&request, spec)?,
            },
            is_moving_near: names_near,
            huge_pages: hardware::huge_pages(spec),
            request,
        })
    }

    /// This plan with its cpuset adopted, if another container of its pod has adopted the same one.
    /// kubelet may give a set to the whole pod, whatever each container requests.
    pub(crate) fn adopting_pods_set(&self, reserved: &[Claim]) -> Option<Self> {
        let cpus = self.pinned.as_ref().filter(|_| self.requested.is_some() && !self.reserves())?;
        let has_them = |it: &Claim| {
            it.is_beside_in_pod(&self.location.path)
                && it.terms.adopted.is_some()
                && it.own_cpus() == *cpus
        };
        let adopting = || Self { is_adopted: true, requested: Some(cpus.len()), ..self.clone() };
        reserved.iter().any(has_them).then(adopting)
    }

    /// Whether it asks for a reservation, or has one to be adopted.
    pub fn reserves(&self) -> bool {
        self.is_adopted || self.request.reservation.is_some()
    }

    /// Whether it is a pod's container that asks berth for CPUs, so that a resize of the pod can change them.
    pub fn follows_request(&self) -> bool {
        let asks = self.request.reservation.is_some() || self.unmet.is_some();
        asks && self.requested.is_some() && !self.is_adopted
    }

    /// Whether its create may wait for CPUs.
    pub fn may_wait(&self) -> bool {
        self.request.cores_full == CoresFull::Wait && self.reserves()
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

/// What `cores.isolation` gives every reservation needs no permission.
fn check_is_allowed(settings: &Settings, request: &Request) -> Result<(), Error> {
    match request.isolation.filter(|&asked| asked > settings.cores.isolation) {
        _ if settings.cores.allow_host_isolation => Ok(()),
        Some(Isolation::Host) => Err(Error::HostIsolationForbidden),
        Some(_) => Err(Error::Forbidden("berth.isolation = \"quiet\"")),
        None if request.wake_latency.is_some() => Err(Error::Forbidden("berth.wake-latency")),
        None => Ok(()),
    }
}

fn check_is_consistent(request: &Request, isolation: Isolation) -> Result<(), Error> {
    if request.balance == Balance::Off && isolation < Isolation::Host {
        return Err(Error::Contradiction(
            "berth.balance = \"off\" needs berth.isolation = \"host\" or \"quiet\"",
        ));
    } else if request.near.is_some() && request.numa == Numa::Spread {
        return Err(Error::Contradiction(
            "berth.near cannot be combined with berth.numa = \"spread\"",
        ));
    }
    Ok(())
}

fn hold_of(
    settings: &Settings,
    namespace: &str,
    spec: &RawSpec,
    request: &Request,
) -> Option<HoldTerms> {
    let container = if let Scope::InPod(name) = spec.scope() { Some(name) } else { None };
    let name = HoldName {
        namespace: namespace.to_owned(),
        name: request.hold.clone()?,
        pod_namespace: container.and(spec.pod_namespace()).map(names::truncate),
        container: container.map(names::truncate),
    };
    let length = settings.cores.hold_for;
    (!length.is_zero()).then_some(HoldTerms { name, length })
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
