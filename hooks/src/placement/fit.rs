//! The best place for a number of CPUs among those that are free: the fewest nodes, then the
//! fewest caches, then whole cores, then the tightest fit, which keeps large places whole.

use std::cmp::Reverse;

use berth_config::{CpuSet, Numa, Smt};

use super::floor::{Core, Floor};

/// How many combinations of nodes, or of caches, are compared beyond those that differ in only
/// their last member. That is all of them for up to eight.
const COMBINATIONS: usize = 70;

/// What is asked for.
#[derive(Clone, Copy)]
pub struct Order {
    pub count: usize,
    pub smt: Smt,
    pub numa: Numa,
    /// The most CPUs that may be held, idle ones included.
    pub max_held: usize,
}

#[derive(Default)]
pub struct Choice {
    pub held: CpuSet,
    pub idle: CpuSet,
    /// Its nodes and its caches. Taking CPUs away from the free ones never lowers this.
    pub cost: (usize, usize),
}

/// A core of which something is free.
#[derive(Clone, Copy)]
struct Offer<'a> {
    core: &'a Core,
    /// How many CPUs it adds to a reservation.
    gives: usize,
    is_whole: bool,
}

/// The offers of one cache within a node, or of one node.
struct Group<'a> {
    offers: &'a [Offer<'a>],
    room: usize,
    /// The part of the room that is in whole cores.
    whole: usize,
    /// For a node, its caches.
    parts: Vec<Group<'a>>,
}

struct Fitter<'a> {
    order: Order,
    free: &'a CpuSet,
    width: usize,
}

/// `None` if `free` cannot hold the order.
pub fn fit(floor: &Floor, free: &CpuSet, order: Order) -> Option<Choice> {
    let offers: Vec<_> = floor.cores.iter().filter_map(|core| offer(core, free, order)).collect();
    let nodes = offers.chunk_by(|a, b| a.core.node == b.core.node).map(|offers| {
        let caches = offers.chunk_by(|a, b| a.core.cache == b.core.cache);
        Group::new(offers, caches.map(|offers| Group::new(offers, Vec::new())).collect())
    });
    let nodes: Vec<_> = nodes.collect();
    let is_eligible = |node: &&Group<'_>| !order.numa.binds_memory() || node.room >= order.count;
    let nodes: Vec<_> = nodes.iter().filter(is_eligible).collect();
    let fitter = Fitter { order, free, width: floor.width };
    let is_allowed = |choice: &Choice| choice.held.len() <= order.max_held;
    let closest = fitter.closest(&nodes)?;
    Some(closest).filter(is_allowed).or_else(|| fitter.smallest(&nodes).filter(is_allowed))
}

fn offer<'a>(core: &'a Core, free: &CpuSet, order: Order) -> Option<Offer<'a>> {
    let threads = core.threads_in(free).count();
    let is_whole = threads == core.threads.len();
    let gives = match order.smt {
        Smt::Pack => threads,
        Smt::Whole if is_whole => core.usable,
        Smt::Off if is_whole => core.usable.min(1),
        Smt::Whole | Smt::Off => 0,
    };
    (gives > 0).then_some(Offer { core, gives, is_whole })
}

impl<'a> Group<'a> {
    fn new(offers: &'a [Offer<'a>], parts: Vec<Self>) -> Self {
        let room = offers.iter().map(|offer| offer.gives).sum();
        let whole = offers.iter().filter(|offer| offer.is_whole).map(|offer| offer.gives).sum();
        Self { offers, room, whole, parts }
    }
}

