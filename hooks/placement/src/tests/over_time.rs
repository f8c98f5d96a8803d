//! Properties of holds, waits and resizes on generated hosts.

use std::cell::Cell;

use berth_config::CpuSet;
use berth_config::request::{Numa, Reservation, Smt};
use berth_fuzz::check_cases;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::generators::{Host, Step, count_request, host, with_steps};
use super::properties::{increment, subsets};
use crate::*;

fn hosts_with_steps() -> impl Strategy<Value = (Host, Vec<Step>)> {
    let sizes = (3..=11_usize, select(&[1, 2, 2]));
    with_steps(sizes.prop_flat_map(|(size, threads)| host(size, threads, 3)), 4)
}

fn placed(allocation: &Allocation) -> PlacedContainer {
    PlacedContainer { name: "c".to_owned(), placement: allocation.placement.clone() }
}

fn own_cpus(allocation: &Allocation) -> CpuSet {
    &allocation.placement.cpus - &allocation.idle
}

/// Places those of `steps` that fit beside `containers`.
fn fill(host: &Host, containers: &mut Vec<PlacedContainer>, steps: &[Step], held: &[Held]) {
    for Step { request, constraints, .. } in steps {
        let constraints = Constraints { held: held.to_vec(), ..constraints.clone() };
        containers.extend(host.allocate(containers, request, &constraints).as_ref().map(placed));
    }
}

#[test]
fn whatever_is_placed_during_a_hold_its_owner_gets_the_same_cpus_again() {
    let checked = Cell::new(0);
    check_cases(1500, hosts_with_steps(), |(host, steps)| {
        let (mut containers, Step { request, constraints, .. }) = (Vec::new(), &steps[2]);
        fill(&host, &mut containers, &steps[..2], &[]);
        let first = host.allocate(&containers, request, constraints);
        let Some(first) = first.filter(|_| request.reservation.is_some()) else { return };
        // An uneven spread is valid only while some node is full.
        if constraints.numa == Numa::Spread {
            return;
        }
        let held = [Held::new("hold".to_owned(), first.placement.cpus.clone())];
        fill(&host, &mut containers, &steps[3..], &held);
        let constraints = Constraints { keep: own_cpus(&first), ..constraints.clone() };
        assert_eq!(host.allocate(&containers, request, &constraints), Some(first));
        increment(&checked);
    });
    assert!(checked.get() > 200, "{} checked", checked.get());
}

#[test]
fn a_resize_is_valid_keeps_the_most_cpus_and_is_refused_only_if_a_new_container_would_be() {
    let checked = Cell::new(0);
    let options = (select(&[Smt::Pack, Smt::Whole, Smt::Off]), any::<bool>());
    let cases = (hosts_with_steps(), 1..5_u32, 1..6_u32, options);
    check_cases(3000, cases, |((host, steps), from, to, (smt, is_bound))| {
        let numa = if is_bound { Numa::Require } else { Numa::Prefer };
        let plain = Constraints { smt, numa, ..Constraints::default() };
        let Some(old) = host.allocate(&[], &count_request(from), &plain) else { return };
        let mut others = vec![placed(&old)];
        fill(&host, &mut others, &steps[..3], &[]);
        others.remove(0);
        // The neighbours stay off the old CPUs until the resize has ended.
        for other in others.iter_mut().filter(|it| it.placement.class != Class::Reserved) {
            other.placement.cpus = &other.placement.cpus - &old.placement.cpus;
        }
        let (keep, request) = (own_cpus(&old), count_request(to));
        let resized =
            host.allocate(&others, &request, &Constraints { keep: keep.clone(), ..plain.clone() });
        assert!(resized.is_some() || host.allocate(&others, &request, &plain).is_none());
        let Some(resized) = resized else { return };
        let own = own_cpus(&resized);
        assert_eq!(own.len(), to as usize);
        assert_eq!(host.allows(&others, &plain, &own), Some(resized.placement.cpus));
        // Trading one core for one cannot always stay within a limit if the two differ in size.
        let Host { topology: Topology { cores, .. }, settings, .. } = &host;
        let has_limit = settings.max_reserved.or(settings.max_per_container).is_some();
        if smt != Smt::Pack && has_limit && cores.iter().any(|it| it.len() != cores[0].len()) {
            return;
        }
        // A core with a CPU of `isolcpus` stays a last resort, even if it would let it keep more.
        let Topology { online, isolated, .. } = &host.topology;
        let avoided = cores.iter().filter(|core| core.intersects(isolated)).sum();
        let balanced = &(online - &avoided) | &(&keep | &own);
        let valid = subsets(&balanced, own.len())
            .filter(|cpus| host.allows(&others, &plain, cpus).is_some());
        let most = valid.map(|cpus| (&cpus & &keep).len()).max();
        assert_eq!(Some((&own & &keep).len()), most, "from {keep} to {own}: {others:?} {host:?}");
        increment(&checked);
    });
    assert!(checked.get() > 500, "{} checked", checked.get());
}

#[test]
fn a_waiter_that_can_be_served_is_served_whoever_asks_before_it_has_woken() {
    let checked = Cell::new(0);
    let cases = (hosts_with_steps(), any::<Index>(), any::<bool>());
    check_cases(1500, cases, |((host, steps), at, can_wait)| {
        let Host { topology, locality, settings } = &host;
        let mut reserving = steps.iter().filter(|step| step.request.reservation.is_some());
        let waiter = |step: &Step| {
            Waiter::new("w".to_owned(), step.request.clone(), step.constraints.clone())
        };
        let waiters = Vec::from_iter(reserving.by_ref().take(1 + at.index(3)).map(waiter));
        let Some(first) = waiters.first() else { return };
        let was_served = host.allocate(&[], &first.request, &first.constraints).is_some();
        let mut containers = Vec::new();
        for step in reserving {
            let kept =
                kept_for_waiters(topology, locality, settings, &containers, &waiters, can_wait);
            fill(&host, &mut containers, std::slice::from_ref(step), &kept);
        }
        if was_served && first.constraints.numa != Numa::Spread {
            assert!(host.allocate(&containers, &first.request, &first.constraints).is_some());
            increment(&checked);
        } else if can_wait && matches!(first.request.reservation, Some(Reservation::Count(_))) {
            let usable = match first.constraints.numa {
                Numa::Node(node) => locality.cpus_of_nodes(&CpuSet::from_iter([node])),
                _ => topology.online.clone(),
            };
            let is_passed = containers.iter().any(|it| it.placement.cpus.intersects(&usable));
            assert!(was_served || !is_passed, "{containers:?} passed the first waiter");
        }
    });
    assert!(checked.get() > 300, "{} checked", checked.get());
}
