//! `berth_hooks::placement`.

use anyhow::Result;
use berth_config::{Cores, CpuSet, Numa, Reservation, Smt};
use berth_hooks::placement::{
    Class, Conditions, Demand, Grant, Placement, Reason, Refusal, Tenant, grant, place, reserved,
    system,
};
use berth_hooks::{Locality, Topology};
use serde_json::json;

use crate::shape::{Auto, Data, SendError, Serde};
use crate::support::{assert_json, cpus};

#[test]
fn types_and_signatures_are_unchanged() {
    exhaustive_enum!(Class { Reserved, Pinned, Shared });
    exhaustive_struct!(Placement { class: Class, cpus: CpuSet });
    exhaustive_struct!(Tenant { name: String, placement: Placement });
    exhaustive_struct!(Demand {
        reservation: Option<Reservation>,
        pinned: Option<CpuSet>,
        within: CpuSet,
    });
    public_fields!(Conditions {
        smt: Smt,
        numa: Numa,
        mems: Option<CpuSet>,
        requested: Option<usize>,
        is_adopted: bool,
        may_fall_back: bool,
    });
    public_fields!(Grant { placement: Placement, idle: CpuSet, node: Option<u32> });
    public_fields!(Refusal { reason: Reason });
    exhaustive_enum!(Reason {
        TooFew { wanted: usize },
        NotFree { cpus: CpuSet },
        Unusable { cpus: CpuSet, usable: CpuSet },
        WouldStarve { name: String },
        NothingLeft { of: CpuSet },
        AboveContainerLimit { wanted: usize, max: usize },
        AboveNodeLimit { wanted: usize, taken: usize, max: usize },
        AboveRequest { wanted: usize, requested: usize },
        AboveAdoption { wanted: usize, own: CpuSet },
        Immovable { own: CpuSet, to: CpuSet },
        MemoryIsBound { node: u32, to: CpuSet },
        NoSuchShape { wanted: usize, smt: Smt, numa: Numa },
        Siblings { cpus: CpuSet },
        SiblingsNotFree { cpus: CpuSet, smt: Smt },
        WrongNodes { cpus: CpuSet, nodes: CpuSet },
        Uneven { cpus: CpuSet },
        NoSuchNode { node: u32, nodes: CpuSet },
        NoMemory { node: u32 },
        TooEntangled { wanted: usize },
    });

    implements!([Class]: Data + Copy + Serde);
    implements!([Placement]: Data + Serde);
    implements!([Tenant, Demand, Grant]: Data);
    implements!([Conditions]: Data + Default);
    implements!([Reason, Refusal]: SendError + Auto + Eq);
    implements!([Refusal]: From<Reason>);

    let _: fn(&Placement, &CpuSet) -> CpuSet = Placement::current;
    let _: fn(&[Tenant]) -> CpuSet = reserved;
    let _: fn(&Topology, &Cores) -> CpuSet = system;
    let _: fn(&Topology, &Cores, &[Tenant], &Demand) -> Result<Placement, Refusal> = place;
    let _: fn(
        &Topology,
        &Locality,
        &Cores,
        &[Tenant],
        &Demand,
        &Conditions,
    ) -> Result<Grant, Refusal> = grant;
}

/// Four cores of two threads each.
fn topology() -> Topology {
    let cores = ["0-1", "2-3", "4-5", "6-7"].map(cpus).into();
    Topology { online: cpus("0-7"), isolated: CpuSet::default(), cores }
}

fn demand(reservation: Option<Reservation>, pinned: Option<&str>) -> Demand {
    Demand { reservation, pinned: pinned.map(cpus), within: cpus("0-7") }
}

fn count(count: u32) -> Demand {
    demand(Some(Reservation::Count(count.try_into().unwrap())), None)
}

fn exact(list: &str) -> Demand {
    demand(Some(Reservation::Exact(cpus(list))), None)
}

