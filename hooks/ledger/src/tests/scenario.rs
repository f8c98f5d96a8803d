//! The calls that a shim makes to the ledger, on a fake host, and what must hold after them.

use std::path::{Path, PathBuf};

use berth_cgroups::{Driver, Layout};
use berth_config::{CgroupPath, CpuSet};
use berth_placement::{Class, Placement};
use tempfile::TempDir;

use super::fake::{FakeCgroup, FakeHost, online};
use crate::claim::Claim;
use crate::crash;
use crate::error::Error;
use crate::ledger::Ledger;
use crate::process_id::ProcessId;
use crate::shims::{self, Shim};
use crate::store::{Folder, Store};

#[derive(Debug, Clone)]
pub enum Action {
    /// A shared container, or with CPUs a pinned one.
    Share(&'static str, Option<CpuSet>),
    Reserve {
        id: &'static str,
        cpus: CpuSet,
        partition: bool,
    },
    /// Reserves the CPUs of the second, as under a hold or in a hand-over.
    Join(&'static str, &'static str),
    /// Gives a running container these reserved CPUs, or with none makes it shared.
    Move(&'static str, CpuSet),
    /// Its processes exit, and nobody deletes it.
    Exit(&'static str),
    Delete(&'static str),
    Repair,
}

pub struct Scenario {
    pub host: FakeHost,
    state: TempDir,
    /// Only for building the real effects, which never get to use it.
    layout: Layout,
}

fn cgroup(id: &str) -> CgroupPath {
    CgroupPath::root().join(id).unwrap()
}

fn bundle(id: &str) -> PathBuf {
    Path::new("/bundles").join(id)
}

fn add_shim(state_dir: &Path) {
    let shim = Shim { process: ProcessId::current().unwrap(), avoids: CpuSet::default() };
    shims::add(&Store::lock(state_dir).unwrap(), &bundle("shim"), &shim).unwrap();
}

impl Scenario {
    /// A host with one shim and no containers.
    pub fn new() -> Self {
        let state = tempfile::tempdir().unwrap();
        add_shim(state.path());
        Self { host: FakeHost::default(), state, layout: Layout::unified() }
    }

    pub fn lock(&self) -> Ledger<'_> {
        let store = Store::lock(self.state.path()).unwrap();
        Ledger::open(store, &self.host, self.host.effects(&self.layout)).unwrap()
    }

    /// Removes every file of the ledger but the shim's entry, which the fake host cannot restore.
    pub fn lose_ledger(&self) {
        std::fs::remove_dir_all(self.state.path()).unwrap();
        add_shim(self.state.path());
    }

    /// Runs `action`, and crashes after its step `crash_after`. Returns whether it got that far.
    pub fn run(&self, action: &Action, crash_after: Option<usize>) -> bool {
        let has_crashed = crash::after(crash_after, || self.try_run(action).unwrap());
        self.host.creating.take();
        has_crashed
    }

    /// An action that placement would refuse, or that names no running container, does nothing.
    pub fn try_run(&self, action: &Action) -> Result<(), Error> {
        match action {
            Action::Share(id, None) => self.create(id, Class::Shared, online(), false),
            Action::Share(id, Some(cpus)) => self.create(id, Class::Pinned, cpus.clone(), false),
            Action::Reserve { id, cpus, partition } => {
                let ledger = self.lock();
                let is_taken = cpus.intersects(&ledger.claims.reserved_cpus());
                drop(ledger);
                if is_taken {
                    Ok(())
                } else {
                    self.create(id, Class::Reserved, cpus.clone(), *partition)
                }
            }
            Action::Join(id, first) => {
                let first = self.lock().find(&cgroup(first))?.filter(Claim::is_reserved);
                first.map_or(Ok(()), |it| {
                    self.create(id, Class::Reserved, it.placement.cpus, it.terms.partition)
                })
            }
            Action::Move(id, cpus) => self.resize(id, cpus),
            Action::Exit(id) => {
                self.host.change(&cgroup(id), |it| it.is_populated = false);
                Ok(())
            }
            Action::Delete(id) => {
                self.try_run(&Action::Exit(id))?;
                self.lock().release(&cgroup(id), &bundle(id))?;
                self.host.cgroups.borrow_mut().remove(*id);
                Ok(())
            }
            Action::Repair => self.lock().repair(),
        }
    }

    fn resize(&self, id: &str, cpus: &CpuSet) -> Result<(), Error> {
        let mut ledger = self.lock();
        let (own, others): (Vec<_>, Vec<_>) =
            ledger.live_claims()?.into_iter().partition(|it| it.id == id);
        let is_in_the_way = |other: &Claim| {
            other.reserved_cpus().intersects(cpus)
                || own.iter().any(|it| it.shares_cpus_with(other))
        };
        let Some(old) = own.first().filter(|_| !others.iter().any(is_in_the_way)) else {
            return Ok(());
        };
        let mut new = old.clone();
        new.placement = match cpus.is_empty() {
            true => Placement { class: Class::Shared, cpus: online() },
            false => Placement { class: Class::Reserved, cpus: cpus.clone() },
        };
        new.terms.partition &= new.is_reserved();
        self.host.creating.replace(Some(id.to_owned()));
        if old.is_reserved() || new.is_reserved() {
            ledger.move_container(old, &new)
        } else {
            Ok(())
        }
    }

    fn create(&self, id: &str, class: Class, cpus: CpuSet, partition: bool) -> Result<(), Error> {
        let mut ledger = self.lock();
        if ledger.check_unused(&cgroup(id)).is_err() {
            return Ok(());
        }
        self.host.creating.replace(Some(id.to_owned()));
        let (placement, creator) = (Placement { class, cpus }, ProcessId::current()?);
        let mut claim = Claim::new(
            "test".into(),
            id.into(),
            bundle(id),
            cgroup(id),
            Driver::Cgroupfs,
            placement,
            creator,
        );
        claim.terms.partition = partition;
        ledger.commit_claim(&claim, |cpus| {
            self.host.cgroups.borrow_mut().entry(id.to_owned()).or_default().cpus = cpus.clone();
            crash::point();
            Ok(())
        })?;
        self.host.change(&claim.cgroup, |it| it.is_populated = true);
        Ok(())
    }

    /// Every record, live or stale.
    pub fn records(&self) -> Vec<Claim> {
        let store = Store::unlocked(self.state.path());
        let folders =
            [Folder::Reserved, Folder::Pooled].map(|folder| store.claims(folder).unwrap());
        folders.into_iter().flatten().map(Result::unwrap).collect()
    }

    fn running(&self) -> Vec<(Claim, FakeCgroup)> {
        let records = self.records();
        let cgroups =
            self.host.cgroups.borrow().clone().into_iter().filter(|(_, it)| it.is_populated);
        let with_record = |(id, cgroup)| {
            let claim = records.iter().find(|claim| claim.cgroup.leaf() == id);
            (claim.unwrap_or_else(|| panic!("{id} runs without a record")).clone(), cgroup)
        };
        cgroups.map(with_record).collect()
    }

    /// What holds at every step: nothing else can run on a running reservation's CPUs.
    pub fn assert_exclusive(&self) {
        let running = self.running();
        let records = self.records();
        for (owner, own) in running.iter().filter(|(claim, _)| claim.is_reserved()) {
            let moving = records.iter().find(|claim| claim.moves(owner));
            // A container that is gaining a reservation is still on the pool's CPUs.
            if moving.is_some() && own.cpus.contains(0) {
                continue;
            }
            assert!(
                own.cpus.is_subset(&moving.unwrap_or(owner).placement.cpus),
                "{} is off its record's CPUs",
                owner.id
            );
            assert!(
                own.cpus.is_subset(&self.host.shim_avoids.borrow()),
                "the shim is on {}'s CPUs",
                owner.id
            );
            for (other, cgroup) in running.iter().filter(|(other, _)| other.id != owner.id) {
                if other.placement == owner.placement {
                    assert!(
                        own.partition.is_empty(),
                        "{} is on {}'s partition",
                        other.id,
                        owner.id
                    );
                    continue;
                }
                assert!(
                    !cgroup.cpus.intersects(&own.cpus),
                    "{} is on {}'s CPUs",
                    other.id,
                    owner.id
                );
            }
        }
    }

    /// What holds once the lock has been taken again: the host is as the running containers call for.
    pub fn assert_reconciled(&self) {
        let running = self.running();
        let owners = running.iter().map(|(claim, _)| claim).filter(|claim| claim.is_reserved());
        let reserved: CpuSet = owners.clone().map(|claim| &claim.placement.cpus).sum();
        assert_eq!(self.records().iter().filter(|it| it.is_reserved()).count(), owners.count());
        let records = self.records();
        assert!(records.iter().all(|a| records.iter().filter(|b| a.id == b.id).count() == 1));
        assert_eq!(*self.host.shim_avoids.borrow(), reserved);
        for (claim, cgroup) in &running {
            assert_eq!(cgroup.cpus, claim.placement.current(&reserved), "the CPUs of {}", claim.id);
        }
        for (id, cgroup) in self.host.cgroups.borrow().iter() {
            let isolated =
                running.iter().find(|(claim, _)| claim.id == *id && claim.terms.partition);
            let is_alone =
                |it: &&(Claim, _)| !records.iter().any(|other| other.shares_cpus_with(&it.0));
            let expected =
                isolated.filter(is_alone).map(|(claim, _)| claim.own_cpus()).unwrap_or_default();
            assert_eq!(cgroup.partition, expected, "the partition of {id}");
        }
    }

    /// Deletes these containers, after which nothing may be left.
    pub fn assert_deleting_restores_the_host(&self, ids: &[&'static str]) {
        for id in ids {
            self.run(&Action::Delete(id), None);
            self.assert_exclusive();
        }
        self.assert_reconciled();
        assert_eq!(self.records(), []);
    }
}
