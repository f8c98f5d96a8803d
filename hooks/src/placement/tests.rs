use super::*;

pub(super) fn set(list: &str) -> CpuSet {
    list.parse().unwrap()
}

/// `cores` cores of `threads` threads, numbered as on x86: siblings lie `cores` apart.
fn machine(cores: u32, threads: u32) -> Topology {
    Topology {
        online: (0..cores * threads).collect(),
        isolated: CpuSet::default(),
        cores: (0..cores).map(|core| (0..threads).map(|n| core + n * cores).collect()).collect(),
    }
}

pub(super) fn demand(reservation: Option<Reservation>, pinned: Option<&str>) -> Demand {
    Demand { reservation, pinned: pinned.map(set), within: CpuSet::every() }
}

pub(super) fn cores(count: u32) -> Demand {
    demand(Some(Reservation::Count(count.try_into().unwrap())), None)
}

fn exactly(list: &str) -> Demand {
    demand(Some(Reservation::Exact(set(list))), None)
}

pub(super) fn tenant(name: &str, class: Class, cpus: &str) -> Tenant {
    Tenant { name: name.to_owned(), placement: Placement { class, cpus: set(cpus) } }
}

/// The CPUs that the container would start on, or the refusal's text.
fn outcome(topology: &Topology, policy: &Cores, tenants: &[Tenant], demand: &Demand) -> String {
    match place(topology, policy, tenants, demand) {
        Ok(placement) => placement.current(&reserved(tenants)).to_string(),
        Err(refusal) => refusal.to_string(),
    }
}

#[test]
fn cores_are_filled_before_another_is_split() {
    let (smt, policy) = (machine(4, 2), Cores::default());
    assert_eq!(outcome(&smt, &policy, &[], &cores(2)), "1,5");
    let half = [tenant("a", Class::Reserved, "2")];
    assert_eq!(outcome(&smt, &policy, &half, &cores(1)), "6");
    assert_eq!(outcome(&smt, &policy, &half, &cores(3)), "1,5-6");
}

#[test]
fn a_refusal_names_what_is_free_and_who_holds_the_rest() {
    let tenants = [tenant("default/db", Class::Reserved, "1-2")];
    assert_eq!(
        outcome(&machine(4, 1), &Cores::default(), &tenants, &cores(2)),
        "cannot reserve 2 CPUs: too few are free (free: 3; system: 0; default/db holds 1-2)"
    );
}

#[test]
fn exact_sets_must_be_online_free_and_not_the_systems() {
    let tenants = [tenant("db", Class::Reserved, "1")];
    let ask = |list| outcome(&machine(4, 1), &Cores::default(), &tenants, &exactly(list));
    assert_eq!(ask("2-3"), "2-3");
    assert!(ask("0,2").starts_with("cannot reserve CPUs 0: they are not free"));
    assert!(ask("1-2").starts_with("cannot reserve CPUs 1: they are not free"));
    assert!(ask("3-4").starts_with("CPUs 4 are offline or outside"));
}

#[test]
fn a_reservation_stays_inside_the_specs_cpuset_and_the_parents() {
    let ask = |demand| outcome(&machine(8, 1), &Cores::default(), &[], &demand);
    assert_eq!(ask(Demand { pinned: Some(set("5-7")), ..cores(2) }), "5-6");
    assert_eq!(ask(Demand { within: set("3,7"), ..cores(2) }), "3,7");
}

#[test]
fn no_neighbour_loses_its_last_cpu() {
    let tenants = [tenant("web", Class::Pinned, "1")];
    let ask = |demand| outcome(&machine(3, 1), &Cores::default(), &tenants, &demand);
    assert_eq!(ask(cores(1)), "2");
    assert!(ask(cores(2)).contains("would leave container web without a CPU"));
    assert!(ask(exactly("1")).contains("would leave container web without a CPU"));
}

#[test]
fn the_pool_leaves_out_reserved_isolated_and_unshared_system_cpus() {
    let topology = Topology { isolated: set("5"), ..machine(6, 1) };
    let tenants = [tenant("db", Class::Reserved, "2")];
    let ask = |policy, pinned| outcome(&topology, &policy, &tenants, &demand(None, pinned));
    assert_eq!(ask(Cores::default(), None), "0-1,3-4");
    assert_eq!(ask(Cores { share_system: false, ..Cores::default() }, None), "1,3-4");
    assert_eq!(ask(Cores::default(), Some("2-3")), "3");
    assert!(ask(Cores::default(), Some("2")).starts_with("no CPU is left"));
}

#[test]
fn the_settings_bound_reservations() {
    let policy = Cores { max_per_container: Some(3), max_reserved: Some(4), ..Cores::default() };
    let tenants = [tenant("db", Class::Reserved, "1-2")];
    let ask = |count| outcome(&machine(16, 1), &policy, &tenants, &cores(count));
    assert_eq!(ask(2), "3-4");
    assert!(ask(3).contains("cores.max_reserved is 4"));
    assert!(ask(4).contains("cores.max_per_container is 3"));
}

/// Two nodes of two caches, each with two cores. Siblings are neighbours: 0-1 is the system's core.
fn two_nodes() -> (Topology, Locality) {
    let runs = |size: u32| (0..16).step_by(size as usize).map(move |at| (at..at + size).collect());
    let topology = Topology { cores: runs(2).collect(), ..machine(16, 1) };
    let nodes = (0..).zip(runs(8)).collect();
    (topology, Locality { nodes, caches: runs(4).collect(), ..Locality::default() })
}

