//! The rules that a reservation must keep, whether berth chooses its CPUs or is told them.

use berth_config::{Cores, CpuSet, Numa, Reservation, Smt};

use super::fit::{Order, fit};
use super::floor::{Floor, threads};
use super::search::{Miss, Neighbour, search};
use super::{Class, Conditions, Grant, Placement, Reason, Tenant};
use crate::{Locality, Topology};

pub struct Reserver<'a> {
    pub topology: &'a Topology,
    pub locality: &'a Locality,
    pub policy: &'a Cores,
    pub tenants: &'a [Tenant],
    pub conditions: &'a Conditions,
    /// What others have reserved.
    pub taken: &'a CpuSet,
    /// Where the container may run.
    pub bound: &'a CpuSet,
    /// What it may hold, which for idle siblings reaches beyond the bound.
    pub open: &'a CpuSet,
}

impl Reserver<'_> {
    pub fn reserve(&self, reservation: &Reservation) -> Result<Grant, Reason> {
        let floor = Floor::new(self.topology, self.locality, self.bound);
        self.check_limits(reservation.count())?;
        let (cpus, idle) = match reservation {
            Reservation::Exact(cpus) => self.exactly(&floor, cpus)?,
            Reservation::Count(_) => self.choose(&floor, reservation.count())?,
        };
        let node = floor.touched_by(&cpus).next().map(|core| core.node);
        let node = node.filter(|_| self.conditions.numa.binds_memory());
        Ok(Grant { placement: Placement { class: Class::Reserved, cpus }, idle, node })
    }

    /// Returns the CPUs to hold, and the idle ones among them.
    fn exactly(&self, floor: &Floor, cpus: &CpuSet) -> Result<(CpuSet, CpuSet), Reason> {
        let Conditions { smt, numa, .. } = *self.conditions;
        if !cpus.is_subset(self.bound) {
            return Err(Reason::Unusable { cpus: cpus - self.bound, usable: self.bound.clone() });
        }
        let held = if smt == Smt::Pack { cpus.clone() } else { threads(floor.touched_by(cpus)) };
        self.check_limits(held.len())?;
        let mut used = floor.touched_by(cpus).map(|core| core.threads_in(cpus).collect());
        if let Some(cpus) = used.find(|used: &CpuSet| smt == Smt::Off && used.len() > 1) {
            return Err(Reason::Siblings { cpus });
        }
        if !cpus.is_subset(self.open) {
            return Err(Reason::NotFree { cpus: cpus - self.open });
        } else if !held.is_subset(self.open) {
            return Err(Reason::SiblingsNotFree { cpus: &held - self.open, smt });
        }

        let nodes: CpuSet = floor.touched_by(cpus).map(|core| core.node).collect();
        let only_node = nodes.iter().next().filter(|_| nodes.len() == 1);
        match (numa, only_node) {
            (Numa::Prefer, _) => {}
            (Numa::Spread, _) => self.check_spread(floor, cpus)?,
            (Numa::Require, Some(node)) => self.check_memory(node)?,
            (Numa::Node(wanted), Some(node)) if node == wanted => self.check_memory(node)?,
            (Numa::Require | Numa::Node(_), _) => {
                return Err(Reason::WrongNodes { cpus: cpus.clone(), nodes });
            }
        }
        match self.neighbours().iter().find(|(_, own)| own.is_subset(&held)) {
            Some(&(name, _)) => Err(Reason::WouldStarve { name: name.to_owned() }),
            None => Ok((held.clone(), &held - cpus)),
        }
    }

    /// Returns the CPUs to hold, and the idle ones among them.
    fn choose(&self, floor: &Floor, count: usize) -> Result<(CpuSet, CpuSet), Reason> {
        let Conditions { smt, numa, .. } = *self.conditions;
        let eligible = match numa {
            Numa::Prefer | Numa::Spread => self.bound.clone(),
            Numa::Require => floor.cpus_of_nodes(|node| self.check_memory(node).is_ok()),
            Numa::Node(wanted) => {
                if floor.cores.iter().all(|core| core.node != wanted) {
                    let nodes = floor.cores.iter().map(|core| core.node).collect();
                    return Err(Reason::NoSuchNode { node: wanted, nodes });
                }
                self.check_memory(wanted)?;
                floor.cpus_of_nodes(|node| node == wanted)
            }
        };
        let eligible = &eligible & self.bound;
        let eligible =
            if smt == Smt::Pack { eligible } else { threads(floor.touched_by(&eligible)) };
        let free = &eligible & self.open;
        let order = Order { count, smt, numa, max_held: self.max_held() };
        let neighbours = self.neighbours();
        // The kernel spreads no load over isolated CPUs, so they are a last resort.
        let balanced = &free - &self.topology.isolated;
        let mut found = search(floor, &balanced, order, &neighbours);
        if found.is_err() && balanced != free {
            found = search(floor, &free, order, &neighbours);
        }
        match found {
            Ok(choice) => Ok((choice.held, choice.idle)),
            Err(Miss::Starves(name)) => Err(Reason::WouldStarve { name: name.to_owned() }),
            Err(Miss::GaveUp) => Err(Reason::TooEntangled { wanted: count }),
            Err(Miss::NoRoom) => {
                // The idle siblings may be what breaks a limit, now or even on an empty machine.
                let on = |cpus, order| fit(floor, cpus, order).map(|choice| choice.held.len());
                let unlimited = Order { max_held: usize::MAX, ..order };
                let ever = || on(&eligible, order).or_else(|| on(&eligible, unlimited));
                self.check_limits(on(&free, unlimited).or_else(ever).unwrap_or(count))?;
                Err(match (smt, numa) {
                    (Smt::Pack, Numa::Prefer | Numa::Spread) => Reason::TooFew { wanted: count },
                    _ => Reason::NoSuchShape { wanted: count, smt, numa },
                })
            }
        }
    }

    fn max_held(&self) -> usize {
        let on_node = self.policy.max_reserved.map(|max| max.saturating_sub(self.taken.len()));
        let limits = [self.conditions.requested, self.policy.max_per_container, on_node];
        limits.into_iter().flatten().min().unwrap_or(usize::MAX)
    }

    fn check_limits(&self, wanted: usize) -> Result<(), Reason> {
        let taken = self.taken.len();
        match (self.conditions.requested, self.policy.max_per_container, self.policy.max_reserved) {
            (Some(requested), ..) if wanted > requested => {
                Err(Reason::AboveRequest { wanted, requested })
            }
            _ if self.conditions.is_adopted => Ok(()),
            (_, Some(max), _) if wanted > max => Err(Reason::AboveContainerLimit { wanted, max }),
            (.., Some(max)) if wanted + taken > max => {
                Err(Reason::AboveNodeLimit { wanted, taken, max })
            }
            _ => Ok(()),
        }
    }

    fn check_memory(&self, node: u32) -> Result<(), Reason> {
        let is_allowed = self.conditions.mems.as_ref().is_none_or(|mems| mems.contains(node));
        if !is_allowed || self.locality.without_memory.contains(node) {
            return Err(Reason::NoMemory { node });
        }
        Ok(())
    }

    /// Named CPUs are even if no node has more than a core above another.
    fn check_spread(&self, floor: &Floor, cpus: &CpuSet) -> Result<(), Reason> {
        let usable: Vec<_> = floor.touched_by(self.bound).collect();
        let shares = usable
            .chunk_by(|a, b| a.node == b.node)
            .map(|cores| cores.iter().flat_map(|core| core.threads_in(cpus)).count());
        let step = if self.conditions.smt == Smt::Whole { floor.width } else { 1 };
        if shares.clone().max().unwrap_or(0) > shares.min().unwrap_or(0) + step {
            return Err(Reason::Uneven { cpus: cpus.clone() });
        }
        Ok(())
    }

    /// Those that must keep a CPU: one for each distinct set. An engine's choice spares nobody.
    fn neighbours(&self) -> Vec<Neighbour<'_>> {
        let mut sets: Vec<Neighbour<'_>> = Vec::new();
        for Tenant { name, placement } in self.tenants {
            if placement.class != Class::Reserved && !self.conditions.is_adopted {
                let cpus = &placement.current(self.taken) & &self.topology.online;
                if !cpus.is_empty() && cpus.is_subset(self.open) {
                    sets.push((name, cpus));
                }
            }
        }
        sets.sort_by(|a, b| a.1.words().cmp(b.1.words()));
        sets.dedup_by(|a, b| a.1 == b.1);
        sets
    }
}
