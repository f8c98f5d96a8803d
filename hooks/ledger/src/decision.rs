//! Turning a plan into a claim, given the live claims, the holds, the waiters and the host's topology.

use berth_cgroups::Cgroup;
use berth_config::request::{Balance, CoresFull, ExecCpus, Isolation, Reservation};
use berth_config::settings::{Cores, Settings};
use berth_config::{CpuSet, plain};
use berth_placement::{
    Allocation, Constraints, CpuRequest, Held, Locality, PlacedContainer, Placement, Reason,
    Topology, Waiter, allocate, kept_for_waiters, system_cpus,
};

use crate::claim::{Claim, Execs, Terms};
use crate::claims::Claims;
use crate::demand::{Demand, is_same_set_in_pod};
use crate::error::Error;
use crate::holds::Hold;
use crate::plan::{ContainerRef, Plan};
use crate::process_id::ProcessId;
use crate::{grants, pool, waiters};

/// The claim that a container would get now, with the caller as its creator. Changes nothing.
/// `current` is the claim that it has, if it is being resized.
pub fn decide(
    claims: &Claims<'_>,
    settings: &Settings,
    container: ContainerRef<'_>,
    plan: &Plan,
    cgroup: &Cgroup,
    current: Option<&Claim>,
) -> Result<Claim, Error> {
    let adopting = plan.adopting_pods_set(&claims.reserved).filter(|_| current.is_none());
    let plan = adopting.as_ref().unwrap_or(plan);
    let demand = Demand::new(claims, plan, cgroup, current)?;
    let reserve = || {
        if plan.isolation >= Isolation::Host {
            cgroup.check_partition_support()?;
        }
        Chooser::new(claims, &settings.cores)?.reserve(container, plan, &demand, current)
    };
    let (mut reserved, mut unmet) = (None, plan.unmet.clone());
    match demand.request.reservation.as_ref().map(|_| reserve()).transpose() {
        Err(Error::Refused(refusal)) if may_go_without(plan, &refusal.reason) => {
            log::warn!("{} starts without reserved CPUs: {refusal}", container.id);
            unmet = Some(refusal.to_string());
        }
        result => reserved = result?,
    }
    let execs = match (current, &reserved) {
        (Some(current), _) => current.terms.execs.clone(),
        (None, Some((own, _))) if plan.request.exec_cpus == ExecCpus::Shared => {
            Some(place_execs(claims, &settings.cores, &demand, own)?)
        }
        (None, _) => None,
    };
    let (placement, terms) = match reserved {
        Some(reserved) => reserved,
        None => {
            let request = CpuRequest { reservation: None, ..demand.request };
            let mut placement = share(claims, &settings.cores, &request, current)?;
            // A task's own `cpuset_cpus` looks the same, and may name CPUs outside the pool.
            placement.cpus = plan.managed.iter().chain([&placement.cpus]).sum();
            (placement, Terms { unmet, managed: plan.managed.clone(), ..Terms::default() })
        }
    };
    let ContainerRef { namespace, id, bundle, .. } = container;
    let mut claim = Claim::new(
        namespace.to_owned(),
        id.to_owned(),
        bundle.to_owned(),
        cgroup.path().clone(),
        cgroup.driver(),
        placement,
        ProcessId::current()?,
    );
    claim.log_dir = claim.is_reserved().then(|| settings.logs.dir.clone());
    let terms = Terms { execs, grant: plan.grant.clone(), ..terms };
    Ok(Claim { terms, user_name: plan.user_name.clone(), ..claim })
}

/// Only a shim honours `berth.exec-cpus=shared`, and the caller is then its worker.
fn place_execs(
    claims: &Claims<'_>,
    cores: &Cores,
    demand: &Demand,
    own: &Placement,
) -> Result<Execs, Error> {
    let within = demand.request.within.clone();
    if within.is_subset(&own.cpus) {
        return Err(Error::NoCpusForExecs(within));
    }
    let pool = share(claims, cores, &CpuRequest { reservation: None, pinned: None, within }, None)?;
    Ok(Execs { cpus: pool.cpus, shim: ProcessId::of(std::os::unix::process::parent_id())? })
}

