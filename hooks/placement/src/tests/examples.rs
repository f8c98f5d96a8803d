//! Placements on small hosts, with the expected CPUs written out.

use berth_config::CpuSet;
use berth_config::request::{Numa, Reservation, Smt};
use berth_config::settings::Cores;

use crate::*;

fn set(list: &str) -> CpuSet {
    list.parse().unwrap()
}

/// `cores` cores of `threads` threads, numbered as on x86: siblings lie `cores` apart.
fn host(cores: u32, threads: u32) -> Topology {
    Topology {
        online: (0..cores * threads).collect(),
        isolated: CpuSet::default(),
        cores: (0..cores).map(|core| (0..threads).map(|n| core + n * cores).collect()).collect(),
    }
}

fn request(reservation: Option<Reservation>, pinned: Option<&str>) -> CpuRequest {
    CpuRequest { reservation, pinned: pinned.map(set), within: CpuSet::every() }
}

fn cores(count: u32) -> CpuRequest {
    request(Some(Reservation::Count(count.try_into().unwrap())), None)
}

fn exactly(list: &str) -> CpuRequest {
    request(Some(Reservation::Exact(set(list))), None)
}

fn container(name: &str, class: Class, cpus: &str) -> PlacedContainer {
    PlacedContainer { name: name.to_owned(), placement: Placement { class, cpus: set(cpus) } }
}

/// Places a container with the default constraints, on a host with one node and one cache.
fn place(
    topology: &Topology,
    settings: &Cores,
    containers: &[PlacedContainer],
    request: &CpuRequest,
) -> Result<Placement, Refusal> {
    let (locality, constraints) = (Locality::default(), Constraints::default());
    Ok(allocate(topology, &locality, settings, containers, request, &constraints)?.placement)
}

/// The CPUs that the container would start on, or the refusal's text.
fn outcome(
    topology: &Topology,
    settings: &Cores,
    containers: &[PlacedContainer],
    request: &CpuRequest,
) -> String {
    match place(topology, settings, containers, request) {
        Ok(placement) => placement.current(&reserved_cpus(containers)).to_string(),
        Err(refusal) => refusal.to_string(),
    }
}

#[test]
fn cores_are_filled_before_another_is_split() {
    let (smt, settings) = (host(4, 2), Cores::default());
    assert_eq!(outcome(&smt, &settings, &[], &cores(2)), "1,5");
    let half = [container("a", Class::Reserved, "2")];
    assert_eq!(outcome(&smt, &settings, &half, &cores(1)), "6");
    assert_eq!(outcome(&smt, &settings, &half, &cores(3)), "1,5-6");
}

#[test]
fn a_refusal_names_what_is_free_and_who_has_reserved_the_rest() {
    let containers = [container("default/db", Class::Reserved, "1-2")];
    assert_eq!(
        outcome(&host(4, 1), &Cores::default(), &containers, &cores(2)),
        "cannot reserve 2 CPUs: too few are free (free: 3; system: 0; CPUs 1-2 are reserved by default/db)"
    );
}

#[test]
fn exact_sets_must_be_online_free_and_not_system_cpus() {
    let containers = [container("db", Class::Reserved, "1")];
    let ask = |list| outcome(&host(4, 1), &Cores::default(), &containers, &exactly(list));
    assert_eq!(ask("2-3"), "2-3");
    assert!(ask("0,2").starts_with("cannot reserve CPUs 0: they are not free"));
    assert!(ask("1-2").starts_with("cannot reserve CPUs 1: they are not free"));
    assert!(ask("3-4").starts_with("CPUs 4 are offline or outside"));
}

#[test]
fn a_reservation_stays_inside_the_specs_cpuset_and_the_parents() {
    let ask = |request| outcome(&host(8, 1), &Cores::default(), &[], &request);
    assert_eq!(ask(CpuRequest { pinned: Some(set("5-7")), ..cores(2) }), "5-6");
    assert_eq!(ask(CpuRequest { within: set("3,7"), ..cores(2) }), "3,7");
}

#[test]
fn no_neighbour_loses_its_last_cpu() {
    let containers = [container("web", Class::Pinned, "1")];
    let ask = |request| outcome(&host(3, 1), &Cores::default(), &containers, &request);
    assert_eq!(ask(cores(1)), "2");
    assert!(ask(cores(2)).contains("would leave container web without a CPU"));
    assert!(ask(exactly("1")).contains("would leave container web without a CPU"));
}

