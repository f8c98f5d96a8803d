use super::*;

fn set(list: &str) -> CpuSet {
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

fn demand(reservation: Option<Reservation>, pinned: Option<&str>) -> Demand {
    Demand { reservation, pinned: pinned.map(set), within: CpuSet::every() }
}

fn cores(count: u32) -> Demand {
    demand(Some(Reservation::Count(count.try_into().unwrap())), None)
}

fn exactly(list: &str) -> Demand {
    demand(Some(Reservation::Exact(set(list))), None)
}

fn tenant(name: &str, class: Class, cpus: &str) -> Tenant {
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

#[test]
fn no_sequence_of_demands_books_a_cpu_twice_or_starves_anyone() {
    let mut rng = fastrand::Rng::with_seed(7);
    let mut granted = 0;
    for _ in 0..200 {
        let topology = machine(rng.u32(1..10), rng.u32(1..4));
        let size = topology.online.len() as u32;
        let mut tenants: Vec<Tenant> = Vec::new();
        for step in 0..40 {
            if !tenants.is_empty() && rng.u8(0..3) == 0 {
                tenants.remove(rng.usize(0..tenants.len()));
            }
            let some: CpuSet = (0..rng.u32(1..4)).map(|_| rng.u32(0..=size)).collect();
            let demand = match rng.u8(0..4) {
                0 => cores(rng.u32(1..5)),
                1 => exactly(&some.to_string()),
                2 => demand(None, Some(&some.to_string())),
                _ => demand(None, None),
            };
            let Ok(placement) = place(&topology, &Cores::default(), &tenants, &demand) else {
                continue;
            };
            if let Some(reservation) = &demand.reservation {
                let closed = &reserved(&tenants) | &topology.default_system();
                assert_eq!(placement.cpus.len(), reservation.count());
                assert!(placement.cpus.is_subset(&(&topology.online - &closed)));
                granted += 1;
            }
            tenants.push(Tenant { name: step.to_string(), placement });
            let taken = reserved(&tenants);
            assert!(tenants.iter().all(|tenant| !tenant.placement.current(&taken).is_empty()));
        }
    }
    assert!(granted > 500, "only {granted} reservations were exercised");
}
