//! The best choice that leaves every neighbour a CPU.
//!
//! That is a hitting set problem. The search takes the best choice regardless of neighbours, and if
//! that starves one, tries again without each of its CPUs in turn. Nearly always a neighbour has a
//! CPU that is never free, and the first choice stands.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use berth_config::{CpuSet, Smt};

use super::fit::{Choice, Order, fit};
use super::floor::Floor;

/// The search holds the ledger's lock, and tenants choose the pinned sets that make it hard.
const MAX_STEPS: usize = 2000;

/// An unreserved container, by its name and its present CPUs.
pub type Neighbour<'a> = (&'a str, CpuSet);

pub enum Miss<'a> {
    NoRoom,
    /// There is room only at the cost of this neighbour, or of another.
    Starves(&'a str),
    GaveUp,
}

struct Search<'a, 'n> {
    floor: &'a Floor,
    order: Order,
    /// The neighbours that have nothing but free CPUs.
    endangered: Vec<&'a Neighbour<'n>>,
    steps: usize,
    best: Option<Choice>,
    starved: Option<&'n str>,
}

pub fn search<'n>(
    floor: &Floor,
    free: &CpuSet,
    order: Order,
    neighbours: &[Neighbour<'n>],
) -> Result<Choice, Miss<'n>> {
    let endangered: Vec<_> = neighbours.iter().filter(|(_, cpus)| cpus.is_subset(free)).collect();
    // A neighbour with one CPU leaves nothing to try.
    let needy = endangered.iter().filter(|(_, cpus)| cpus.len() == 1);
    let spared: CpuSet = needy.map(|(_, cpus)| cpus).sum();
    let mut search = Search { floor, order, endangered, steps: 0, best: None, starved: None };
    search.explore(&(free - &spared));
    match (search.best.take(), search.starved) {
        (Some(choice), _) => Ok(choice),
        (None, _) if search.steps > MAX_STEPS => Err(Miss::GaveUp),
        (None, Some(name)) => Err(Miss::Starves(name)),
        (None, None) => {
            let starved = fit(floor, free, order).and_then(|choice| search.starved_by(&choice));
            Err(starved.map_or(Miss::NoRoom, |(name, _)| Miss::Starves(name)))
        }
    }
}

impl<'a, 'n> Search<'a, 'n> {
    fn explore(&mut self, free: &CpuSet) {
        let Some(choice) = fit(self.floor, free, self.order) else { return };
        let can_improve =
            |search: &Self| search.best.as_ref().is_none_or(|best| choice.cost < best.cost);
        if !can_improve(self) {
            return;
        }
        let Some((name, cpus)) = self.starved_by(&choice) else {
            self.best = Some(choice);
            return;
        };
        self.starved.get_or_insert(name);
        for cpu in self.worth_sparing(cpus, free) {
            self.steps += 1;
            if self.steps > MAX_STEPS || !can_improve(self) {
                return;
            }
            self.explore(&(free - &CpuSet::from_iter([cpu])));
        }
    }

    /// Of the neighbours that `choice` starves, the one with the fewest CPUs.
    fn starved_by(&self, choice: &Choice) -> Option<&'a Neighbour<'n>> {
        let starved = self.endangered.iter().filter(|(_, cpus)| cpus.is_subset(&choice.held));
        starved.min_by_key(|(_, cpus)| cpus.len()).copied()
    }

    /// One of each kind of CPU among `cpus`, first those that save the most neighbours. Two are of
    /// a kind if they save the same neighbours and take the same from the same cache.
    fn worth_sparing(&self, cpus: &CpuSet, free: &CpuSet) -> Vec<u32> {
        let needy: Vec<_> = self.endangered.iter().filter(|(_, own)| own.is_subset(free)).collect();
        let (mut kinds, mut found) = (BTreeSet::new(), Vec::new());
        for core in self.floor.touched_by(cpus) {
            for cpu in core.threads_in(cpus) {
                let lost = if self.order.smt == Smt::Pack { &[cpu][..] } else { &core.threads };
                let saves = |at: &usize| lost.iter().any(|&cpu| needy[*at].1.contains(cpu));
                let saved: Vec<_> = (0..needy.len()).filter(saves).collect();
                let (left, rank) = (core.threads_in(free).count(), Reverse(saved.len()));
                if kinds.insert((
                    core.node,
                    core.cache,
                    core.threads.len(),
                    core.usable,
                    left,
                    saved,
                )) {
                    found.push((rank, left, cpu));
                }
            }
        }
        found.sort_unstable();
        found.into_iter().map(|(_, _, cpu)| cpu).collect()
    }
}