/// Why `claim` has its CPUs, if it is the reservation that has just been decided for `plan`.
pub fn explain(
    claims: &Claims<'_>,
    plan: &Plan,
    cgroup: &Cgroup,
    claim: &Claim,
) -> Result<Vec<String>, Error> {
    let Demand { request, constraints, .. } = Demand::new(claims, plan, cgroup, None)?;
    let is_held = |other: &Claim| {
        other.hold().is_some()
            && (other.hold(), &other.placement) == (claim.hold(), &claim.placement)
    };
    Ok(match request.reservation.filter(|_| claim.is_reserved()) {
        None => Vec::new(),
        Some(Reservation::Exact(_)) => vec!["They are the ones that cpuset lists.".to_owned()],
        Some(_)
            if claims.reserved.iter().any(is_held)
                || claims.idle_holds()?.iter().any(|it| is_held(&it.last)) =>
        {
            vec!["They are the ones that its hold has.".to_owned()]
        }
        Some(_) => {
            let topology = Topology::read()?;
            let (locality, near) = (Locality::read(&topology.online)?, plan.request.near.as_ref());
            berth_placement::explain(&topology, &locality, &constraints, near, &claim.own_cpus())
        }
    })
}

/// Whether `demand` would be met if the host had no other container.
pub fn fits_empty_host(claims: &Claims<'_>, cores: &Cores, demand: &Demand) -> Result<bool, Error> {
    let mut constraints = demand.constraints.clone();
    constraints.without_huge_pages = CpuSet::default();
    Ok(Chooser::new(claims, cores)?.allocate(&[], &demand.request, &constraints).is_ok())
}

fn may_go_without(plan: &Plan, reason: &Reason) -> bool {
    // An annotation for a whole pod leaves out the containers that request too few CPUs for it.
    let is_pods = !plan.request.reservation_is_targeted && !plan.is_adopted;
    (is_pods && matches!(reason, Reason::AboveRequest { .. } | Reason::AbovePodRequest { .. }))
        || (plan.request.cores_full == CoresFull::Share && reason.is_shortage())
}

/// Places a pinned or shared container.
pub fn share(
    claims: &Claims<'_>,
    cores: &Cores,
    request: &CpuRequest,
    current: Option<&Claim>,
) -> Result<Placement, Error> {
    let mut constraints = Constraints::default();
    // kubelet or Nomad may have left the pool empty, and then expects the container to start.
    constraints.may_fall_back = claims.reserved.iter().any(|claim| claim.terms.adopted.is_some());
    constraints.held = idle_holds(claims, cores)?.iter().map(Hold::held).collect();
    let mut others = claims.reservations();
    others.retain(|other| current.is_none_or(|current| *other != current.placed()));
    let (topology, flat) = (Topology::read_outline()?, Locality::default());
    Ok(allocate(&topology, &flat, cores, &others, request, &constraints)?.placement)
}

fn idle_holds(claims: &Claims<'_>, cores: &Cores) -> Result<Vec<Hold>, Error> {
    if cores.hold_for.is_zero() { Ok(Vec::new()) } else { claims.idle_holds() }
}

/// What every choice of reserved CPUs depends on.
struct Chooser<'a> {
    claims: &'a Claims<'a>,
    cores: &'a Cores,
    topology: Topology,
    locality: Locality,
    holds: Vec<Hold>,
    /// How many CPUs are granted and not reserved.
    granted: usize,
    /// The CPUs of the `kubepods` cgroup. Empty if `granted` is 0.
    of_pods: CpuSet,
}

impl<'a> Chooser<'a> {
    fn new(claims: &'a Claims<'a>, cores: &'a Cores) -> Result<Self, Error> {
        let topology = Topology::read()?;
        let (locality, holds) = (Locality::read(&topology.online)?, idle_holds(claims, cores)?);
        let granted = grants::unused_count(claims)?;
        let of_pods = if granted > 0 { grants::cpus_of_pods(claims)? } else { CpuSet::default() };
        Ok(Self { claims, cores, topology, locality, holds, granted, of_pods })
    }

