//! Seeded runs on made-up machines, checked against trying every subset.

use fastrand::Rng;

use super::tests::{cores, demand, tenant};
use super::*;

struct Machine {
    topology: Topology,
    locality: Locality,
    policy: Cores,
}

impl Machine {
    /// CPU and node numbers have gaps and siblings lie anywhere. Some nodes have no memory.
    fn made_up(rng: &mut Rng, size: usize, max_width: usize, per_group: usize) -> Self {
        let mut ids: Vec<u32> = (0..(size * rng.usize(1..3)) as u32).collect();
        rng.shuffle(&mut ids);
        ids.truncate(size);
        let online: CpuSet = ids.iter().copied().collect();
        let is_uniform = rng.bool();
        let mut cores = Vec::new();
        while !ids.is_empty() {
            let width = if is_uniform { max_width } else { rng.usize(1..=max_width) };
            cores.push(CpuSet::from_iter(ids.split_off(ids.len().saturating_sub(width))));
        }
        let mut group = |parts: &[CpuSet]| {
            let (mut groups, mut rest) = (Vec::<CpuSet>::new(), parts);
            while !rest.is_empty() {
                let (group, others) = rest.split_at(rng.usize(1..=per_group).min(rest.len()));
                groups.push(group.iter().sum());
                rest = others;
            }
            groups
        };
        let caches = group(&cores);
        let nodes = group(&caches);
        let packages = group(&nodes);
        cores.sort_by_key(|core| core.iter().next());
        let nodes = (0..).step_by(2).zip(nodes).collect();
        let without_memory = CpuSet::from_iter([rng.u32(0..6)]);
        let isolated = online.iter().filter(|_| rng.u8(0..12) == 0).collect();
        // Where cores have more than two widths, the fewest idle siblings are not always found.
        let mut limit = || (max_width <= 2 && rng.u8(0..4) == 0).then(|| rng.usize(1..=size));
        let (max_per_container, max_reserved) = (limit(), limit());
        let system = rng.bool().then(CpuSet::default);
        Self {
            topology: Topology { online, isolated, cores },
            locality: Locality { nodes, without_memory, packages, caches },
            policy: Cores { system, max_per_container, max_reserved, ..Cores::default() },
        }
    }

    fn nodes_of(&self, cpus: &CpuSet) -> Vec<u32> {
        let nodes = self.locality.nodes.iter().filter(|(_, own)| own.intersects(cpus));
        nodes.map(|(&node, _)| node).collect()
    }

    fn cost(&self, cpus: &CpuSet) -> (usize, usize) {
        let caches = self.locality.caches.iter().filter(|cache| cache.intersects(cpus));
        (self.nodes_of(cpus).len(), caches.count())
    }

    /// What running on `cpus` would hold, if the rules allow it.
    fn allows(&self, tenants: &[Tenant], wish: &Conditions, cpus: &CpuSet) -> Option<CpuSet> {
        let cores = || self.topology.cores.iter().filter(|core| core.intersects(cpus));
        let held = if wish.smt == Smt::Pack { cpus.clone() } else { cores().sum() };
        let (taken, nodes) = (reserved(tenants), self.nodes_of(cpus));
        let closed = &taken | &system(&self.topology, &self.policy);
        let is_bindable = nodes.len() == 1 && !self.locality.without_memory.contains(nodes[0]);
        let rules = [
            held.is_subset(&(&self.topology.online - &closed)),
            wish.smt != Smt::Off || cores().count() == cpus.len(),
            !wish.numa.binds_memory() || is_bindable,
            !matches!(wish.numa, Numa::Node(node) if nodes != [node]),
            self.policy.max_per_container.is_none_or(|max| held.len() <= max),
            self.policy.max_reserved.is_none_or(|max| held.len() + taken.len() <= max),
            tenants.iter().all(|other| !other.placement.current(&(&taken | &held)).is_empty()),
        ];
        rules.iter().all(|&holds| holds).then_some(held)
    }