/// The CPUs that the container runs on, its idle ones and its node, or the refusal's text.
fn shaped(
    (topology, locality): &(Topology, Locality),
    taken: &str,
    demand: &Demand,
    conditions: Conditions,
) -> String {
    let tenants = [tenant("db", Class::Reserved, taken)];
    match grant(topology, locality, &Cores::default(), &tenants, demand, &conditions) {
        Ok(Grant { placement, idle, node }) => {
            let mut text = (&placement.cpus - &idle).to_string();
            text.extend((!idle.is_empty()).then(|| format!(" idle {idle}")));
            text.extend(node.map(|node| format!(" node {node}")));
            text
        }
        Err(refusal) => refusal.to_string(),
    }
}

fn with(smt: Smt, numa: Numa) -> Conditions {
    Conditions { smt, numa, ..Conditions::default() }
}

#[test]
fn the_tightest_of_the_closest_places_is_taken() {
    let ask = |taken, count| shaped(&two_nodes(), taken, &cores(count), Conditions::default());
    assert_eq!(ask("", 2), "2-3", "beside the system's core, which keeps three caches whole");
    assert_eq!(ask("", 4), "4-7", "one cache");
    assert_eq!(ask("", 7), "8-14", "one node");
    assert_eq!(ask("4-5", 4), "8-11", "one cache, rather than the tighter node");
    assert_eq!(ask("3-4,6", 2), "8-9", "a whole core, rather than the tighter fit");
    assert_eq!(ask("12", 1), "13", "no core is split while a thread is spare");
    assert_eq!(ask("", 12), "4-15", "three caches");
}

#[test]
fn nodes_of_one_package_go_together() {
    let (topology, mut locality) = two_nodes();
    locality.packages = locality.nodes.values().cloned().collect();
    locality.nodes = (0..).zip(locality.caches.clone()).collect();
    assert_eq!(shaped(&(topology, locality), "2-3", &cores(8), Conditions::default()), "8-15");
}

#[test]
fn siblings_that_are_kept_idle_are_held() {
    let ask = |taken, demand, smt| shaped(&two_nodes(), taken, &demand, with(smt, Numa::Prefer));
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
    let conditions = Conditions { requested: Some(2), ..with(Smt::Off, Numa::Prefer) };
    assert_eq!(shaped(&two_nodes(), "", &cores(1), conditions.clone()), "2 idle 3");
    for taken in ["", "2-15"] {
        let refusal = shaped(&two_nodes(), taken, &cores(2), conditions.clone());
        assert!(refusal.starts_with("cannot reserve 4 CPUs: the container's CPU request"));
    }
}

#[test]
fn nodes_can_be_required_named_or_spread_over() {
    let ask = |demand, numa| shaped(&two_nodes(), "", &demand, with(Smt::Pack, numa));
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
fn memory_is_bound_only_to_a_node_that_has_some_to_give() {
    let mut machine = two_nodes();
    let only_1 = Conditions { mems: Some(set("1")), ..with(Smt::Pack, Numa::Require) };
    assert_eq!(shaped(&machine, "", &cores(1), only_1), "8 node 1");
    machine.1.without_memory = set("0");
    let ask = |numa| shaped(&machine, "", &cores(1), with(Smt::Pack, numa));
    assert_eq!([ask(Numa::Prefer), ask(Numa::Require)], ["2", "8 node 1"]);
    assert!(ask(Numa::Node(0)).starts_with("NUMA node 0 has no memory"));
}

#[test]
fn isolated_cpus_are_a_last_resort() {
    let topology = Topology { isolated: set("1"), ..machine(4, 1) };
    let ask = |demand| outcome(&topology, &Cores::default(), &[], &demand);
    assert_eq!([ask(cores(2)), ask(cores(3)), ask(exactly("1"))], ["2-3", "1-3", "1"]);
}

#[test]
fn an_adoption_yields_only_to_another_reservation() {
    let policy = Cores { max_per_container: Some(1), ..Cores::default() };
    let tenants = [tenant("web", Class::Pinned, "1"), tenant("db", Class::Reserved, "3")];
    let adopted = Conditions { is_adopted: true, ..Conditions::default() };
    let adopt = |list| {
        grant(&machine(4, 1), &Locality::default(), &policy, &tenants, &exactly(list), &adopted)
    };
    assert_eq!(adopt("0-1").unwrap().placement.cpus, set("0-1"));
    assert_eq!(adopt("2-3").unwrap_err().reason, Reason::NotFree { cpus: set("3") });
}

#[test]
fn a_holder_of_an_offline_cpu_is_pointed_out() {
    let tenants = [tenant("db", Class::Reserved, "1-2")];
    let refusal = outcome(&machine(2, 1), &Cores::default(), &tenants, &cores(1));
    assert!(refusal.ends_with("db holds 1-2, with 2 offline)"), "{refusal}");
}

#[test]
fn many_pinned_pairs_are_searched_to_the_end() {
    let pair = |n: u32| tenant("web", Class::Pinned, &format!("{},{}", 2 * n + 1, 2 * n + 2));
    let tenants: Vec<_> = (0..200).map(pair).collect();
    let ask = |count| place(&machine(401, 1), &Cores::default(), &tenants, &cores(count));
    assert_eq!(ask(200).unwrap().cpus.len(), 200);
    assert!(matches!(ask(201).unwrap_err().reason, Reason::WouldStarve { .. }));
}
