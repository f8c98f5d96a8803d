//! proptest strategies for hosts, and for the containers that come and go on them.

use berth_config::CpuSet;
use berth_config::request::{Numa, Reservation, Smt};
use berth_config::settings::Cores;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::{bool, option};

use crate::{Constraints, CpuRequest, Locality, Topology};

#[derive(Debug, Clone)]
pub struct Host {
    pub topology: Topology,
    pub locality: Locality,
    pub settings: Cores,
}

/// One container is placed, after another has perhaps been removed.
#[derive(Debug, Clone)]
pub struct Step {
    pub remove: Option<Index>,
    pub request: CpuRequest,
    pub constraints: Constraints,
}

/// A host with `size` CPUs. CPU and node numbers have gaps, siblings have any numbers, and a node
/// may have no memory. A cache has up to `max_group` cores, a node as many caches, and a package as
/// many nodes.
pub fn host(size: usize, max_threads: usize, max_group: usize) -> impl Strategy<Value = Host> {
    let numbers = (1..3_u32)
        .prop_flat_map(move |factor| Just(Vec::from_iter(0..size as u32 * factor)).prop_shuffle());
    let threads = prop_oneof![Just(vec![max_threads; size]), vec(1..=max_threads, size)];
    let group_sizes = [(); 3].map(|()| vec(1..=max_group, size));
    let is_isolated = vec(bool::weighted(1.0 / 12.0), size);
    (numbers, threads, group_sizes, is_isolated, 0..6_u32, settings(size, max_threads)).prop_map(
        move |(numbers, threads, group_sizes, is_isolated, without_memory, settings)| {
            let cpus = Vec::from_iter(numbers[..size].iter().map(|&cpu| CpuSet::from_iter([cpu])));
            let mut cores = merge(&cpus, &threads);
            let caches = merge(&cores, &group_sizes[0]);
            let nodes = merge(&caches, &group_sizes[1]);
            let packages = merge(&nodes, &group_sizes[2]);
            cores.sort_by_key(|core| core.iter().next());
            let online = cpus.iter().sum();
            let isolated = subset(&online, &is_isolated);
            let nodes = (0..).step_by(2).zip(nodes).collect();
            let without_memory = CpuSet::from_iter([without_memory]);
            Host {
                topology: Topology { online, isolated, cores },
                locality: Locality {
                    nodes,
                    without_memory,
                    packages,
                    caches,
                    ..Locality::default()
                },
                settings,
            }
        },
    )
}

fn settings(size: usize, max_threads: usize) -> impl Strategy<Value = Cores> {
    // Where cores come in more than two sizes, the fewest idle siblings are not always found. Such
    // a host gets no limits.
    let limit =
        option::weighted(0.25, 1..=size).prop_map(move |it| it.filter(|_| max_threads <= 2));
    (option::of(Just(CpuSet::default())), limit.clone(), limit).prop_map(
        |(system, max_per_container, max_reserved)| {
            let mut settings = Cores::default();
            settings.system = system;
            settings.max_per_container = max_per_container;
            settings.max_reserved = max_reserved;
            settings
        },
    )
}

/// A host and 16 steps on it. About half of them ask for a count, of at most `max_count`.
pub fn with_steps(
    host: impl Strategy<Value = Host>,
    max_count: u32,
) -> impl Strategy<Value = (Host, Vec<Step>)> {
    host.prop_flat_map(move |host| {
        let steps = vec(step(host.topology.online.iter().collect(), max_count), 16);
        (Just(host), steps)
    })
}

fn step(online: Vec<u32>, max_count: u32) -> impl Strategy<Value = Step> {
    let cpus = vec(select(online), 1..4).prop_map(CpuSet::from_iter);
    let request = prop_oneof![
        1 => cpus.clone().prop_map(|cpus| request(Some(Reservation::Exact(cpus)), None)),
        2 => cpus.prop_map(|cpus| request(None, Some(cpus))),
        1 => Just(request(None, None)),
        4 => (1..=max_count).prop_map(count_request),
    ];
    let smt = select(&[Smt::Pack, Smt::Pack, Smt::Whole, Smt::Off]);
    let numa = select(&[Numa::Prefer, Numa::Prefer, Numa::Require, Numa::Node(2), Numa::Spread]);
    (option::weighted(0.25, any::<Index>()), request, smt, numa).prop_map(
        |(remove, request, smt, numa)| {
            let constraints = Constraints { smt, numa, ..Constraints::default() };
            Step { remove, request, constraints }
        },
    )
}

pub fn count_request(count: u32) -> CpuRequest {
    request(Some(Reservation::Count(count.try_into().unwrap())), None)
}

fn request(reservation: Option<Reservation>, pinned: Option<CpuSet>) -> CpuRequest {
    CpuRequest { reservation, pinned, within: CpuSet::every() }
}

/// The CPUs whose position in `cpus` is true in `is_member`.
pub fn subset(cpus: &CpuSet, is_member: &[bool]) -> CpuSet {
    cpus.iter().zip(is_member).filter_map(|(cpu, &is_member)| is_member.then_some(cpu)).collect()
}

/// Merges consecutive `parts` into groups of the given `sizes`, until no part is left.
fn merge(mut parts: &[CpuSet], sizes: &[usize]) -> Vec<CpuSet> {
    let group = |&size: &usize| {
        let (group, rest) = parts.split_at(size.min(parts.len()));
        parts = rest;
        (!group.is_empty()).then(|| group.iter().sum())
    };
    sizes.iter().map_while(group).collect()
}