#[test]
fn the_pool_leaves_out_reserved_isolated_and_unshared_system_cpus() {
    let topology = Topology { isolated: set("5"), ..host(6, 1) };
    let containers = [container("db", Class::Reserved, "2")];
    let ask = |settings, pinned| outcome(&topology, &settings, &containers, &request(None, pinned));
    assert_eq!(ask(Cores::default(), None), "0-1,3-4");
    let mut unshared = Cores::default();
    unshared.share_system = false;
    assert_eq!(ask(unshared, None), "1,3-4");
    assert_eq!(ask(Cores::default(), Some("2-3")), "3");
    assert!(ask(Cores::default(), Some("2")).starts_with("no CPU is left"));
}

#[test]
fn the_settings_limit_reservations() {
    let mut settings = Cores::default();
    settings.max_per_container = Some(3);
    settings.max_reserved = Some(4);
    let containers = [container("db", Class::Reserved, "1-2")];
    let ask = |count| outcome(&host(16, 1), &settings, &containers, &cores(count));
    assert_eq!(ask(2), "3-4");
    assert!(ask(3).contains("cores.max_reserved is 4"));
    assert!(ask(4).contains("cores.max_per_container is 3"));
}

/// Two nodes of two caches, each with two cores. Siblings are adjacent: 0-1 is the system's core.
fn two_nodes() -> (Topology, Locality) {
    let runs = |size: u32| (0..16).step_by(size as usize).map(move |at| (at..at + size).collect());
    let topology = Topology { cores: runs(2).collect(), ..host(16, 1) };
    let nodes = (0..).zip(runs(8)).collect();
    (topology, Locality { nodes, caches: runs(4).collect(), ..Locality::default() })
}

/// The CPUs that the container runs on, its idle ones and its node, or the refusal's text.
fn constrained_outcome(
    (topology, locality): &(Topology, Locality),
    reserved: &str,
    request: &CpuRequest,
    constraints: Constraints,
) -> String {
    let containers = [container("db", Class::Reserved, reserved)];
    match allocate(topology, locality, &Cores::default(), &containers, request, &constraints) {
        Ok(Allocation { placement, idle, node }) => {
            let mut text = (&placement.cpus - &idle).to_string();
            text.extend((!idle.is_empty()).then(|| format!(" idle {idle}")));
            text.extend(node.map(|node| format!(" node {node}")));
            text
        }
        Err(refusal) => refusal.to_string(),
    }
}

fn with(smt: Smt, numa: Numa) -> Constraints {
    Constraints { smt, numa, ..Constraints::default() }
}

#[test]
fn the_fewest_nodes_and_caches_come_first_and_then_the_tightest_fit() {
    let ask = |reserved, count| {
        constrained_outcome(&two_nodes(), reserved, &cores(count), Constraints::default())
    };
    assert_eq!(ask("", 2), "2-3", "beside the system's core, which keeps three caches whole");
    assert_eq!(ask("", 4), "4-7", "one cache");
    assert_eq!(ask("", 7), "8-14", "one node");
    assert_eq!(ask("4-5", 4), "8-11", "one cache, rather than the tighter node");
    assert_eq!(ask("3-4,6", 2), "8-9", "a whole core, rather than the tighter fit");
    assert_eq!(ask("12", 1), "13", "no core is split while a used one has a free thread");
    assert_eq!(ask("", 12), "4-15", "three caches");
}

#[test]
fn nodes_of_one_package_go_together() {
    let (topology, mut locality) = two_nodes();
    locality.packages = locality.nodes.values().cloned().collect();
    locality.nodes = (0..).zip(locality.caches.clone()).collect();
    assert_eq!(
        constrained_outcome(&(topology, locality), "2-3", &cores(8), Constraints::default()),
        "8-15"
    );
}

#[test]
fn siblings_that_are_kept_idle_are_reserved() {
    let ask = |reserved, request, smt| {
        constrained_outcome(&two_nodes(), reserved, &request, with(smt, Numa::Prefer))
    };
    assert_eq!(ask("", cores(3), Smt::Whole), "4-6 idle 7");
    assert_eq!(ask("2", cores(1), Smt::Whole), "4 idle 5");
    assert_eq!(ask("", cores(2), Smt::Off), "4,6 idle 5,7");
    assert_eq!(ask("", exactly("3,8"), Smt::Off), "3,8 idle 2,9");
    assert!(ask("", exactly("2-3"), Smt::Off).contains("CPUs 2-3 are siblings"));
    assert!(ask("2", exactly("3"), Smt::Whole).contains("needs the sibling CPUs 2 too"));
    assert!(ask("", cores(8), Smt::Off).contains("8 CPUs on a core each: too few are free"));
}

