//! Changes to the node's CPUs, each under the ledger's lock.
//!
//! Every step can be the last before a crash. A reservation is recorded before any neighbour is
//! moved, and forgotten only after they have all been moved back, so that whoever next takes the
//! lock finds a dead record and finishes the job.

mod pool;
mod salvage;
mod shims;
mod survey;

use std::cell::RefCell;
use std::path::Path;
use std::rc::Rc;

use berth_config::{CgroupPath, CpuSet};

use self::pool::Pool;
pub use self::survey::Survey;
use crate::cgroup::{Cgroup, Layout, Version};
use crate::ledger::{Claim, Corrupt, Creator, Ledger, Record, Shelf};
use crate::messages::chain;
use crate::placement::{Class, Placement, Tenant};
use crate::{Error, Topology};

/// The node, locked, with the reservations that are alive.
#[derive(Debug)]
pub struct Node<'a> {
    ledger: Ledger,
    layout: &'a Layout,
    owners: Vec<Claim>,
    /// Reservations that cannot be read, with what could be learnt of their CPUs.
    corrupt: Vec<(Corrupt, CpuSet)>,
    /// Read when first needed, and forgotten when one of its records changes.
    pool: RefCell<Option<Rc<Pool>>>,
}

impl<'a> Node<'a> {
    /// Waits for the lock, and gives back the CPUs of reservations that have died.
    pub fn lock(state_dir: &Path, layout: &'a Layout) -> Result<Self, Error> {
        let (node, dead) = Self::read(Ledger::lock(state_dir)?, layout)?;
        // The container of an unreadable record may have ended too.
        if !dead.is_empty() || !node.corrupt.is_empty() {
            node.release(&dead)?;
        }
        Ok(node)
    }

    /// Also returns the reservations that have died.
    fn read(ledger: Ledger, layout: &'a Layout) -> Result<(Self, Vec<Claim>), Error> {
        let (owners, corrupt, pool) = Default::default();
        let mut node = Self { ledger, layout, owners, corrupt, pool };
        let mut dead = Vec::new();
        for entry in node.ledger.claims(Shelf::Reserved)? {
            match entry {
                Ok(claim) if node.is_alive(&claim)? => node.owners.push(claim),
                Ok(claim) => dead.push(claim),
                Err(corrupt) => node.corrupt.push((corrupt.clone(), node.salvage(&corrupt)?)),
            }
        }
        Ok((node, dead))
    }

    pub(crate) fn layout(&self) -> &Layout {
        self.layout
    }

    /// The containers that hold CPUs.
    pub fn owners(&self) -> Vec<Tenant> {
        let unreadable = self.corrupt.iter().filter(|(_, cpus)| !cpus.is_empty());
        let unreadable = unreadable.map(|(corrupt, cpus)| Tenant {
            name: format!("the unreadable record {:?}", corrupt.path),
            placement: Placement { class: Class::Reserved, cpus: cpus.clone() },
        });
        self.owners.iter().map(|owner| owner.tenant()).chain(unreadable).collect()
    }

    /// Every live container. Fails while any record is unreadable, for then nobody knows which
    /// CPUs are free or who would have to leave them.
    pub fn tenants(&self) -> Result<Vec<Tenant>, Error> {
        let pool = self.pool()?;
        let mut corrupt = self.corrupt.iter().map(|(corrupt, _)| corrupt).chain(&pool.corrupt);
        match corrupt.next() {
            Some(corrupt) => Err(corrupt.clone().into()),
            None => Ok([self.owners(), self.neighbours(&pool)?].concat()),
        }
    }

    /// Fails if another container has, or is about to have, processes in `cgroup` or above it. The
    /// end of a container takes its whole subtree along.
    pub fn check_vacant(&self, cgroup: &Cgroup) -> Result<(), Error> {
        self.check_unclaimed(cgroup.path())?;
        if cgroup.is_populated()? {
            return Err(Error::CgroupInUse(cgroup.path().clone()));
        }
        Ok(())
    }

    /// Fails if `cgroup`, or one above it, is a live container's.
    pub(crate) fn check_unclaimed(&self, cgroup: &CgroupPath) -> Result<(), Error> {
        for path in std::iter::successors(Some(cgroup.clone()), CgroupPath::parent) {
            if let Some(Ok(claim)) = self.ledger.claim(&path)?
                && self.is_alive(&claim)?
            {
                return Err(Error::CgroupInUse(path));
            }
        }
        Ok(())
    }

