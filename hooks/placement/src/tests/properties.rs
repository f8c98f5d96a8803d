//! Properties of placements on generated hosts. Small ones are compared with an exhaustive search.

use std::cell::Cell;

use berth_config::CpuSet;
use berth_config::request::{Numa, Reservation, Smt};
use berth_config::settings::Cores;
use berth_fuzz::check_cases;
use proptest::prelude::*;
use proptest::sample::select;

use super::generators::{Host, Step, count_request, host, subset, with_steps};
use crate::*;

impl Host {
    pub fn allocate(
        &self,
        containers: &[PlacedContainer],
        request: &CpuRequest,
        constraints: &Constraints,
    ) -> Option<Allocation> {
        allocate(&self.topology, &self.locality, &self.settings, containers, request, constraints)
            .ok()
    }

    fn nodes_of(&self, cpus: &CpuSet) -> Vec<u32> {
        let nodes = self.locality.nodes.iter().filter(|(_, own)| own.intersects(cpus));
        nodes.map(|(&node, _)| node).collect()
    }

    fn cost(&self, cpus: &CpuSet) -> (usize, usize) {
        let caches = self.locality.caches.iter().filter(|cache| cache.intersects(cpus));
        (self.nodes_of(cpus).len(), caches.count())
    }

    /// The CPUs to reserve in order to run on `cpus`, if the rules allow it.
    pub fn allows(
        &self,
        containers: &[PlacedContainer],
        constraints: &Constraints,
        cpus: &CpuSet,
    ) -> Option<CpuSet> {
        let cores = || self.topology.cores.iter().filter(|core| core.intersects(cpus));
        let to_reserve = if constraints.smt == Smt::Pack { cpus.clone() } else { cores().sum() };
        let (reserved, nodes) = (reserved_cpus(containers), self.nodes_of(cpus));
        let unavailable = &reserved | &system_cpus(&self.topology, &self.settings);
        let is_bindable = nodes.len() == 1 && !self.locality.without_memory.contains(nodes[0]);
        let rules = [
            to_reserve.is_subset(&(&self.topology.online - &unavailable)),
            constraints.smt != Smt::Off || cores().count() == cpus.len(),
            !constraints.numa.binds_memory() || is_bindable,
            !matches!(constraints.numa, Numa::Node(node) if nodes != [node]),
            self.settings.max_per_container.is_none_or(|max| to_reserve.len() <= max),
            self.settings.max_reserved.is_none_or(|max| to_reserve.len() + reserved.len() <= max),
            containers
                .iter()
                .all(|other| !other.placement.current(&(&reserved | &to_reserve)).is_empty()),
        ];
        rules.iter().all(|&holds| holds).then_some(to_reserve)
    }

    /// Runs `steps`, and asserts that every reservation follows the rules. For each request for a
    /// count, calls `check` with the CPUs on which the container would run.
    fn run(
        &self,
        steps: Vec<Step>,
        check: impl Fn(&[PlacedContainer], usize, &Constraints, Option<&CpuSet>),
    ) {
        let mut containers: Vec<PlacedContainer> = Vec::new();
        for Step { remove, request, constraints } in steps {
            if let Some(index) = remove.filter(|_| !containers.is_empty()) {
                containers.remove(index.index(containers.len()));
            }
            let allocation = self.allocate(&containers, &request, &constraints);
            let cpus = allocation.as_ref().map(|it| &it.placement.cpus - &it.idle);
            if let (Some(reservation), Some(allocation), Some(cpus)) =
                (&request.reservation, &allocation, &cpus)
            {
                assert_eq!(cpus.len(), reservation.count());
                let expected = self.allows(&containers, &constraints, cpus);
                assert_eq!(expected.as_ref(), Some(&allocation.placement.cpus));
                let node = constraints.numa.binds_memory().then(|| self.nodes_of(cpus)[0]);
                assert_eq!(allocation.node, node);
            }
            if let Some(Reservation::Count(count)) = request.reservation {
                check(&containers, count.get() as usize, &constraints, cpus.as_ref());
            }
            containers.extend(
                allocation
                    .map(|it| PlacedContainer { name: "c".to_owned(), placement: it.placement }),
            );
        }
    }
}

/// Every subset of `cpus` that has `count` members.
pub fn subsets(cpus: &CpuSet, count: usize) -> impl Iterator<Item = CpuSet> {
    let masks = (0_u32..1 << cpus.len()).filter(move |mask| mask.count_ones() as usize == count);
    masks.map(|mask| {
        cpus.iter().zip(0..).filter(|(_, bit)| mask >> bit & 1 == 1).map(|(cpu, _)| cpu).collect()
    })
}

pub fn increment(counter: &Cell<u32>) {
    counter.set(counter.get() + 1);
}