    fn reserve(
        &self,
        container: ContainerRef<'_>,
        plan: &Plan,
        demand: &Demand,
        current: Option<&Claim>,
    ) -> Result<(Placement, Terms), Error> {
        let (in_pod, partition) = (plan.requested.is_some(), plan.isolation >= Isolation::Host);
        let is_own =
            |it: &Claim| current.is_some_and(|own| it.cgroup == own.cgroup || it.moves(own));
        // kubelet and Nomad give a CPU to its next owner while the last one is still stopping.
        let is_handed_over =
            |it: &Claim| plan.is_adopted && it.is_adopted_from(container.namespace, in_pod);
        let is_shared_in_pod = |it: &Claim| {
            in_pod
                && it.is_reserved()
                && is_same_set_in_pod(it, &plan.location.path, &demand.request)
        };
        let counts = |it: &Claim| !is_own(it) && !is_handed_over(it) && !is_shared_in_pod(it);
        let others = pool::placed_containers(self.claims, counts)?;

        let mut constraints = self.constraints_of(demand);
        let own_hold = self.holds.iter().find(|hold| Some(hold.name()) == demand.hold.as_ref());
        let before = current.or(own_hold.map(|hold| &hold.last)).filter(|it| it.is_reserved());
        constraints.keep = before.map(Claim::own_cpus).unwrap_or_default();
        // Its own CPUs are no waiter's.
        let own_cpus = before.and_then(|before| {
            self.allocate_within(before, &others, &demand.request, &constraints)
        });
        let own_cpus = plan
            .is_moving_near
            .then(|| self.allocate_near(&others, demand, &constraints))
            .transpose()?
            .flatten()
            .or(own_cpus);
        let shared = if current.is_none() { self.share_hold(demand, partition)? } else { None };
        let Allocation { placement, idle, node, .. } = match shared.or(own_cpus) {
            Some(allocation) => allocation,
            // kubelet has decided, so a grant passes the waiters, and takes held CPUs if it must.
            None if demand.has_grant => {
                self.allocate(&others, &demand.request, &constraints).or_else(|_| {
                    constraints.held.clear();
                    self.allocate(&others, &demand.request, &constraints)
                })?
            }
            None => {
                let can_wait = plan.request.cores_full == CoresFull::Wait;
                constraints.held.extend(self.kept_for_waiters(can_wait)?);
                self.allocate(&others, &demand.request, &constraints).or_else(|_| {
                    // An init container's hold must not keep its own pod from starting.
                    let of_pod = |it: &&Hold| it.last.is_beside_in_pod(&plan.location.path);
                    for hold in self.holds.iter().filter(of_pod) {
                        constraints.held.retain(|held| held.cpus != *hold.cpus());
                    }
                    self.allocate(&others, &demand.request, &constraints)
                })?
            }
        };

        let unbalanced = &(&placement.cpus - &idle) & &self.topology.isolated;
        let near = self.locality.cpus_of_nodes(&plan.near);
        if !near.is_empty() && !placement.cpus.is_subset(&near) {
            log::warn!(
                "{} gets CPUs {}, but berth.near asks for NUMA node {}",
                container.id,
                placement.cpus,
                plan.near
            );
        }
        if !unbalanced.is_empty() {
            log::warn!(
                "{} gets CPUs {unbalanced}, which isolcpus names: the kernel balances no load among them",
                container.id
            );
        }
        let terms = Terms {
            idle,
            node,
            partition,
            quiet: plan.isolation == Isolation::Quiet,
            unbalanced: plan.request.balance == Balance::Off,
            wake_latency: plan.request.wake_latency,
            near: plan.near.clone(),
            huge_pages: node.map(|_| plan.huge_pages.clone()).unwrap_or_default(),
            adopted: plan.is_adopted.then(|| system_cpus(&self.topology, self.cores)),
            bound: plan.pinned.clone().unwrap_or_default(),
            in_pod,
            hold: plan.hold.clone(),
            ..Terms::default()
        };
        Ok((placement, terms))
    }