    /// Records a new container, clears its CPUs if it reserves them, and has `prepare` give them to
    /// its cgroup. Returns those CPUs.
    pub(crate) fn book(
        &mut self,
        claim: Claim,
        prepare: impl FnOnce(&Cgroup, &CpuSet) -> Result<(), Error>,
    ) -> Result<CpuSet, Error> {
        let (cgroup, cpus) = (self.cgroup(&claim), self.due(&claim)?);
        self.remove(&claim.cgroup)?;
        self.store(&claim)?;
        if claim.placement.class == Class::Reserved {
            self.owners.push(claim.clone());
            self.shrink_pool()?;
        }
        prepare(&cgroup, &cpus)?;
        self.isolate(&claim)?;
        Ok(cpus)
    }

    /// The claim on a cgroup, alive or not.
    pub(crate) fn claim_on(&self, cgroup: &CgroupPath) -> Result<Option<Claim>, Error> {
        Ok(self.ledger.claim(cgroup)?.transpose()?)
    }

    /// The claim of the container with this cgroup and bundle.
    pub fn claim(&self, cgroup: &CgroupPath, bundle: &Path) -> Result<Claim, Error> {
        let claim = self.claim_on(cgroup)?.filter(|claim| claim.bundle == bundle);
        claim.ok_or_else(|| Error::NotRecorded(cgroup.clone()))
    }

    /// Replaces the record of an unreserved container, and moves it accordingly.
    pub fn change(&self, record: &Record) -> Result<(), Error> {
        self.store(&record.clone().into())?;
        self.fit(record)
    }

    /// Sets a container's cpuset to what it is due now.
    pub fn fit(&self, record: &Record) -> Result<(), Error> {
        let owner = self.owners.iter().find(|owner| owner.cgroup == record.cgroup);
        let terms = owner.map(|owner| owner.terms.clone()).unwrap_or_default();
        let claim = Claim { record: record.clone(), terms };
        self.cgroup(record).set_cpus(&self.due(&claim)?)?;
        self.isolate(&claim)
    }

    /// Moves a reservation to other CPUs. In between it holds both sets.
    pub(crate) fn relocate(&mut self, old: &Claim, cpus: &CpuSet) -> Result<(), Error> {
        // The last attempt may have been cut short while it held both.
        if old.placement.cpus == *cpus {
            return self.shrink_pool().and_then(|()| self.fit(old));
        }
        let (mut both, mut new) = (old.clone(), old.clone());
        both.record.placement.cpus = &old.placement.cpus | cpus;
        (new.record.placement.cpus, new.terms.bound) = (cpus.clone(), cpus.clone());
        self.store(&both)?;
        self.replace_owner(&both);
        let moved = self.shrink_pool().and_then(|()| self.rejoin(old)).and_then(|()| {
            self.replace_owner(&new);
            self.fit(&new)
        });
        let kept = if moved.is_ok() { &new } else { old };
        self.replace_owner(kept);
        if moved.is_err() {
            self.rejoin(&both)?;
            self.fit(old)?;
        }
        self.regrow_pool(&(&both.placement.cpus - &kept.placement.cpus))?;
        self.store(kept).and(moved)
    }