#[test]
fn idle_siblings_count_against_a_pods_request() {
    let constraints = Constraints { requested: Some(2), ..with(Smt::Off, Numa::Prefer) };
    assert_eq!(constrained_outcome(&two_nodes(), "", &cores(1), constraints.clone()), "2 idle 3");
    for reserved in ["", "2-15"] {
        let refusal = constrained_outcome(&two_nodes(), reserved, &cores(2), constraints.clone());
        assert!(refusal.starts_with("cannot reserve 4 CPUs: the container's CPU request"));
    }
}

#[test]
fn nodes_can_be_required_named_or_spread_over() {
    let ask =
        |request, numa| constrained_outcome(&two_nodes(), "", &request, with(Smt::Pack, numa));
    assert_eq!(ask(cores(8), Numa::Require), "8-15 node 1");
    assert!(ask(cores(9), Numa::Require).contains("9 CPUs on one NUMA node"));
    assert_eq!(ask(cores(2), Numa::Node(1)), "8-9 node 1");
    assert!(
        ask(cores(2), Numa::Node(2)).starts_with("NUMA node 2 has no CPUs; those that do are 0-1")
    );
    assert_eq!(ask(cores(5), Numa::Spread), "2-3,8-10");
    assert_eq!(ask(exactly("2,4"), Numa::Require), "2,4 node 0");
    assert!(ask(exactly("7-8"), Numa::Require).contains("on NUMA nodes 0-1"));
    assert!(ask(exactly("7"), Numa::Node(1)).contains("on NUMA nodes 0,"));
    assert_eq!(ask(exactly("7-8"), Numa::Spread), "7-8");
    assert!(ask(exactly("6-7"), Numa::Spread).contains("not even"));
}

#[test]
fn memory_is_bound_only_to_a_node_that_has_memory_and_is_allowed() {
    let mut host = two_nodes();
    let only_1 = Constraints { mems: Some(set("1")), ..with(Smt::Pack, Numa::Require) };
    assert_eq!(constrained_outcome(&host, "", &cores(1), only_1), "8 node 1");
    host.1.without_memory = set("0");
    let ask = |numa| constrained_outcome(&host, "", &cores(1), with(Smt::Pack, numa));
    assert_eq!([ask(Numa::Prefer), ask(Numa::Require)], ["2", "8 node 1"]);
    assert!(ask(Numa::Node(0)).starts_with("NUMA node 0 has no memory"));
}

#[test]
fn isolated_cpus_are_a_last_resort() {
    let topology = Topology { isolated: set("1"), ..host(4, 1) };
    let ask = |request| outcome(&topology, &Cores::default(), &[], &request);
    assert_eq!([ask(cores(2)), ask(cores(3)), ask(exactly("1"))], ["2-3", "1-3", "1"]);
}

#[test]
fn only_another_reservation_blocks_an_adopted_one() {
    let mut settings = Cores::default();
    settings.max_per_container = Some(1);
    let containers = [container("web", Class::Pinned, "1"), container("db", Class::Reserved, "3")];
    let adopted = Constraints { is_adopted: true, ..Constraints::default() };
    let adopt = |list| {
        allocate(
            &host(4, 1),
            &Locality::default(),
            &settings,
            &containers,
            &exactly(list),
            &adopted,
        )
    };
    assert_eq!(adopt("0-1").unwrap().placement.cpus, set("0-1"));
    assert_eq!(adopt("2-3").unwrap_err().reason, Reason::NotFree { cpus: set("3") });
}

#[test]
fn a_refusal_says_that_a_reserved_cpu_is_offline() {
    let containers = [container("db", Class::Reserved, "1-2")];
    let refusal = outcome(&host(2, 1), &Cores::default(), &containers, &cores(1));
    assert!(refusal.ends_with("CPUs 1-2 are reserved by db, with 2 offline)"), "{refusal}");
}

#[test]
fn many_pinned_pairs_are_searched_to_the_end() {
    let pair = |n: u32| container("web", Class::Pinned, &format!("{},{}", 2 * n + 1, 2 * n + 2));
    let containers: Vec<_> = (0..200).map(pair).collect();
    let ask = |count| place(&host(401, 1), &Cores::default(), &containers, &cores(count));
    assert_eq!(ask(200).unwrap().cpus.len(), 200);
    assert!(matches!(ask(201).unwrap_err().reason, Reason::TakesLastCpu { .. }));
}