impl Fitter<'_> {
    fn closest(&self, nodes: &[&Group<'_>]) -> Option<Choice> {
        let count = self.order.count;
        let mut choice = Choice::default();
        if self.order.numa == Numa::Spread {
            for (node, share) in self.shares(nodes)? {
                self.take_from_caches(&[node], share, &mut choice)?;
            }
            return Some(choice);
        }
        let nodes = fewest(nodes, count, |nodes| {
            let caches = nodes.iter().flat_map(|node| &node.parts);
            (needed(caches.map(|cache| cache.room).collect(), count), self.waste(nodes, count))
        })?;
        choice.cost = (nodes.len(), self.take_from_caches(&nodes, count, &mut choice)?);
        Some(choice)
    }

    /// The choice with the fewest idle siblings, wherever its cores are. It differs from the
    /// closest only where cores have different numbers of threads.
    fn smallest(&self, nodes: &[&Group<'_>]) -> Option<Choice> {
        let count = self.order.count;
        let from = |places: Vec<(Vec<&Group<'_>>, usize)>| {
            let mut choice = Choice { cost: (usize::MAX, usize::MAX), ..Choice::default() };
            for (nodes, count) in places {
                let mut offers: Vec<_> = nodes.iter().flat_map(|node| node.offers).collect();
                offers.sort_by_key(|offer| (offer.core.threads.len() - offer.gives, offer.gives));
                self.take(offers, count, &mut choice);
            }
            choice
        };
        match self.order.numa {
            Numa::Prefer => Some(from(vec![(nodes.to_vec(), count)])),
            Numa::Spread => {
                let shares = self.shares(nodes)?.into_iter();
                Some(from(shares.map(|(node, share)| (vec![node], share)).collect()))
            }
            Numa::Require | Numa::Node(_) => {
                let choices = nodes.iter().map(|&node| from(vec![(vec![node], count)]));
                choices.min_by_key(|choice| choice.held.len())
            }
        }
    }

    /// Deals the CPUs out to the nodes in turn, by whole cores if those are wanted. Nodes with more
    /// room come first, and one that is full is passed over.
    fn shares<'a, 'b>(&self, nodes: &[&'a Group<'b>]) -> Option<Vec<(&'a Group<'b>, usize)>> {
        let step = if self.order.smt == Smt::Whole { self.width } else { 1 };
        let mut shares: Vec<_> = nodes.iter().map(|&node| (node, 0)).collect();
        shares.sort_by_key(|(node, _)| Reverse(node.room));
        let mut left = self.order.count;
        if nodes.iter().map(|node| node.room).sum::<usize>() < left {
            return None;
        }
        while left > 0 {
            for (node, share) in &mut shares {
                let more = step.min(left).min(node.room - *share);
                (*share, left) = (*share + more, left - more);
            }
        }
        shares.retain(|&(_, share)| share > 0);
        Some(shares)
    }

    /// Returns the number of caches that it took.
    fn take_from_caches(
        &self,
        nodes: &[&Group<'_>],
        count: usize,
        choice: &mut Choice,
    ) -> Option<usize> {
        let caches: Vec<_> = nodes.iter().flat_map(|node| &node.parts).collect();
        let caches = fewest(&caches, count, |caches| self.waste(caches, count))?;
        self.take(caches.iter().flat_map(|cache| cache.offers).collect(), count, choice);
        Some(caches.len())
    }

    /// What speaks against taking `count` CPUs from `groups`, the weightiest first: packages, CPUs
    /// outside whole cores, the splitting of another core, and room left over.
    fn waste(&self, groups: &[&Group<'_>], count: usize) -> (u32, usize, bool, usize) {
        let (mut packages, mut room, mut whole) = (0_u128, 0, 0);
        for group in groups {
            packages |= 1 << (group.offers[0].core.package % u128::BITS);
            (room, whole) = (room + group.room, whole + group.whole);
        }
        let odd = if self.order.smt == Smt::Pack { count % self.width } else { 0 };
        let loose = count.saturating_sub(whole).max(odd);
        (packages.count_ones(), loose, loose > room - whole, room)
    }

    /// Takes whole cores while they fit, then threads of cores that are in use, and only then
    /// another core. The offers must be enough.
    fn take(&self, mut offers: Vec<&Offer<'_>>, count: usize, choice: &mut Choice) {
        offers.sort_by_key(|offer| Reverse(offer.gives));
        let (mut held, mut idle, mut left) = (Vec::new(), Vec::new(), count);
        let mut take_from = |offer: &Offer<'_>, left: &mut usize| {
            let used = offer.gives.min(*left);
            *left -= used;
            if self.order.smt == Smt::Pack {
                held.extend(offer.core.threads_in(self.free).take(used));
            } else if used > 0 {
                held.extend(&offer.core.threads);
                idle.extend(&offer.core.threads[used..]);
            }
        };
        offers.retain(|offer| {
            let fits = offer.is_whole && offer.gives <= left;
            if fits {
                take_from(offer, &mut left);
            }
            !fits
        });
        offers.sort_by_key(|offer| (offer.is_whole, offer.gives < left, offer.gives));
        offers.iter().for_each(|offer| take_from(offer, &mut left));
        choice.held = &choice.held | &CpuSet::from_iter(held);
        choice.idle = &choice.idle | &CpuSet::from_iter(idle);
    }
}

/// How few of these rooms hold `count`.
fn needed(mut rooms: Vec<usize>, count: usize) -> Option<usize> {
    rooms.sort_unstable_by_key(|&room| Reverse(room));
    let mut sum = 0;
    let last = rooms.iter().position(|room| {
        sum += room;
        sum >= count
    });
    last.map(|last| last + 1)
}

/// Of the smallest combinations of `groups` that hold `count`, the one of the least `cost`, with
/// its largest member first. Ties go to the lowest numbers.
fn fewest<'a, 'b, K: Ord>(
    groups: &[&'a Group<'b>],
    count: usize,
    cost: impl Fn(&[&Group<'b>]) -> K,
) -> Option<Vec<&'a Group<'b>>> {
    let size = needed(groups.iter().map(|group| group.room).collect(), count)?;
    let mut groups = groups.to_vec();
    groups.sort_by_key(|group| Reverse(group.room));
    let mut picks: Vec<usize> = (0..size).collect();
    let mut best: Option<(K, Vec<_>)> = None;
    for _ in 0..groups.len() + COMBINATIONS {
        let picked: Vec<_> = picks.iter().map(|&at| groups[at]).collect();
        let cost = cost(&picked);
        if best.as_ref().is_none_or(|(least, _)| cost < *least) {
            best = Some((cost, picked));
        }
        if !advance(&mut picks, &groups, count) {
            break;
        }
    }
    best.map(|(_, picked)| picked)
}

/// Moves ascending `picks` on to the next combination that holds `count`, if there is one. The
/// groups are sorted by falling room, so those that follow a pick directly are its best company.
fn advance(picks: &mut [usize], groups: &[&Group<'_>], count: usize) -> bool {
    let mut kept: usize = picks.iter().map(|&at| groups[at].room).sum();
    for place in (0..picks.len()).rev() {
        kept -= groups[picks[place]].room;
        let next = picks[place] + 1..picks[place] + 1 + picks.len() - place;
        if let Some(rest) = groups.get(next.clone())
            && kept + rest.iter().map(|group| group.room).sum::<usize>() >= count
        {
            picks[place..].iter_mut().zip(next).for_each(|(pick, at)| *pick = at);
            return true;
        }
    }
    false
}