    /// Lets containers come and go, and shows `check` the outcome of each request for a count.
    fn live(
        &self,
        rng: &mut Rng,
        most: u32,
        mut check: impl FnMut(&[Tenant], usize, &Conditions, Option<&CpuSet>),
    ) {
        let Self { topology, locality, policy } = self;
        let online: Vec<u32> = topology.online.iter().collect();
        let mut tenants: Vec<Tenant> = Vec::new();
        for _ in 0..16 {
            if !tenants.is_empty() && rng.u8(0..4) == 0 {
                tenants.remove(rng.usize(0..tenants.len()));
            }
            let some: CpuSet =
                (0..rng.u8(1..4)).map(|_| online[rng.usize(..online.len())]).collect();
            let demand = match rng.u8(0..8) {
                0 => demand(Some(Reservation::Exact(some)), None),
                1 | 2 => demand(None, Some(&some.to_string())),
                3 => demand(None, None),
                _ => cores(rng.u32(1..=most)),
            };
            let smt = [Smt::Pack, Smt::Pack, Smt::Whole, Smt::Off][rng.usize(..4)];
            let numa = [Numa::Prefer, Numa::Prefer, Numa::Require, Numa::Node(2), Numa::Spread];
            let wish = Conditions { smt, numa: numa[rng.usize(..5)], ..Conditions::default() };
            let granted = grant(topology, locality, policy, &tenants, &demand, &wish).ok();
            let cpus = granted.as_ref().map(|grant| &grant.placement.cpus - &grant.idle);
            if let (Some(reservation), Some((grant, cpus))) =
                (&demand.reservation, granted.as_ref().zip(cpus.as_ref()))
            {
                assert_eq!(cpus.len(), reservation.count());
                assert_eq!(self.allows(&tenants, &wish, cpus), Some(grant.placement.cpus.clone()));
                assert_eq!(grant.node, wish.numa.binds_memory().then(|| self.nodes_of(cpus)[0]));
            }
            if let Some(Reservation::Count(count)) = demand.reservation {
                check(&tenants, count.get() as usize, &wish, cpus.as_ref());
            }
            tenants.extend(granted.map(|Grant { placement, .. }| {
                tenant("c", placement.class, &placement.cpus.to_string())
            }));
        }
    }
}

#[test]
fn a_choice_is_valid_and_the_closest_and_a_refusal_means_that_none_exists() {
    let mut rng = Rng::with_seed(7);
    let (mut granted, mut refused) = (0, 0);
    for round in 0..700 {
        let machine = Machine::made_up(&mut rng, 1 + round % 11, [1, 2, 2, 4][round % 4], 3);
        let online: Vec<u32> = machine.topology.online.iter().collect();
        let has_limits = machine.policy.max_per_container.or(machine.policy.max_reserved).is_some();
        machine.live(&mut rng, 5, |tenants, count, wish, chosen| {
            let masks = (0_u32..1 << online.len()).filter(|mask| mask.count_ones() == count as u32);
            let members = |mask: u32| (0..online.len()).filter(move |bit| mask >> bit & 1 == 1);
            let sets = masks.map(|mask| members(mask).map(|bit| online[bit]).collect::<CpuSet>());
            let valid: Vec<_> =
                sets.filter_map(|cpus| machine.allows(tenants, wish, &cpus)).collect();
            let case = || format!("round {round}: {count} CPUs, {wish:?}, beside {tenants:?}");
            // How the siblings of an even spread add up depends on how it is dealt.
            let is_open = wish.numa == Numa::Spread && wish.smt != Smt::Pack && has_limits;
            assert!(is_open || chosen.is_some() != valid.is_empty(), "{}: {valid:?}", case());
            let Some(chosen) = chosen else { return refused += 1 };
            granted += 1;
            let is_balanced = |held: &&CpuSet| !held.intersects(&machine.topology.isolated);
            let least = valid.iter().filter(is_balanced).map(|held| machine.cost(held)).min();
            let least = least.or_else(|| valid.iter().map(|held| machine.cost(held)).min());
            if wish.numa != Numa::Spread && (wish.smt == Smt::Pack || !has_limits) {
                assert_eq!(Some(machine.cost(chosen)), least, "{}: {chosen}", case());
            }
        });
    }
    assert!(granted > 700 && refused > 700, "{granted} granted, {refused} refused");
}

