//! The frozen forms of `berth_ledger`'s `Ledger` and `Snapshot`.

use std::cell::{RefCell, RefMut};
use std::panic::UnwindSafe;
use std::path::Path;

use berth_config::{CgroupPath, CpuSet, Settings};
use berth_ledger::{Ledger, Snapshot};
use berth_placement::PlacedContainer;

use super::cgroup::systemd::Opening;
use super::cgroup::{Cgroup, Layout};
use super::error::Error;
use super::ledger::Corrupt;
use super::record::{Claim, Record};
use super::spec::{Applicant, Plan};

#[deprecated(note = "use berth_ledger::Ledger")]
#[derive(Debug)]
pub struct Node<'a> {
    /// Some methods that take `&self` here take `&mut self` there.
    ledger: RefCell<Ledger<'a>>,
    layout: &'a Layout,
}

// `Ledger` and `Snapshot` lack this only because they have trait objects. Their one shared
// reference is to the `Layout`, which is immutable.
impl UnwindSafe for Node<'_> {}
impl UnwindSafe for Survey<'_> {}

impl<'a> Node<'a> {
    pub fn lock(state_dir: &Path, layout: &'a Layout) -> Result<Self, Error> {
        Ok(Self { ledger: Ledger::lock(state_dir, &layout.0)?.into(), layout })
    }

    pub fn owners(&self) -> Vec<PlacedContainer> {
        self.ledger().reservations()
    }

    pub fn tenants(&self) -> Result<Vec<PlacedContainer>, Error> {
        Ok(self.ledger().placed_containers()?)
    }

    pub fn claims(&self) -> Result<Vec<Claim>, Error> {
        Ok(self.ledger().live_claims()?.into_iter().map(Claim::from_current).collect())
    }

    pub fn claim(&self, cgroup: &CgroupPath, bundle: &Path) -> Result<Claim, Error> {
        Ok(Claim::from_current(self.ledger().claim(cgroup, bundle)?))
    }

    pub fn record(&self, cgroup: &CgroupPath, bundle: &Path) -> Result<Record, Error> {
        Ok(self.claim(cgroup, bundle)?.record)
    }

    pub fn check_vacant(&self, cgroup: &Cgroup) -> Result<(), Error> {
        Ok(self.ledger().check_unused(cgroup.path())?)
    }

    pub fn is_reassigned(&self, cgroup: &Cgroup, bundle: &Path) -> Result<bool, Error> {
        Ok(self.ledger().is_reassigned(cgroup.path(), bundle)?)
    }

    pub fn hold(&self, cgroup: &CgroupPath, bundle: &Path) -> Result<(), Error> {
        Ok(self.ledger().keep_alive(cgroup, bundle)?)
    }

    pub fn leave(&mut self, cgroup: &CgroupPath, bundle: &Path) -> Result<(), Error> {
        Ok(self.ledger().release(cgroup, bundle)?)
    }

    pub fn repair(&mut self) -> Result<(), Error> {
        Ok(self.ledger().repair()?)
    }

    pub fn enlist_shim(&self, bundle: &Path, pid: u32, mask: &CpuSet) -> Result<(), Error> {
        Ok(self.ledger().register_shim(bundle, pid, mask)?)
    }

    pub fn discharge_shim(&self, bundle: &Path) -> Result<(), Error> {
        Ok(self.ledger().unregister_shim(bundle)?)
    }

    /// Commits a claim without terms, and creates its cgroup. Returns the cgroup's CPUs.
    pub fn enter(&mut self, record: Record, opening: Option<&Opening>) -> Result<CpuSet, Error> {
        let (claim, start) = (record.to_current(), opening.map(Opening::to_current));
        let cgroup = claim.cgroup_in(&self.layout.0);
        Ok(self.ledger().commit_claim(&claim, |cpus| cgroup.create(cpus, start.as_ref()))?)
    }

    /// Replaces the record of an unreserved container, without terms, and reconciles its cpuset.
    pub fn change(&self, record: &Record) -> Result<(), Error> {
        self.ledger().write_record(&record.to_current())?;
        self.fit(record)
    }

    /// Reconciles a container's cpuset. A reservation has the terms of its stored claim.
    pub fn fit(&self, record: &Record) -> Result<(), Error> {
        let (mut ledger, mut claim) = (self.ledger(), record.to_current());
        if claim.is_reserved() {
            let stored = ledger.find(&claim.cgroup).ok().flatten();
            claim.terms = stored.map(|it| it.terms).unwrap_or_default();
        }
        Ok(ledger.reconcile_cpuset(&claim)?)
    }

    pub(super) fn ledger(&self) -> RefMut<'_, Ledger<'a>> {
        self.ledger.borrow_mut()
    }
}

#[deprecated(note = "use berth_ledger::Snapshot")]
#[derive(Debug)]
pub struct Survey<'a> {
    snapshot: Snapshot<'a>,
    stale: Vec<Claim>,
}

impl<'a> Survey<'a> {
    pub fn take(state_dir: &Path, layout: &'a Layout) -> Result<Self, Error> {
        let snapshot = Snapshot::take(state_dir, &layout.0)?;
        let stale =
            snapshot.stale_reservations().iter().cloned().map(Claim::from_current).collect();
        Ok(Self { snapshot, stale })
    }

    pub fn claims(&self) -> Result<Vec<Claim>, Error> {
        Ok(self.snapshot.claims()?.into_iter().map(Claim::from_current).collect())
    }

    pub fn unreleased(&self) -> &[Claim] {
        &self.stale
    }

    pub fn unreadable(&self) -> Result<Vec<(Corrupt, CpuSet)>, Error> {
        let records = self.snapshot.corrupt_records()?.into_iter();
        Ok(records.map(|(record, cpus)| (Corrupt::from_current(record), cpus)).collect())
    }

    pub fn due(&self, claim: &Claim) -> Result<CpuSet, Error> {
        Ok(self.snapshot.desired_cpus(&claim.to_current())?)
    }

    pub fn shim_of(&self, claim: &Claim) -> Option<u32> {
        self.snapshot.shim_of(&claim.to_current())
    }

    pub fn decide(
        &self,
        settings: &Settings,
        applicant: Applicant<'_>,
        plan: &Plan,
    ) -> Result<Claim, Error> {
        let (settings, container) = (settings.clone().into(), applicant.to_current());
        Ok(Claim::from_current(self.snapshot.decide(&settings, container, &plan.to_current())?))
    }
}