#[test]
fn a_choice_is_valid_and_the_closest_and_a_refusal_means_that_none_exists() {
    let (granted, refused) = (Cell::new(0), Cell::new(0));
    let hosts = (1..=11_usize, select(&[1, 2, 2, 4]))
        .prop_flat_map(|(size, threads)| host(size, threads, 3));
    check_cases(700, with_steps(hosts, 5), |(host, steps)| {
        let has_limits = host.settings.max_per_container.or(host.settings.max_reserved).is_some();
        host.run(steps, |containers, count, constraints, chosen| {
            let Constraints { smt, numa, .. } = *constraints;
            let sets = subsets(&host.topology.online, count);
            let valid: Vec<_> =
                sets.filter_map(|cpus| host.allows(containers, constraints, &cpus)).collect();
            let case = || format!("{count} CPUs, {constraints:?}, beside {containers:?}");
            // The number of idle siblings, which a limit counts, depends on each node's share.
            let may_differ = numa == Numa::Spread && smt != Smt::Pack && has_limits;
            assert!(may_differ || chosen.is_some() != valid.is_empty(), "{}: {valid:?}", case());
            let Some(chosen) = chosen else { return increment(&refused) };
            increment(&granted);
            let is_balanced = |cpus: &&CpuSet| !cpus.intersects(&host.topology.isolated);
            let least = valid.iter().filter(is_balanced).map(|cpus| host.cost(cpus)).min();
            let least = least.or_else(|| valid.iter().map(|cpus| host.cost(cpus)).min());
            if numa != Numa::Spread && (smt == Smt::Pack || !has_limits) {
                assert_eq!(Some(host.cost(chosen)), least, "{}: {chosen}", case());
            }
        });
    });
    let (granted, refused) = (granted.get(), refused.get());
    assert!(granted > 700 && refused > 700, "{granted} granted, {refused} refused");
}

#[test]
fn inside_a_cpuset_a_count_is_refused_only_if_no_list_of_as_many_would_be_granted() {
    let granted = Cell::new(0);
    let hosts = (2..=9_usize).prop_flat_map(|size| host(size, 2, 3));
    let cases = (hosts, any::<[bool; 9]>(), 1..4_u32, select(&[Smt::Whole, Smt::Off]));
    check_cases(1500, cases, |(host, is_pinned, count, smt)| {
        let pinned = subset(&host.topology.online, &is_pinned);
        let request = CpuRequest { pinned: Some(pinned.clone()), ..count_request(count) };
        let constraints = Constraints { smt, ..Constraints::default() };
        let allows = |cpus: &CpuSet| host.allows(&[], &constraints, cpus);
        let Some(Allocation { placement, idle, .. }) = host.allocate(&[], &request, &constraints)
        else {
            return assert_eq!(subsets(&pinned, count as usize).find_map(|it| allows(&it)), None);
        };
        let own = &placement.cpus - &idle;
        assert!(own.is_subset(&pinned) && own.len() == count as usize, "{own}");
        assert_eq!(allows(&own), Some(placement.cpus));
        increment(&granted);
    });
    assert!(granted.get() > 300, "{} granted", granted.get());
}

#[test]
fn a_host_of_2048_cpus_reserves_none_twice_and_refuses_only_when_full() {
    let granted = Cell::new(0);
    for threads in [2, 8] {
        let hosts =
            host(2048, threads, 12).prop_map(|host| Host { settings: Cores::default(), ..host });
        check_cases(4, with_steps(hosts, 500), |(host, steps)| {
            host.run(steps, |containers, count, constraints, chosen| {
                if chosen.is_some() {
                    increment(&granted);
                } else if constraints.smt == Smt::Pack && !constraints.numa.binds_memory() {
                    let system = host.topology.default_system();
                    let unavailable = reserved_cpus(containers).len() + system.len();
                    // Each neighbour keeps at most one CPU.
                    assert!(count + unavailable + containers.len() > 2048);
                }
            });
        });
    }
    assert!(granted.get() > 20, "only {} reservations were exercised", granted.get());
}

#[test]
fn a_spread_is_as_even_as_the_free_cpus_allow() {
    let checked = Cell::new(0);
    check_cases(200, (host(32, 2, 3), 1..30_u32), |(mut host, count)| {
        host.topology.isolated = CpuSet::default();
        let constraints = Constraints { numa: Numa::Spread, ..Constraints::default() };
        let Some(allocation) = host.allocate(&[], &count_request(count), &constraints) else {
            return;
        };
        let (cpus, nodes) = (&allocation.placement.cpus, host.locality.nodes.values());
        let free = &(&host.topology.online - &system_cpus(&host.topology, &host.settings)) - cpus;
        let largest_share = nodes.clone().map(|node| (node & cpus).len()).max().unwrap();
        for node in nodes {
            assert!((node & cpus).len() + 1 >= largest_share || !node.intersects(&free), "{cpus}");
        }
        increment(&checked);
    });
    assert!(checked.get() > 100, "{} checked", checked.get());
}