    /// For a resize that names `berth.near`, which counts for more than the CPUs that it could keep.
    fn allocate_near(
        &self,
        others: &[PlacedContainer],
        demand: &Demand,
        constraints: &Constraints,
    ) -> Result<Option<Allocation>, Error> {
        let near = self.locality.cpus_of_nodes(&constraints.near);
        let mut constraints = constraints.clone();
        constraints.keep = &constraints.keep & &near;
        constraints.held.extend(self.kept_for_waiters(false)?);
        let allocation = self.allocate(others, &demand.request, &constraints).ok();
        Ok(allocation.filter(|it| it.placement.cpus.is_subset(&near)))
    }

    /// The CPUs of the container that is running under the same hold, if they are what `demand` asks
    /// for. Fails if two are running.
    fn share_hold(&self, demand: &Demand, partition: bool) -> Result<Option<Allocation>, Error> {
        let Some(name) = &demand.hold else { return Ok(None) };
        let mut users = self.claims.reserved.iter().filter(|claim| claim.hold() == Some(name));
        let Some(first) = users.next() else { return Ok(None) };
        if let Some(second) = users.next() {
            return Err(Error::HoldInUse {
                name: plain(name),
                users: [first.name(), second.name()],
            });
        }
        let mut constraints = self.constraints_of(demand);
        constraints.keep = first.own_cpus();
        let others = pool::placed_containers(self.claims, |claim| claim.cgroup != first.cgroup)?;
        Ok(self.allocate_within(first, &others, &demand.request, &constraints).filter(|it| {
            let Terms { idle, node, .. } = &first.terms;
            (&it.placement, &it.idle, &it.node) == (&first.placement, idle, node)
                && partition == first.terms.partition
        }))
    }

    fn kept_for_waiters(&self, can_wait: bool) -> Result<Vec<Held>, Error> {
        let describe = |it: waiters::Waiter| {
            let name = plain(format_args!("{}, which is waiting", it.title));
            Waiter::new(name, it.demand.request.clone(), self.constraints_of(&it.demand))
        };
        let ahead = Vec::from_iter(waiters::ahead(&self.claims.store)?.into_iter().map(describe));
        if ahead.is_empty() {
            return Ok(Vec::new());
        }
        let all = pool::placed_containers(self.claims, |_| true)?;
        Ok(kept_for_waiters(&self.topology, &self.locality, self.cores, &all, &ahead, can_wait))
    }

    /// Its own, the holds of other names, and the grants if it has none.
    fn constraints_of(&self, demand: &Demand) -> Constraints {
        let of_others = self.holds.iter().filter(|hold| Some(hold.name()) != demand.hold.as_ref());
        let mut constraints = demand.constraints.clone();
        constraints.held = of_others.map(Hold::held).collect();
        constraints.granted = if demand.has_grant { 0 } else { self.granted };
        constraints.of_pods = self.of_pods.clone();
        constraints
    }

    /// The allocation, if it has only CPUs of `before`. Those count towards `cores.max_reserved`
    /// already, which an adoption may have exceeded since, and are not granted.
    fn allocate_within(
        &self,
        before: &Claim,
        others: &[PlacedContainer],
        request: &CpuRequest,
        constraints: &Constraints,
    ) -> Option<Allocation> {
        let (mut cores, mut constraints) = (self.cores.clone(), constraints.clone());
        (cores.max_reserved, constraints.granted) = (None, 0);
        let allocation =
            allocate(&self.topology, &self.locality, &cores, others, request, &constraints);
        allocation.ok().filter(|it| it.placement.cpus.is_subset(&before.placement.cpus))
    }

    fn allocate(
        &self,
        others: &[PlacedContainer],
        request: &CpuRequest,
        constraints: &Constraints,
    ) -> Result<Allocation, Error> {
        Ok(allocate(&self.topology, &self.locality, self.cores, others, request, constraints)?)
    }
}