#[test]
fn inside_a_cpuset_a_count_is_refused_only_if_no_list_of_as_many_would_be_granted() {
    let (mut rng, mut granted) = (Rng::with_seed(10), 0);
    for round in 0..1500 {
        let machine = Machine::made_up(&mut rng, 2 + round % 8, 2, 3);
        let Machine { topology, locality, policy } = &machine;
        let bound = Vec::from_iter(topology.online.iter().filter(|_| rng.bool()));
        let (count, smt) = (rng.u32(1..4), [Smt::Whole, Smt::Off][round % 2]);
        let (wish, pinned) =
            (Conditions { smt, ..Conditions::default() }, CpuSet::from_iter(bound.clone()));
        let demand = Demand { pinned: Some(pinned.clone()), ..cores(count) };
        let exists =
            (0_u32..1 << bound.len()).filter(|mask| mask.count_ones() == count).any(|mask| {
                let members = bound.iter().enumerate().filter(|(bit, _)| mask >> bit & 1 == 1);
                machine.allows(&[], &wish, &members.map(|(_, &cpu)| cpu).collect()).is_some()
            });
        let Ok(Grant { placement, idle, .. }) =
            grant(topology, locality, policy, &[], &demand, &wish)
        else {
            assert!(!exists, "round {round}: {count} of {pinned}, {smt}");
            continue;
        };
        let own = &placement.cpus - &idle;
        assert!(own.is_subset(&pinned) && own.len() == count as usize, "round {round}: {own}");
        assert_eq!(machine.allows(&[], &wish, &own), Some(placement.cpus));
        granted += 1;
    }
    assert!(granted > 300, "{granted} granted");
}

#[test]
fn a_machine_of_2048_cpus_books_none_twice_and_refuses_only_when_full() {
    let mut rng = Rng::with_seed(8);
    let mut granted = 0;
    for round in 0..8 {
        let mut machine = Machine::made_up(&mut rng, 2048, [2, 8][round % 2], 12);
        machine.policy = Cores::default();
        machine.live(&mut rng, 500, |tenants, count, wish, chosen| {
            granted += usize::from(chosen.is_some());
            if wish.smt == Smt::Pack && !wish.numa.binds_memory() && chosen.is_none() {
                let closed = reserved(tenants).len() + machine.topology.default_system().len();
                // Each neighbour keeps at most one CPU.
                assert!(count + closed + tenants.len() > 2048, "round {round}");
            }
        });
    }
    assert!(granted > 20, "only {granted} reservations were exercised");
}

#[test]
fn a_spread_is_as_even_as_the_free_cpus_allow() {
    let mut rng = Rng::with_seed(9);
    let mut checked = 0;
    for _ in 0..200 {
        let mut machine = Machine::made_up(&mut rng, 32, 2, 3);
        machine.topology.isolated = CpuSet::default();
        let Machine { topology, locality, policy } = &machine;
        let wish = Conditions { numa: Numa::Spread, ..Conditions::default() };
        let Ok(grant) = grant(topology, locality, policy, &[], &cores(rng.u32(1..30)), &wish)
        else {
            continue;
        };
        let cpus = &grant.placement.cpus;
        let left = &(&topology.online - &system(topology, policy)) - cpus;
        let most = locality.nodes.values().map(|own| (own & cpus).len()).max().unwrap();
        for own in locality.nodes.values() {
            assert!((own & cpus).len() + 1 >= most || !own.intersects(&left), "{cpus}");
        }
        checked += 1;
    }
    assert!(checked > 100);
}
