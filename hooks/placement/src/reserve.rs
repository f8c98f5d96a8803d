//! The rules that a reservation must satisfy, whether berth chooses its CPUs or they are listed.

use berth_config::CpuSet;
use berth_config::request::{CoreType, Numa, Reservation, Smt};
use berth_config::settings::Cores;

use crate::best_fit::{Requirements, best_fit};
use crate::capacity::count_reservable;
use crate::core_map::{CoreMap, threads};
use crate::locality::Locality;
use crate::placement::{Allocation, Class, PlacedContainer, Placement};
use crate::preferences;
use crate::refusal::Reason;
use crate::request::Constraints;
use crate::search::{Neighbour, SearchError, search};
use crate::topology::Topology;

/// The inputs to one reservation.
pub struct Reserver<'a> {
    pub topology: &'a Topology,
    pub locality: &'a Locality,
    pub settings: &'a Cores,
    pub containers: &'a [PlacedContainer],
    pub constraints: &'a Constraints,
    /// The CPUs that other containers have reserved, or that are held for them.
    pub reserved: &'a CpuSet,
    /// The CPUs on which the container may run.
    pub allowed: &'a CpuSet,
    /// The CPUs that it may reserve. An idle sibling must be one of these, but need not be allowed.
    pub reservable: &'a CpuSet,
}