    /// Whether `cgroup`, or one below it, has passed to a container with another bundle. That can
    /// happen as soon as it is empty.
    pub fn is_reassigned(&self, cgroup: &Cgroup, bundle: &Path) -> Result<bool, Error> {
        for path in cgroup.subtree()? {
            if self.is_anothers(&path, bundle)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Keeps a container's record alive, and so its cgroup its own, while this process lives.
    pub fn hold(&self, cgroup: &CgroupPath, bundle: &Path) -> Result<(), Error> {
        if let Ok(mut claim) = self.claim(cgroup, bundle) {
            claim.record.creator = Creator::current()?;
            self.store(&claim)?;
        }
        Ok(())
    }

    /// Forgets a container whose processes are gone, and returns its CPUs to the pool. Doing so
    /// twice is harmless.
    pub fn leave(&mut self, cgroup: &CgroupPath, bundle: &Path) -> Result<(), Error> {
        if self.is_anothers(cgroup, bundle)? {
            return Ok(());
        }
        if let Some(at) = self.owners.iter().position(|owner| owner.cgroup == *cgroup) {
            let owner = self.owners.remove(at);
            return self.release(&[owner]);
        }
        // Its record may be unreadable, or have been pruned by a release that knows no partitions.
        let dir = self.layout.cgroup(cgroup.clone());
        // The container may have been able to write anything there.
        let partitioned = &dir.partitioned()? - &self.partitioned();
        if !partitioned.is_empty() {
            dir.rejoin(&partitioned)?;
        }
        let file = self.ledger.path(Shelf::Reserved, cgroup);
        if let Some(at) = self.corrupt.iter().position(|(corrupt, _)| corrupt.path == file) {
            self.corrupt.remove(at);
            self.regrow_pool(&dir.effective_cpus()?)?;
        }
        match self.ledger.claim(cgroup)? {
            Some(Ok(claim)) => self.bury(&claim),
            _ => self.remove(cgroup),
        }
    }

    /// Every live claim. The records of dead ones are removed on the way.
    pub fn claims(&self) -> Result<Vec<Claim>, Error> {
        Ok([&self.owners[..], &self.pool()?.live].concat())
    }

    /// Whether the engine has chosen the CPUs of some reservation.
    pub(crate) fn has_adoptions(&self) -> bool {
        self.owners.iter().any(|owner| owner.terms.adopted.is_some())
    }

    /// The CPUs that the parent of `cgroup` would pass down if no reservation had a partition.
    pub(crate) fn within(&self, cgroup: &Cgroup) -> Result<CpuSet, Error> {
        let (effective, partitioned) = (cgroup.cpus_of_parent()?, self.partitioned());
        if partitioned.is_empty() {
            return Ok(effective);
        }
        Ok(&effective | &cgroup.permitted(partitioned)?)
    }

    pub(crate) fn store(&self, claim: &Claim) -> Result<(), Error> {
        if claim.placement.class != Class::Reserved {
            self.pool.take();
        }
        Ok(self.ledger.store(claim)?)
    }

    /// Gives back what reservations held that are no longer among the owners.
    fn release(&self, gone: &[Claim]) -> Result<(), Error> {
        for claim in gone {
            // One partition that cannot be ended must not keep the rest from being released.
            self.rejoin(claim)
                .unwrap_or_else(|error| log::warn!("{}: {}", claim.cgroup, chain(&error)));
        }
        self.regrow_pool(&gone.iter().map(|claim| &claim.placement.cpus).sum())?;
        gone.iter().try_for_each(|claim| self.bury(claim))
    }

    /// Removes a dead record. The cgroup of a container that never came has nobody else to remove it.
    fn bury(&self, claim: &Claim) -> Result<(), Error> {
        if claim.terms.lease.is_some_and(|lease| lease.has_cgroup) {
            self.cgroup(claim).remove().unwrap_or_else(|error| log::warn!("{}", chain(&error)));
        }
        self.remove(&claim.cgroup)
    }

    fn remove(&self, cgroup: &CgroupPath) -> Result<(), Error> {
        self.pool.borrow_mut().take_if(|pool| pool.mentions(cgroup));
        Ok(self.ledger.remove(cgroup)?)
    }

    fn replace_owner(&mut self, claim: &Claim) {
        self.owners.retain(|owner| owner.cgroup != claim.cgroup);
        self.owners.push(claim.clone());
    }

    /// A scope that a runtime has yet to open is isolated when it is fitted.
    fn isolate(&self, claim: &Claim) -> Result<(), Error> {
        let cgroup = self.cgroup(claim);
        if claim.terms.partition && cgroup.exists() {
            let unbalanced = Topology::read_outline()?.isolated;
            cgroup.isolate(&claim.own_cpus(), &claim.terms.idle, &unbalanced)?;
        }
        Ok(())
    }

    fn rejoin(&self, claim: &Claim) -> Result<(), Error> {
        if claim.terms.partition {
            self.cgroup(claim).rejoin(&claim.placement.cpus)?;
        }
        Ok(())
    }

    fn is_anothers(&self, cgroup: &CgroupPath, bundle: &Path) -> Result<bool, Error> {
        Ok(matches!(self.ledger.claim(cgroup)?, Some(Ok(claim)) if claim.bundle != bundle))
    }

    /// A creator exits only after it has populated the cgroup. So the cgroup is looked at again
    /// after the creator is seen dead, or a handover between the two looks would be missed.
    fn is_alive(&self, claim: &Claim) -> Result<bool, Error> {
        let cgroup = self.cgroup(claim);
        if cgroup.is_populated()? {
            return Ok(true);
        }
        if let Some(lease) = claim.terms.lease {
            return Ok(lease.is_running() && (!lease.has_cgroup || cgroup.exists()));
        }
        Ok(match claim.creator.is_alive()? {
            Some(true) => true,
            // On v1, a runtime can have put the container on this path in the cpuset hierarchy alone.
            Some(false) if self.layout.version() == Version::V1 => {
                cgroup.is_populated()? || !cgroup.processes()?.is_empty()
            }
            Some(false) => cgroup.is_populated()?,
            None => cgroup.exists(),
        })
    }

    fn reserved(&self) -> CpuSet {
        let unreadable = self.corrupt.iter().map(|(_, cpus)| cpus);
        self.owners.iter().map(|owner| &owner.placement.cpus).chain(unreadable).sum()
    }

    fn partitioned(&self) -> CpuSet {
        let isolated = self.owners.iter().filter(|owner| owner.terms.partition);
        isolated.map(|owner| &owner.placement.cpus).sum()
    }

    fn cgroup(&self, record: &Record) -> Cgroup {
        record.cgroup_in(self.layout)
    }
}
