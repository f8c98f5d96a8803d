//! Chooses a number of CPUs from the free ones. It prefers the fewest NUMA nodes, then the fewest
//! last-level caches, then whole cores, then the tightest fit, which leaves large groups free.

use std::cmp::Reverse;

use berth_config::CpuSet;
use berth_config::request::{Numa, Smt};

use crate::core_map::{Core, CoreMap};

/// Limits how many combinations of nodes, or of caches, are compared: this many, and one more for
/// each node or cache. Eight have at most 70 combinations of one size, so all are compared.
const MAX_COMBINATIONS: usize = 70;

/// What a choice must satisfy.
#[derive(Clone, Copy)]
pub struct Requirements {
    pub count: usize,
    pub smt: Smt,
    pub numa: Numa,
    /// The most CPUs that may be reserved, idle siblings included.
    pub max_reserved: usize,
}

/// The CPUs for a reservation.
#[derive(Default)]
pub struct Choice {
    /// All of them, including the idle siblings.
    pub reserved: CpuSet,
    pub idle: CpuSet,
    /// The number of its nodes and of its caches. Choosing from fewer free CPUs never lowers this.
    pub cost: (usize, usize),
}

/// A core that can contribute to the reservation.
#[derive(Clone, Copy)]
struct Candidate<'a> {
    core: &'a Core,
    /// The number of its CPUs on which the container could run.
    capacity: usize,
    /// Whether all of its threads are free.
    is_whole: bool,
}

/// The candidates of one NUMA node, or of one cache within a node.
struct Group<'a> {
    candidates: &'a [Candidate<'a>],
    capacity: usize,
    /// The part of the capacity that is in wholly free cores.
    in_whole_cores: usize,
    /// For a node, its caches.
    caches: Vec<Group<'a>>,
}

struct Chooser<'a> {
    requirements: Requirements,
    free: &'a CpuSet,
    max_threads: usize,
}

/// `None` if no CPUs in `free` satisfy the requirements.
pub fn best_fit(core_map: &CoreMap, free: &CpuSet, requirements: Requirements) -> Option<Choice> {
    let candidates: Vec<_> =
        core_map.cores.iter().filter_map(|core| candidate(core, free, requirements)).collect();
    let nodes = candidates.chunk_by(|a, b| a.core.node == b.core.node).map(|candidates| {
        let caches = candidates.chunk_by(|a, b| a.core.cache == b.core.cache);
        Group::new(
            candidates,
            caches.map(|candidates| Group::new(candidates, Vec::new())).collect(),
        )
    });
    let nodes: Vec<_> = nodes.collect();
    let is_eligible = |node: &&Group<'_>| {
        !requirements.numa.binds_memory() || node.capacity >= requirements.count
    };
    let nodes: Vec<_> = nodes.iter().filter(is_eligible).collect();
    let chooser = Chooser { requirements, free, max_threads: core_map.max_threads };
    let is_allowed = |choice: &Choice| choice.reserved.len() <= requirements.max_reserved;
    let closest = chooser.closest(&nodes)?;
    Some(closest).filter(is_allowed).or_else(|| chooser.with_fewest_idle(&nodes).filter(is_allowed))
}

fn candidate<'a>(
    core: &'a Core,
    free: &CpuSet,
    requirements: Requirements,
) -> Option<Candidate<'a>> {
    let threads = core.threads_in(free).count();
    let is_whole = threads == core.threads.len();
    let capacity = match requirements.smt {
        Smt::Pack => threads,
        Smt::Whole if is_whole => core.usable,
        Smt::Off if is_whole => core.usable.min(1),
        Smt::Whole | Smt::Off => 0,
    };
    (capacity > 0).then_some(Candidate { core, capacity, is_whole })
}

impl<'a> Group<'a> {
    fn new(candidates: &'a [Candidate<'a>], caches: Vec<Self>) -> Self {
        let capacity = candidates.iter().map(|candidate| candidate.capacity).sum();
        let in_whole_cores = candidates
            .iter()
            .filter(|candidate| candidate.is_whole)
            .map(|candidate| candidate.capacity)
            .sum();
        Self { candidates, capacity, in_whole_cores, caches }
    }
}