fn tenant(name: &str, class: Class, list: &str) -> Tenant {
    Tenant { name: name.to_owned(), placement: Placement { class, cpus: cpus(list) } }
}

#[test]
fn each_class_is_placed_around_a_reservation() -> Result<()> {
    let (topology, policy) = (topology(), Cores::default());
    let tenants = [tenant("db", Class::Reserved, "4-7"), tenant("web", Class::Shared, "0-7")];
    let place = |demand| place(&topology, &policy, &tenants, &demand);
    assert_eq!([reserved(&tenants), system(&topology, &policy)], [cpus("4-7"), cpus("0-1")]);
    assert_eq!(system(&topology, &Cores { system: Some(cpus("7")), ..policy }), cpus("7"));

    let owner = place(count(2))?;
    assert_json(&owner, json!({"class": "reserved", "cpus": "2-3"}));
    assert_eq!(owner.current(&cpus("2-7")), cpus("2-3"));
    let pinned = place(demand(None, Some("3-4")))?;
    assert_json(&pinned, json!({"class": "pinned", "cpus": "3-4"}));
    let shared = place(demand(None, None))?;
    assert_json(&shared, json!({"class": "shared", "cpus": "0-7"}));
    assert_eq!(shared.current(&reserved(&tenants)), cpus("0-3"));
    Ok(())
}

#[test]
fn a_grant_follows_the_smt_and_numa_conditions() -> Result<()> {
    let mut locality = Locality::default();
    locality.nodes = [(0, cpus("0-3")), (1, cpus("4-7"))].into();
    let mut conditions = Conditions::default();
    (conditions.smt, conditions.numa) = (Smt::Off, Numa::Node(1));
    let grant = |conditions: &Conditions| {
        grant(&topology(), &locality, &Cores::default(), &[], &count(2), conditions)
    };

    let Grant { placement, idle, node, .. } = grant(&conditions)?;
    assert_eq!(placement, Placement { class: Class::Reserved, cpus: cpus("4-7") });
    assert_eq!((idle, node), (cpus("5,7"), Some(1)));

    conditions.requested = Some(2);
    assert_eq!(
        grant(&conditions).unwrap_err().reason,
        Reason::AboveRequest { wanted: 4, requested: 2 }
    );
    (conditions.requested, conditions.mems) = (None, Some(cpus("0")));
    assert_eq!(grant(&conditions).unwrap_err().reason, Reason::NoMemory { node: 1 });
    conditions.numa = Numa::Node(2);
    assert_eq!(
        grant(&conditions).unwrap_err().reason,
        Reason::NoSuchNode { node: 2, nodes: cpus("0-1") }
    );
    Ok(())
}

#[test]
fn a_refusal_gives_its_reason() {
    let tenants = [tenant("db", Class::Reserved, "4-7"), tenant("job", Class::Pinned, "2")];
    let reason =
        |policy: Cores, demand| place(&topology(), &policy, &tenants, &demand).unwrap_err().reason;
    for (demand, expected) in [
        (count(3), Reason::TooFew { wanted: 3 }),
        (exact("4"), Reason::NotFree { cpus: cpus("4") }),
        (exact("2"), Reason::WouldStarve { name: "job".to_owned() }),
        (demand(None, Some("4")), Reason::NothingLeft { of: cpus("4") }),
        (demand(None, Some("8")), Reason::Unusable { cpus: cpus("8"), usable: cpus("0-7") }),
    ] {
        assert_eq!(reason(Cores::default(), demand), expected);
    }
    assert_eq!(
        reason(Cores { max_per_container: Some(1), ..Cores::default() }, count(2)),
        Reason::AboveContainerLimit { wanted: 2, max: 1 }
    );
    assert_eq!(
        reason(Cores { max_reserved: Some(4), ..Cores::default() }, count(1)),
        Reason::AboveNodeLimit { wanted: 1, taken: 4, max: 4 }
    );
}
