//! `berth_hooks`: `Node` and `Survey`, on real cgroups.

use std::fmt::Debug;
use std::panic::UnwindSafe;
use std::path::Path;

use anyhow::Result;
use berth_config::{CgroupPath, CpuSet, Settings};
use berth_hooks::cgroup::systemd::Opening;
use berth_hooks::cgroup::{Cgroup, Layout};
use berth_hooks::ledger::{Claim, Corrupt, Creator, Ledger, Record, Shelf};
use berth_hooks::placement::{Class, Placement, Tenant};
use berth_hooks::{Applicant, Error, Node, Plan, Survey};

use crate::support::{IdleProcess, cpus, in_sandbox, path, record};

/// In the sandbox's private `/run`.
const STATE_DIR: &str = "/run/berth";

#[test]
fn types_and_signatures_are_unchanged() {
    implements!([Node<'_>, Survey<'_>]: Debug + Unpin);
    fn _signatures<'a>(_: &'a Layout) {
        let _: fn(&Path, &'a Layout) -> Result<Node<'a>, Error> = Node::lock;
        let _: fn(&Node<'a>) -> Vec<Tenant> = Node::owners;
        let _: fn(&Node<'a>) -> Result<Vec<Tenant>, Error> = Node::tenants;
        let _: fn(&Node<'a>) -> Result<Vec<Claim>, Error> = Node::claims;
        let _: fn(&Node<'a>, &Cgroup) -> Result<(), Error> = Node::check_vacant;
        let _: fn(&Node<'a>, &CgroupPath, &Path) -> Result<Claim, Error> = Node::claim;
        let _: fn(&Node<'a>, &CgroupPath, &Path) -> Result<Record, Error> = Node::record;
        let _: fn(&mut Node<'a>, Record, Option<&Opening>) -> Result<CpuSet, Error> = Node::enter;
        let _: fn(&Node<'a>, &Record) -> Result<(), Error> = Node::change;
        let _: fn(&Node<'a>, &Record) -> Result<(), Error> = Node::fit;
        let _: fn(&Node<'a>, &Cgroup, &Path) -> Result<bool, Error> = Node::is_reassigned;
        let _: fn(&Node<'a>, &CgroupPath, &Path) -> Result<(), Error> = Node::hold;
        let _: fn(&mut Node<'a>, &CgroupPath, &Path) -> Result<(), Error> = Node::leave;
        let _: fn(&mut Node<'a>) -> Result<(), Error> = Node::repair;
        let _: fn(&Node<'a>, &Path, u32, &CpuSet) -> Result<(), Error> = Node::enlist_shim;
        let _: fn(&Node<'a>, &Path) -> Result<(), Error> = Node::discharge_shim;

        let _: fn(&Path, &'a Layout) -> Result<Survey<'a>, Error> = Survey::take;
        let _: fn(&Survey<'a>) -> Result<Vec<Claim>, Error> = Survey::claims;
        let _: for<'s> fn(&'s Survey<'a>) -> &'s [Claim] = Survey::unreleased;
        let _: fn(&Survey<'a>) -> Result<Vec<(Corrupt, CpuSet)>, Error> = Survey::unreadable;
        let _: fn(&Survey<'a>, &Claim) -> Result<CpuSet, Error> = Survey::due;
        let _: fn(&Survey<'a>, &Claim) -> Option<u32> = Survey::shim_of;
        let _: fn(&Survey<'a>, &Settings, Applicant<'_>, &Plan) -> Result<Claim, Error> =
            Survey::decide;
    }
}

#[test]
fn a_node_can_be_moved_into_catch_unwind() {
    implements!([Node<'_>, Survey<'_>]: UnwindSafe);
}

/// A process that has exited: this one's pid, with another start time.
fn dead_creator() -> Result<Creator> {
    let mut json = serde_json::to_value(Creator::current()?)?;
    json["start_time"] = 1.into();
    Ok(serde_json::from_value(json)?)
}

#[test]
fn a_reservation_moves_neighbours_and_shims_until_it_leaves() -> Result<()> {
    in_sandbox(|| {
        let (layout, state_dir) = (Layout::detect()?, Path::new(STATE_DIR));
        let (web, db) = (record("web", Class::Shared, "0-1"), record("db", Class::Reserved, "1"));
        let mut node = Node::lock(state_dir, &layout)?;
        assert_eq!(node.enter(web.clone(), None)?, cpus("0-1"));
        let (init, shim) = (IdleProcess::spawn_in(&web.cgroup_in(&layout))?, IdleProcess::spawn()?);
        node.enlist_shim(&web.bundle, shim.pid(), &cpus("0-1"))?;

        assert_eq!(node.enter(db.clone(), None)?, cpus("1"));
        assert_eq!(db.cgroup_in(&layout).effective_cpus()?, cpus("1"));
        assert_eq!([init.mask(), shim.mask()], ["0", "0"]);
        assert_eq!(node.owners(), [db.tenant()]);
        let narrowed = record("web", Class::Shared, "0");
        assert_eq!(node.tenants()?, [db.tenant(), narrowed.tenant()]);
        let claims = [db.clone(), web.clone()].map(Claim::from);
        assert_eq!(node.claims()?, claims);
        assert_eq!(node.claim(&db.cgroup, &db.bundle)?, claims[0]);

        let survey = Survey::take(state_dir, &layout)?;
        assert_eq!(survey.claims()?, claims);
        assert_eq!([survey.due(&claims[0])?, survey.due(&claims[1])?], [cpus("1"), cpus("0")]);
        assert_eq!(claims.each_ref().map(|claim| survey.shim_of(claim)), [None, Some(shim.pid())]);

        node.leave(&db.cgroup, &db.bundle)?;
        node.leave(&db.cgroup, &db.bundle)?;
        assert_eq!([init.mask(), shim.mask()], ["0-1", "0-1"]);
        assert_eq!(node.tenants()?, [web.tenant()]);
        node.discharge_shim(&web.bundle)?;
        assert_eq!(Survey::take(state_dir, &layout)?.shim_of(&claims[1]), None);
        Ok(())
    })
}

#[test]
fn a_cgroup_belongs_to_the_bundle_that_claimed_it() -> Result<()> {
    in_sandbox(|| {
        let layout = Layout::detect()?;
        let (web, other) = (record("web", Class::Shared, "0-1"), Path::new("/run/bundles/other"));
        let cgroup = web.cgroup_in(&layout);
        let mut node = Node::lock(Path::new(STATE_DIR), &layout)?;
        node.check_vacant(&cgroup)?;
        node.enter(web.clone(), None)?;

        let child = node.check_vacant(&layout.cgroup(path("/test/web/child")));
        assert!(matches!(child, Err(Error::CgroupInUse(path)) if path == web.cgroup));
        let claim = node.claim(&web.cgroup, other);
        assert!(matches!(claim, Err(Error::NotRecorded(path)) if path == web.cgroup));
        assert!(node.is_reassigned(&cgroup, other)? && !node.is_reassigned(&cgroup, &web.bundle)?);
        node.leave(&web.cgroup, other)?;
        assert_eq!(node.record(&web.cgroup, &web.bundle)?, web);
        Ok(())
    })
}

#[test]
fn a_changed_record_is_stored_and_applied() -> Result<()> {
    in_sandbox(|| {
        let layout = Layout::detect()?;
        let web = record("web", Class::Shared, "0-1");
        let cgroup = web.cgroup_in(&layout);
        let mut node = Node::lock(Path::new(STATE_DIR), &layout)?;
        node.enter(web.clone(), None)?;

        let pinned =
            Record { placement: Placement { class: Class::Pinned, cpus: cpus("1") }, ..web };
        node.change(&pinned)?;
        assert_eq!(node.record(&pinned.cgroup, &pinned.bundle)?, pinned);
        assert_eq!(cgroup.effective_cpus()?, cpus("1"));
        cgroup.set_cpus(&cpus("0"))?;
        node.fit(&pinned)?;
        assert_eq!(cgroup.effective_cpus()?, cpus("1"));
        Ok(())
    })
}

#[test]
fn a_dead_reservation_is_released_at_the_next_lock_unless_it_is_held() -> Result<()> {
    in_sandbox(|| {
        let (layout, state_dir) = (Layout::detect()?, Path::new(STATE_DIR));
        let web = record("web", Class::Shared, "0-1");
        let db = Record { creator: dead_creator()?, ..record("db", Class::Reserved, "1") };
        let mut node = Node::lock(state_dir, &layout)?;
        node.enter(web.clone(), None)?;
        node.enter(db.clone(), None)?;
        assert_eq!(Survey::take(state_dir, &layout)?.unreleased(), [db.clone().into()]);
        node.hold(&db.cgroup, &db.bundle)?;
        drop(node);
        assert_eq!(Node::lock(state_dir, &layout)?.owners(), [db.tenant()]);
        assert_eq!(web.cgroup_in(&layout).effective_cpus()?, cpus("0"));

        Ledger::lock(state_dir)?.put(&db)?;
        assert_eq!(Node::lock(state_dir, &layout)?.owners(), []);
        assert_eq!(web.cgroup_in(&layout).effective_cpus()?, cpus("0-1"));
        assert_eq!(Survey::take(state_dir, &layout)?.unreleased(), []);
        Ok(())
    })
}

#[test]
fn a_corrupt_record_keeps_its_cpus_until_it_is_repaired() -> Result<()> {
    in_sandbox(|| {
        let (layout, state_dir) = (Layout::detect()?, Path::new(STATE_DIR));
        let db = record("db", Class::Reserved, "1");
        Node::lock(state_dir, &layout)?.enter(db.clone(), None)?;
        let init = IdleProcess::spawn_in(&db.cgroup_in(&layout))?;
        let file = Ledger::lock(state_dir)?.path(Shelf::Reserved, &db.cgroup);
        std::fs::write(&file, "{")?;

        let unreadable = Survey::take(state_dir, &layout)?.unreadable()?;
        assert!(matches!(&unreadable[..], [(corrupt, held)]
            if corrupt.path == file && *held == cpus("1")));
        let mut node = Node::lock(state_dir, &layout)?;
        assert!(matches!(node.tenants(), Err(Error::CorruptRecord { path, .. }) if path == file));
        drop(init);
        node.repair()?;
        assert_eq!(node.tenants()?, []);
        assert!(!file.exists());
        Ok(())
    })
}