impl Chooser<'_> {
    /// The choice with the fewest nodes and caches, however many idle siblings it has.
    fn closest(&self, nodes: &[&Group<'_>]) -> Option<Choice> {
        let count = self.requirements.count;
        let mut choice = Choice::default();
        if self.requirements.numa == Numa::Spread {
            for (node, share) in self.shares(nodes)? {
                self.take_from_caches(&[node], share, &mut choice)?;
            }
            return Some(choice);
        }
        let nodes = fewest_groups(nodes, count, |nodes| {
            let caches = nodes.iter().flat_map(|node| &node.caches);
            (
                groups_needed(caches.map(|cache| cache.capacity).collect(), count),
                self.cost(nodes, count),
            )
        })?;
        choice.cost = (nodes.len(), self.take_from_caches(&nodes, count, &mut choice)?);
        Some(choice)
    }

    /// The choice with the fewest idle siblings, wherever its cores are. It differs from the
    /// closest only where cores have different numbers of threads.
    fn with_fewest_idle(&self, nodes: &[&Group<'_>]) -> Option<Choice> {
        let count = self.requirements.count;
        let from = |sources: Vec<(Vec<&Group<'_>>, usize)>| {
            let mut choice = Choice { cost: (usize::MAX, usize::MAX), ..Choice::default() };
            for (nodes, count) in sources {
                let mut candidates: Vec<_> =
                    nodes.iter().flat_map(|node| node.candidates).collect();
                candidates.sort_by_key(|candidate| {
                    (candidate.core.threads.len() - candidate.capacity, candidate.capacity)
                });
                self.take(candidates, count, &mut choice);
            }
            choice
        };
        match self.requirements.numa {
            Numa::Prefer => Some(from(vec![(nodes.to_vec(), count)])),
            Numa::Spread => {
                let shares = self.shares(nodes)?.into_iter();
                Some(from(shares.map(|(node, share)| (vec![node], share)).collect()))
            }
            Numa::Require | Numa::Node(_) => {
                let choices = nodes.iter().map(|&node| from(vec![(vec![node], count)]));
                choices.min_by_key(|choice| choice.reserved.len())
            }
        }
    }

    /// Divides the count among the nodes round-robin, a core at a time under `berth.smt=whole`.
    /// Nodes with more capacity come first, and one that is full is skipped.
    fn shares<'a, 'b>(&self, nodes: &[&'a Group<'b>]) -> Option<Vec<(&'a Group<'b>, usize)>> {
        let step = if self.requirements.smt == Smt::Whole { self.max_threads } else { 1 };
        let mut shares: Vec<_> = nodes.iter().map(|&node| (node, 0)).collect();
        shares.sort_by_key(|(node, _)| Reverse(node.capacity));
        let mut remaining = self.requirements.count;
        if nodes.iter().map(|node| node.capacity).sum::<usize>() < remaining {
            return None;
        }
        while remaining > 0 {
            for (node, share) in &mut shares {
                let more = step.min(remaining).min(node.capacity - *share);
                (*share, remaining) = (*share + more, remaining - more);
            }
        }
        shares.retain(|&(_, share)| share > 0);
        Some(shares)
    }

    /// Adds `count` CPUs from the fewest caches to `choice`, and returns the number of caches.
    fn take_from_caches(
        &self,
        nodes: &[&Group<'_>],
        count: usize,
        choice: &mut Choice,
    ) -> Option<usize> {
        let caches: Vec<_> = nodes.iter().flat_map(|node| &node.caches).collect();
        let caches = fewest_groups(&caches, count, |caches| self.cost(caches, count))?;
        self.take(caches.iter().flat_map(|cache| cache.candidates).collect(), count, choice);
        Some(caches.len())
    }

    /// The cost of taking `count` CPUs from `groups`, most significant first: the number of
    /// packages, the CPUs outside whole cores, whether a free core is split, and the capacity.
    fn cost(&self, groups: &[&Group<'_>], count: usize) -> (u32, usize, bool, usize) {
        let (mut packages, mut capacity, mut whole) = (0_u128, 0, 0);
        for group in groups {
            packages |= 1 << (group.candidates[0].core.package % u128::BITS);
            (capacity, whole) = (capacity + group.capacity, whole + group.in_whole_cores);
        }
        let remainder =
            if self.requirements.smt == Smt::Pack { count % self.max_threads } else { 0 };
        let in_split_cores = count.saturating_sub(whole).max(remainder);
        (packages.count_ones(), in_split_cores, in_split_cores > capacity - whole, capacity)
    }

    /// Takes whole cores while they fit, then free threads of cores that are in use, and only then
    /// splits a free core. The candidates must have enough capacity.
    fn take(&self, mut candidates: Vec<&Candidate<'_>>, count: usize, choice: &mut Choice) {
        candidates.sort_by_key(|candidate| Reverse(candidate.capacity));
        let (mut reserved, mut idle, mut remaining) = (Vec::new(), Vec::new(), count);
        let mut take_from = |candidate: &Candidate<'_>, remaining: &mut usize| {
            let used = candidate.capacity.min(*remaining);
            *remaining -= used;
            if self.requirements.smt == Smt::Pack {
                reserved.extend(candidate.core.threads_in(self.free).take(used));
            } else if used > 0 {
                reserved.extend(&candidate.core.threads);
                idle.extend(&candidate.core.threads[used..]);
            }
        };
        candidates.retain(|candidate| {
            let fits = candidate.is_whole && candidate.capacity <= remaining;
            if fits {
                take_from(candidate, &mut remaining);
            }
            !fits
        });
        candidates.sort_by_key(|candidate| {
            (candidate.is_whole, candidate.capacity < remaining, candidate.capacity)
        });
        candidates.iter().for_each(|candidate| take_from(candidate, &mut remaining));
        choice.reserved = &choice.reserved | &CpuSet::from_iter(reserved);
        choice.idle = &choice.idle | &CpuSet::from_iter(idle);
    }
}

/// The least number of `capacities` that add up to `count` or more.
fn groups_needed(mut capacities: Vec<usize>, count: usize) -> Option<usize> {
    capacities.sort_unstable_by_key(|&capacity| Reverse(capacity));
    let mut sum = 0;
    let last = capacities.iter().position(|capacity| {
        sum += capacity;
        sum >= count
    });
    last.map(|last| last + 1)
}

/// Of the smallest combinations of `groups` that have `count` CPUs, the one with the least `cost`,
/// with its largest member first. Ties go to the lowest numbers.
fn fewest_groups<'a, 'b, K: Ord>(
    groups: &[&'a Group<'b>],
    count: usize,
    cost: impl Fn(&[&Group<'b>]) -> K,
) -> Option<Vec<&'a Group<'b>>> {
    let size = groups_needed(groups.iter().map(|group| group.capacity).collect(), count)?;
    let mut groups = groups.to_vec();
    groups.sort_by_key(|group| Reverse(group.capacity));
    let mut picks: Vec<usize> = (0..size).collect();
    let mut best: Option<(K, Vec<_>)> = None;
    for _ in 0..groups.len() + MAX_COMBINATIONS {
        let picked: Vec<_> = picks.iter().map(|&at| groups[at]).collect();
        let cost = cost(&picked);
        if best.as_ref().is_none_or(|(least, _)| cost < *least) {
            best = Some((cost, picked));
        }
        if !next_combination(&mut picks, &groups, count) {
            break;
        }
    }
    best.map(|(_, picked)| picked)
}

/// Advances `picks`, which are ascending indices, to the next combination that has `count` CPUs,
/// if there is one. `groups` are sorted by descending capacity, so if a pick and the groups directly
/// after it are too small, so is every later combination that begins with it.
fn next_combination(picks: &mut [usize], groups: &[&Group<'_>], count: usize) -> bool {
    let mut kept: usize = picks.iter().map(|&at| groups[at].capacity).sum();
    for position in (0..picks.len()).rev() {
        kept -= groups[picks[position]].capacity;
        let next = picks[position] + 1..picks[position] + 1 + picks.len() - position;
        if let Some(rest) = groups.get(next.clone())
            && kept + rest.iter().map(|group| group.capacity).sum::<usize>() >= count
        {
            picks[position..].iter_mut().zip(next).for_each(|(pick, at)| *pick = at);
            return true;
        }
    }
    false
}