impl Reserver<'_> {
    pub fn reserve(&self, reservation: &Reservation) -> Result<Allocation, Reason> {
        let allocation = self.reserve_anywhere(reservation)?;
        let Constraints { granted, ref of_pods, is_adopted, .. } = *self.constraints;
        if granted == 0 || is_adopted {
            return Ok(allocation);
        }
        // A grant is met only from the pods' CPUs, so enough of those must stay free.
        let topology =
            Topology { online: &self.topology.online & of_pods, ..self.topology.clone() };
        let left =
            count_reservable(&topology, self.settings, self.reserved).saturating_sub(granted);
        let taken = &allocation.placement.cpus & of_pods;
        if taken.len() <= left {
            return Ok(allocation);
        }
        let reservable = &(&(self.reservable - of_pods) | &taken.iter().take(left).collect());
        let refusal = Reason::Granted { wanted: reservation.count(), granted };
        Reserver { reservable, ..*self }.reserve_anywhere(reservation).or(Err(refusal))
    }

    fn reserve_anywhere(&self, reservation: &Reservation) -> Result<Allocation, Reason> {
        let core_map = CoreMap::new(self.topology, self.locality, self.allowed);
        self.check_limits(reservation.count())?;
        let (cpus, idle) = match reservation {
            Reservation::Exact(cpus) => self.check_exact(&core_map, cpus)?,
            Reservation::Count(_) => self.choose_keeping(&core_map, reservation.count())?,
        };
        let node = core_map.cores_of(&cpus).next().map(|core| core.node);
        let node = node.filter(|_| self.constraints.numa.binds_memory());
        Ok(Allocation { placement: Placement { class: Class::Reserved, cpus }, idle, node })
    }

    /// Checks a list of CPUs. Returns those to reserve, and the idle siblings among them.
    pub fn check_exact(
        &self,
        core_map: &CoreMap,
        cpus: &CpuSet,
    ) -> Result<(CpuSet, CpuSet), Reason> {
        let Constraints { smt, numa, .. } = *self.constraints;
        if !cpus.is_subset(self.allowed) {
            return Err(Reason::Unusable {
                cpus: cpus - self.allowed,
                usable: self.allowed.clone(),
            });
        }
        if let Some((kind, of_kind)) = self.required_kind().filter(|(_, all)| !cpus.is_subset(all))
        {
            return Err(Reason::WrongCoreType { kind, cpus: of_kind });
        }
        let with_siblings =
            if smt == Smt::Pack { cpus.clone() } else { threads(core_map.cores_of(cpus)) };
        self.check_limits(with_siblings.len())?;
        let mut used = core_map.cores_of(cpus).map(|core| core.threads_in(cpus).collect());
        if let Some(cpus) = used.find(|used: &CpuSet| smt == Smt::Off && used.len() > 1) {
            return Err(Reason::Siblings { cpus });
        }
        if !cpus.is_subset(self.reservable) {
            return Err(Reason::NotFree { cpus: cpus - self.reservable });
        } else if !with_siblings.is_subset(self.reservable) {
            return Err(Reason::SiblingsNotFree { cpus: &with_siblings - self.reservable, smt });
        }

        let nodes: CpuSet = core_map.cores_of(cpus).map(|core| core.node).collect();
        let only_node = nodes.iter().next().filter(|_| nodes.len() == 1);
        match (numa, only_node) {
            (Numa::Prefer, _) => {}
            (Numa::Require, Some(node)) if !self.is_near(node) => {
                return Err(Reason::NotNear {
                    cpus: cpus.clone(),
                    nodes: self.constraints.near.clone(),
                });
            }
            (Numa::Spread, _) => self.check_spread(core_map, cpus)?,
            (Numa::Require, Some(node)) => self.check_memory(node)?,
            (Numa::Node(wanted), Some(node)) if node == wanted => self.check_memory(node)?,
            (Numa::Require | Numa::Node(_), _) => {
                return Err(Reason::WrongNodes { cpus: cpus.clone(), nodes });
            }
        }
        match self.neighbours().iter().find(|(_, own)| own.is_subset(&with_siblings)) {
            Some(&(name, _)) => Err(Reason::TakesLastCpu { name: name.to_owned() }),
            None => Ok((with_siblings.clone(), &with_siblings - cpus)),
        }
    }

    /// Chooses `count` CPUs among `within`. Returns those to reserve, and the idle siblings among them.
    pub fn choose(
        &self,
        core_map: &CoreMap,
        count: usize,
        within: &CpuSet,
    ) -> Result<(CpuSet, CpuSet), Reason> {
        let Constraints { smt, numa, .. } = *self.constraints;
        let eligible = match numa {
            Numa::Prefer | Numa::Spread => self.allowed.clone(),
            Numa::Require => self.cpus_of_bindable_nodes(core_map)?,
            Numa::Node(wanted) => {
                if core_map.cores.iter().all(|core| core.node != wanted) {
                    let nodes = core_map.cores.iter().map(|core| core.node).collect();
                    return Err(Reason::NoSuchNode { node: wanted, nodes });
                }
                self.check_memory(wanted)?;
                core_map.cpus_of_nodes(|node| node == wanted)
            }
        };
        let eligible = match self.required_kind() {
            Some((kind, cpus)) if cpus.is_empty() => {
                return Err(Reason::WrongCoreType { kind, cpus });
            }
            Some((_, cpus)) => &(&eligible & self.allowed) & &cpus,
            None => &eligible & self.allowed,
        };
        let eligible =
            if smt == Smt::Pack { eligible } else { threads(core_map.cores_of(&eligible)) };
        let free = &(&eligible & self.reservable) & within;
        let requirements = Requirements { count, smt, numa, max_reserved: self.max_reserved() };
        let neighbours = self.neighbours();
        let (topology, locality) = (self.topology, self.locality);
        let mut found = Err(SearchError::TooFewFree);
        for part in
            preferences::in_order(topology, locality, core_map, self.constraints, count, &free)
        {
            found = found.or_else(|_| search(core_map, &part, requirements, &neighbours));
        }
        match found {
            Ok(choice) => Ok((choice.reserved, choice.idle)),
            Err(SearchError::TakesLastCpu(name)) => {
                Err(Reason::TakesLastCpu { name: name.to_owned() })
            }
            Err(SearchError::StepLimit) => Err(Reason::SearchLimitReached { wanted: count }),
            Err(SearchError::TooFewFree) => {
                // If the idle siblings would exceed a limit, now or even on an empty host, report
                // that limit.
                let size_on = |cpus, requirements| {
                    best_fit(core_map, cpus, requirements).map(|choice| choice.reserved.len())
                };
                let unlimited = Requirements { max_reserved: usize::MAX, ..requirements };
                let on_empty_host =
                    || size_on(&eligible, requirements).or_else(|| size_on(&eligible, unlimited));
                self.check_limits(
                    size_on(&free, unlimited).or_else(on_empty_host).unwrap_or(count),
                )?;
                Err(self.too_few(count))
            }
        }
    }

    fn too_few(&self, wanted: usize) -> Reason {
        let Constraints { smt, numa, ref near, .. } = *self.constraints;
        match (self.required_kind().filter(|_| !self.locality.kinds.is_empty()), smt, numa) {
            (Some((kind, _)), ..) => Reason::TooFewOfType { wanted, kind },
            (.., Numa::Require) if !near.is_empty() => {
                Reason::TooFewNear { wanted, nodes: near.clone() }
            }
            (_, Smt::Pack, Numa::Prefer | Numa::Spread) => Reason::TooFew { wanted },
            _ => Reason::TooFewMatching { wanted, smt, numa },
        }
    }

    /// The `berth.core-type` that rules some CPUs out, and those that it allows.
    fn required_kind(&self) -> Option<(CoreType, CpuSet)> {
        let slowest = self.locality.efficiency_cpus();
        match self.constraints.core_type? {
            kind @ CoreType::Performance => Some((kind, &self.topology.online - &slowest)),
            kind @ CoreType::Efficiency => Some((kind, slowest)),
            _ => None,
        }
    }

    fn is_near(&self, node: u32) -> bool {
        self.constraints.near.is_empty() || self.constraints.near.contains(node)
    }

    /// For `berth.numa=require`.
    fn cpus_of_bindable_nodes(&self, core_map: &CoreMap) -> Result<CpuSet, Reason> {
        let cpus =
            core_map.cpus_of_nodes(|node| self.is_near(node) && self.check_memory(node).is_ok());
        let lacking = self.constraints.without_huge_pages.iter().filter(|&node| self.is_near(node));
        match CpuSet::from_iter(lacking) {
            nodes if cpus.is_empty() && !nodes.is_empty() => Err(Reason::NoHugePages { nodes }),
            _ => Ok(cpus),
        }
    }

    fn max_reserved(&self) -> usize {
        let on_host = self.settings.max_reserved.map(|max| max.saturating_sub(self.reserved.len()));
        let Constraints { requested, left_in_pod, .. } = *self.constraints;
        let limits =
            [requested, left_in_pod, self.settings.max_per_container, on_host, self.not_granted()];
        limits.into_iter().flatten().min().unwrap_or(usize::MAX)
    }

    /// How many CPUs the grants leave, if there are any.
    fn not_granted(&self) -> Option<usize> {
        let granted = self.constraints.granted;
        let free = || count_reservable(self.topology, self.settings, self.reserved);
        (granted > 0).then(|| free().saturating_sub(granted))
    }

    fn check_limits(&self, wanted: usize) -> Result<(), Reason> {
        let Constraints { requested, left_in_pod, granted, is_adopted, .. } = *self.constraints;
        let (taken, exceeded) = (self.reserved.len(), |limit: &usize| wanted > *limit);
        if let Some(requested) = requested.filter(exceeded) {
            Err(Reason::AboveRequest { wanted, requested })
        } else if is_adopted {
            Ok(())
        } else if let Some(left) = left_in_pod.filter(exceeded) {
            Err(Reason::AbovePodRequest { wanted, left })
        } else if let Some(max) = self.settings.max_per_container.filter(exceeded) {
            Err(Reason::AboveContainerLimit { wanted, max })
        } else if let Some(max) = self.settings.max_reserved.filter(|&max| wanted + taken > max) {
            Err(Reason::AboveHostLimit { wanted, taken, max })
        } else if self.not_granted().filter(exceeded).is_some() {
            Err(Reason::Granted { wanted, granted })
        } else {
            Ok(())
        }
    }

    fn check_memory(&self, node: u32) -> Result<(), Reason> {
        let is_allowed = self.constraints.mems.as_ref().is_none_or(|mems| mems.contains(node));
        if !is_allowed || self.locality.without_memory.contains(node) {
            return Err(Reason::NoMemory { node });
        } else if self.constraints.without_huge_pages.contains(node) {
            return Err(Reason::NoHugePages { nodes: CpuSet::from_iter([node]) });
        }
        Ok(())
    }

    /// Listed CPUs are spread evenly if the nodes' shares differ by at most one CPU, or by one
    /// core under `berth.smt=whole`.
    fn check_spread(&self, core_map: &CoreMap, cpus: &CpuSet) -> Result<(), Reason> {
        let usable: Vec<_> = core_map.cores_of(self.allowed).collect();
        let shares = usable
            .chunk_by(|a, b| a.node == b.node)
            .map(|cores| cores.iter().flat_map(|core| core.threads_in(cpus)).count());
        let step = if self.constraints.smt == Smt::Whole { core_map.max_threads } else { 1 };
        if shares.clone().max().unwrap_or(0) > shares.min().unwrap_or(0) + step {
            return Err(Reason::Uneven { cpus: cpus.clone() });
        }
        Ok(())
    }

    /// The containers that must keep a CPU, one for each distinct cpuset. An adopted reservation
    /// has none: kubelet or Nomad has already decided.
    fn neighbours(&self) -> Vec<Neighbour<'_>> {
        let mut sets: Vec<Neighbour<'_>> = Vec::new();
        for PlacedContainer { name, placement } in self.containers {
            if placement.class != Class::Reserved && !self.constraints.is_adopted {
                let cpus = &placement.current(self.reserved) & &self.topology.online;
                if !cpus.is_empty() && cpus.is_subset(self.reservable) {
                    sets.push((name, cpus));
                }
            }
        }
        sets.sort_by(|a, b| a.1.words().cmp(b.1.words()));
        sets.dedup_by(|a, b| a.1 == b.1);
        sets
    }
}
