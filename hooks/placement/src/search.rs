//! Finds the best choice of CPUs that leaves every neighbour at least one.
//!
//! That is a hitting set problem, solved by branch and bound. The search takes the best choice
//! regardless of neighbours. If that leaves one without a CPU, it tries again with each of that
//! neighbour's CPUs excluded in turn. Nearly always each neighbour has a CPU that cannot be
//! reserved, and the first choice is the result.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use berth_config::CpuSet;
use berth_config::request::Smt;

use crate::best_fit::{Choice, Requirements, best_fit};
use crate::core_map::CoreMap;

/// The search runs under the ledger's lock, and users choose the pinned sets that make it slow.
const MAX_STEPS: usize = 2000;

/// The name and the current CPUs of an unreserved container.
pub type Neighbour<'a> = (&'a str, CpuSet);

pub enum SearchError<'a> {
    TooFewFree,
    /// Every choice leaves a neighbour without a CPU. This is the name of one of them.
    TakesLastCpu(&'a str),
    StepLimit,
}

struct Search<'a, 'n> {
    core_map: &'a CoreMap,
    requirements: Requirements,
    /// The neighbours whose CPUs are all free, so that a reservation could take them all.
    at_risk: Vec<&'a Neighbour<'n>>,
    steps: usize,
    best: Option<Choice>,
    /// The first neighbour that a choice left without a CPU.
    displaced: Option<&'n str>,
}

pub fn search<'n>(
    core_map: &CoreMap,
    free: &CpuSet,
    requirements: Requirements,
    neighbours: &[Neighbour<'n>],
) -> Result<Choice, SearchError<'n>> {
    let at_risk: Vec<_> = neighbours.iter().filter(|(_, cpus)| cpus.is_subset(free)).collect();
    // The CPU of a neighbour that has only one is excluded from the start.
    let single = at_risk.iter().filter(|(_, cpus)| cpus.len() == 1);
    let excluded: CpuSet = single.map(|(_, cpus)| cpus).sum();
    let mut search =
        Search { core_map, requirements, at_risk, steps: 0, best: None, displaced: None };
    search.explore(&(free - &excluded));
    match (search.best.take(), search.displaced) {
        (Some(choice), _) => Ok(choice),
        (None, _) if search.steps > MAX_STEPS => Err(SearchError::StepLimit),
        (None, Some(name)) => Err(SearchError::TakesLastCpu(name)),
        (None, None) => {
            let displaced = best_fit(core_map, free, requirements)
                .and_then(|choice| search.displaced_by(&choice));
            Err(displaced
                .map_or(SearchError::TooFewFree, |(name, _)| SearchError::TakesLastCpu(name)))
        }
    }
}

impl<'a, 'n> Search<'a, 'n> {
    fn explore(&mut self, free: &CpuSet) {
        let Some(choice) = best_fit(self.core_map, free, self.requirements) else { return };
        let can_improve =
            |search: &Self| search.best.as_ref().is_none_or(|best| choice.cost < best.cost);
        if !can_improve(self) {
            return;
        }
        let Some((name, cpus)) = self.displaced_by(&choice) else {
            self.best = Some(choice);
            return;
        };
        self.displaced.get_or_insert(name);
        for cpu in self.cpus_to_exclude(cpus, free) {
            self.steps += 1;
            if self.steps > MAX_STEPS || !can_improve(self) {
                return;
            }
            self.explore(&(free - &CpuSet::from_iter([cpu])));
        }
    }

    /// Of the neighbours that `choice` leaves without a CPU, the one with the fewest CPUs.
    fn displaced_by(&self, choice: &Choice) -> Option<&'a Neighbour<'n>> {
        let displaced = self.at_risk.iter().filter(|(_, cpus)| cpus.is_subset(&choice.reserved));
        displaced.min_by_key(|(_, cpus)| cpus.len()).copied()
    }

    /// The CPUs among `cpus` to try excluding, beginning with those that leave a CPU to the most
    /// neighbours. Two are equivalent, and only one is tried, if the same neighbours run on them
    /// and their cores are alike and share a cache.
    fn cpus_to_exclude(&self, cpus: &CpuSet, free: &CpuSet) -> Vec<u32> {
        let at_risk: Vec<_> = self.at_risk.iter().filter(|(_, own)| own.is_subset(free)).collect();
        let (mut seen, mut found) = (BTreeSet::new(), Vec::new());
        for core in self.core_map.cores_of(cpus) {
            for cpu in core.threads_in(cpus) {
                let affected =
                    if self.requirements.smt == Smt::Pack { &[cpu][..] } else { &core.threads };
                let runs_there =
                    |at: &usize| affected.iter().any(|&cpu| at_risk[*at].1.contains(cpu));
                let users: Vec<_> = (0..at_risk.len()).filter(runs_there).collect();
                let (free_threads, rank) = (core.threads_in(free).count(), Reverse(users.len()));
                let key =
                    (core.node, core.cache, core.threads.len(), core.usable, free_threads, users);
                if seen.insert(key) {
                    found.push((rank, free_threads, cpu));
                }
            }
        }
        found.sort_unstable();
        found.into_iter().map(|(_, _, cpu)| cpu).collect()
    }
}
