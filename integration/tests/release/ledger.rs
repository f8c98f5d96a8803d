//! `berth_hooks::ledger`, in a temporary directory.

use std::fmt::Debug;
use std::ops::Deref;
use std::path::{Path, PathBuf};

use anyhow::Result;
use berth_config::{CgroupPath, CpuSet};
use berth_hooks::cgroup::{Cgroup, Driver, Layout};
use berth_hooks::files::FileError;
use berth_hooks::ledger::{Claim, Corrupt, Creator, Lease, Ledger, Record, Shelf, Terms, VERSION};
use berth_hooks::placement::{Class, Placement, Tenant};
use serde_json::json;

use crate::shape::{Auto, Data, Serde};
use crate::support::{assert_json, cpus, record};

#[test]
fn types_and_signatures_are_unchanged() {
    exhaustive_struct!(Record {
        version: u32,
        namespace: String,
        id: String,
        bundle: PathBuf,
        cgroup: CgroupPath,
        driver: Driver,
        placement: Placement,
        creator: Creator,
    });
    public_fields!(Claim { record: Record, terms: Terms });
    public_fields!(Terms {
        idle: CpuSet,
        node: Option<u32>,
        partition: bool,
        adopted: Option<CpuSet>,
        bound: CpuSet,
        in_pod: bool,
        lease: Option<Lease>,
    });
    exhaustive_struct!(Corrupt { path: PathBuf, problem: String });
    exhaustive_enum!(Shelf { Reserved, Pooled });

    implements!([Record, Creator]: Data + Serde);
    implements!([Claim]: Data + Serde + From<Record> + Deref<Target = Record>);
    implements!([Terms]: Data + Serde + Default);
    implements!([Lease]: Data + Serde + Copy);
    implements!([Corrupt]: Data);
    implements!([Shelf]: Data + Copy + From<Class>);
    implements!([Ledger]: Auto + Debug);

    let _: u32 = VERSION;
    let _: fn(&Record, &Layout) -> Cgroup = Record::cgroup_in;
    let _: fn(&Record) -> Tenant = Record::tenant;
    let _: fn(&Claim) -> CpuSet = Claim::own_cpus;
    let _: fn() -> Result<Creator, FileError> = Creator::current;
    let _: fn(&Creator) -> Result<Option<bool>, FileError> = Creator::is_alive;

    type Entry<T> = Result<T, Corrupt>;
    let _: fn(&Path) -> Result<Ledger, FileError> = Ledger::lock;
    let _: fn(&Ledger, Shelf) -> Result<Vec<Entry<Claim>>, FileError> = Ledger::claims;
    let _: fn(&Ledger, Shelf) -> Result<Vec<Entry<Record>>, FileError> = Ledger::list;
    let _: fn(&Ledger, &CgroupPath) -> Result<Option<Entry<Claim>>, FileError> = Ledger::claim;
    let _: fn(&Ledger, &CgroupPath) -> Result<Option<Entry<Record>>, FileError> = Ledger::find;
    let _: fn(&Ledger, &Claim) -> Result<(), FileError> = Ledger::store;
    let _: fn(&Ledger, &Record) -> Result<(), FileError> = Ledger::put;
    let _: fn(&Ledger, &CgroupPath) -> Result<(), FileError> = Ledger::remove;
    let _: fn(&Ledger, Shelf, &CgroupPath) -> PathBuf = Ledger::path;
}

#[test]
fn records_are_stored_by_class_found_and_removed() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let ledger = Ledger::lock(dir.path())?;
    let (db, web) = (record("db", Class::Reserved, "2-3"), record("web", Class::Shared, "0-3"));
    let mut claim = Claim::from(db.clone());
    assert_eq!(claim.terms, Terms::default());
    claim.terms.idle = cpus("3");
    ledger.store(&claim)?;
    ledger.put(&web)?;

    assert_eq!(
        [Class::Reserved, Class::Pinned, Class::Shared].map(Shelf::from),
        [Shelf::Reserved, Shelf::Pooled, Shelf::Pooled]
    );
    assert_eq!(ledger.claims(Shelf::Reserved)?, [Ok(claim.clone())]);
    assert_eq!(ledger.list(Shelf::Pooled)?, [Ok(web)]);
    assert_eq!(ledger.claim(&db.cgroup)?, Some(Ok(claim)));
    assert_eq!(ledger.find(&db.cgroup)?, Some(Ok(db.clone())));

    let file = ledger.path(Shelf::Reserved, &db.cgroup);
    assert_eq!(file, dir.path().join("ledger/reserved/db.dd31e54ab21b033c16ba540d.json"));
    std::fs::write(&file, "{")?;
    assert!(matches!(ledger.find(&db.cgroup)?, Some(Err(Corrupt { path, .. })) if path == file));
    ledger.remove(&db.cgroup)?;
    assert_eq!(ledger.find(&db.cgroup)?, None);
    Ok(())
}

#[test]
fn a_claim_has_its_json_form() -> Result<()> {
    let mut json = json!({
        "version": 1, "namespace": "default", "id": "db", "bundle": "/run/bundles/db",
        "cgroup": "/test/db", "driver": "systemd", "class": "reserved", "cpus": "2-3",
        "creator": {"pid": 7, "start_time": 99, "pid_namespace": 1},
    });
    let creator: Creator = serde_json::from_value(json["creator"].clone())?;
    assert_eq!([creator.is_alive()?, Creator::current()?.is_alive()?], [None, Some(true)]);
    let record =
        Record { driver: Driver::Systemd, creator, ..record("db", Class::Reserved, "2-3") };
    assert_json(&record, json.clone());
    let mut claim = Claim::from(record);
    assert_json(&claim, json.clone());

    json["terms"] = json!({
        "idle": "3", "node": 1, "partition": true, "adopted": "0", "bound": "1-3", "in_pod": true,
        "lease": {"from": 1, "until": 2, "has_cgroup": true},
    });
    claim.terms.idle = cpus("3");
    claim.terms.node = Some(1);
    claim.terms.partition = true;
    claim.terms.adopted = Some(cpus("0"));
    claim.terms.bound = cpus("1-3");
    claim.terms.in_pod = true;
    claim.terms.lease = Some(serde_json::from_value(json["terms"]["lease"].clone())?);
    assert_json(&claim.terms, json["terms"].clone());
    assert_json(&claim, json);

    assert_eq!(claim.own_cpus(), cpus("2"));
    let placement = claim.placement.clone();
    assert_eq!(claim.tenant(), Tenant { name: "default/db".to_owned(), placement });
    Ok(())
}
