//! Changes to the claims, each under the ledger's lock and followed by its effects on the host.
//!
//! Any step can be the last before a crash. A reservation is recorded before its first effect, and
//! its record is removed only after its last effect has been undone. So whoever takes the lock next
//! finds a stale record, and finishes the work.

use std::collections::BTreeSet;
use std::fmt;
use std::path::Path;

use berth_cgroups::Driver;
use berth_config::{CgroupPath, CpuSet};
use berth_placement::PlacedContainer;
use berth_sys::{DirWatch, describe, files};

use crate::claim::{Claim, Terms};
use crate::claims::Claims;
use crate::effects::shim_affinity::{Affinity, ShimAffinity};
use crate::effects::{Effect, Effects, OnFailure, Released};
use crate::error::{Error, failpoint};
use crate::events::{Event, Kind};
use crate::process_id::ProcessId;
use crate::shims::{self, Shim};
use crate::store::Folder;
use crate::{corrupt_records, grants, pool, rebuild};

/// The ledger, locked for as long as this value lives. A method that changes a claim gives the lock
/// up while it calls systemd or walks a container's cgroups.
pub struct Ledger<'a> {
    pub(crate) claims: Claims<'a>,
    pub(crate) effects: Effects<'a>,
    /// Cgroups with a deferred cpuset, which could not be listed on the disk.
    pub(crate) unsaved: BTreeSet<CgroupPath>,
    /// Whether this process has deferred any.
    pub(crate) has_deferred: bool,
    /// What it has waited for CPUs with. That is slow to close, so it is dropped after the lock.
    pub(crate) watch: Option<DirWatch>,
}

// Reading.
impl Ledger<'_> {
    /// The claim on a cgroup, live or stale.
    pub fn find(&self, cgroup: &CgroupPath) -> Result<Option<Claim>, Error> {
        Ok(self.claims.store.claim(cgroup)?.transpose()?)
    }

    /// The claim of the container with this cgroup and bundle.
    pub fn claim(&self, cgroup: &CgroupPath, bundle: &Path) -> Result<Claim, Error> {
        let claim = self.find(cgroup)?.filter(|claim| claim.bundle == bundle);
        claim.ok_or_else(|| Error::NotRecorded(cgroup.clone()))
    }

    /// Every live claim. The stale ones are removed.
    pub fn live_claims(&mut self) -> Result<Vec<Claim>, Error> {
        self.load_pool()?;
        self.claims.of_containers()
    }

    /// The containers that have reserved CPUs.
    pub fn reservations(&self) -> Vec<PlacedContainer> {
        self.claims.reservations()
    }

    /// Every live container, with the CPUs that it has now. Fails while any record is unreadable.
    pub fn placed_containers(&mut self) -> Result<Vec<PlacedContainer>, Error> {
        self.load_pool()?;
        pool::placed_containers(&self.claims, |_| true)
    }

    /// Fails if another container has, or is about to have, processes in `cgroup` or above it.
    /// Deleting a container kills its whole subtree.
    pub fn check_unused(&self, cgroup: &CgroupPath) -> Result<(), Error> {
        self.check_unclaimed(cgroup)?;
        if self.claims.host.is_populated(cgroup)? {
            return Err(Error::CgroupInUse(cgroup.clone()));
        }
        Ok(())
    }

    /// Fails if `cgroup`, or one above it, has a live claim.
    pub fn check_unclaimed(&self, cgroup: &CgroupPath) -> Result<(), Error> {
        for path in std::iter::successors(Some(cgroup.clone()), CgroupPath::parent) {
            if let Some(Ok(claim)) = self.claims.store.claim(&path)?
                && self.claims.host.is_alive(&claim)?
            {
                return Err(Error::CgroupInUse(path));
            }
        }
        Ok(())
    }
}

// Adding and changing claims.
impl Ledger<'_> {
    /// Records a new container, clears its CPUs if it reserves them, and calls `prepare_cgroup` to
    /// give them to its cgroup. Returns those CPUs. For a scope, that call is made without the lock.
    pub fn commit_claim(
        &mut self,
        claim: &Claim,
        prepare_cgroup: impl FnOnce(&CpuSet) -> Result<(), berth_cgroups::Error>,
    ) -> Result<CpuSet, Error> {
        let mut cpus = pool::desired_cpus(&self.claims, claim)?;
        self.remove_record(&claim.cgroup)?;
        grants::bind(claim)?;
        self.write_record(claim)?;
        if claim.is_reserved() {
            self.claims.reserved.push(claim.clone());
            self.update_holds(&[])?;
            self.record_event(claim, self.reservation_event(claim));
        }
        failpoint("ledger.evict")?;
        if claim.is_reserved() {
            self.evict_for(claim)?;
        }
        failpoint("ledger.prepare_cgroup")?;
        match claim.driver {
            // From the first write on, Nomad's writes can be told from berth's.
            Driver::Cgroupfs if claim.terms.managed.is_some() => {
                prepare_cgroup(&cpus)?;
                self.reconcile_cpuset(claim)?
            }
            Driver::Cgroupfs => prepare_cgroup(&cpus)?,
            Driver::Systemd => cpus = self.prepare_scope(claim, &cpus, prepare_cgroup)?,
        }
        // The ledger may have been lost while the lock was not held.
        self.claim(&claim.cgroup, &claim.bundle)?;
        self.effects.isolation.apply(&self.claims, claim)?;
        Ok(cpus)
    }

    fn reservation_event(&self, claim: &Claim) -> Event {
        let event = Event::of(Kind::Reserved, claim);
        match self.claims.sharing_with(claim).first() {
            Some(other) => {
                event.because(&format!("beside {}, which is still running", other.name()))
            }
            None => event,
        }
    }

    /// Returns the CPUs that the scope has afterwards. They differ from `cpus` if a reservation has
    /// come or gone meanwhile, and the container has then run nothing yet.
    fn prepare_scope(
        &mut self,
        claim: &Claim,
        cpus: &CpuSet,
        prepare: impl FnOnce(&CpuSet) -> Result<(), berth_cgroups::Error>,
    ) -> Result<CpuSet, Error> {
        self.unlocked(|| prepare(cpus))??;
        let applied = self.effects.container.apply(&self.claims, claim);
        self.list_deferred(None).and(applied)?;
        self.write_deferred_of(claim)?;
        pool::desired_cpus(&self.claims, claim)
    }

    /// Replaces a container's record, and reconciles its cpuset. The claim must have the CPUs that
    /// it had if it is a reservation.
    pub fn update_claim(&mut self, claim: &Claim) -> Result<(), Error> {
        self.write_record(claim)?;
        self.reconcile_cpuset(claim)
    }

    /// Sets a container's cpuset, and its partition, to what its claim calls for now.
    pub fn reconcile_cpuset(&mut self, claim: &Claim) -> Result<(), Error> {
        let applied = self.effects.container.apply(&self.claims, claim);
        self.list_deferred(None).and(applied)?;
        self.write_deferred_of(claim)?;
        self.effects.isolation.apply(&self.claims, claim)
    }

    /// Moves everything else off the reserved CPUs, or fails. The kernel gives an exclusive CPU to one
    /// cgroup only, so a reservation that has some of them too loses its partition meanwhile.
    pub(crate) fn evict_for(&mut self, claim: &Claim) -> Result<(), Error> {
        let sharing = self.claims.sharing_with(claim);
        if let Some(other) = sharing.iter().find(|it| it.terms.partition || claim.terms.partition) {
            let (a, b) = (claim.name(), other.name());
            log::warn!("{a} and {b} share CPUs, which the host can use until one of them ends");
        }
        let sharing = Vec::from_iter(sharing.into_iter().map(Released::from));
        self.effects.isolation.undo(&self.claims, &sharing, OnFailure::Stop)?;
        self.write_deferred_after(|ledger| {
            ledger.load_pool()?;
            let applied = ledger.effects.evictions.apply(&ledger.claims, claim);
            ledger.list_deferred(None).and(applied)
        })
    }

    /// Replaces a container's record, with no effect on the host. A reservation must keep its CPUs.
    pub fn write_record(&mut self, claim: &Claim) -> Result<(), Error> {
        if !claim.is_reserved() {
            self.claims.pool.take();
        }
        Ok(self.claims.store.write(claim)?)
    }
}

// Removing claims.
impl Ledger<'_> {
    /// Removes the claim of a container whose processes are gone, and returns its CPUs to the pool.
    /// Doing so twice is harmless.
    pub fn release(&mut self, cgroup: &CgroupPath, bundle: &Path) -> Result<(), Error> {
        self.relock()?;
        self.remove_claim(cgroup, bundle)?;
        self.write_deferred_or_warn()
    }

    fn remove_claim(&mut self, cgroup: &CgroupPath, bundle: &Path) -> Result<(), Error> {
        if self.claims.store.is_claimed_by_another(cgroup, bundle)? {
            return Ok(());
        }
        if let Some(at) = self.claims.reserved.iter().position(|claim| claim.cgroup == *cgroup) {
            let claim = self.claims.reserved.remove(at);
            return self.release_reservations(&[claim]);
        }
        self.release_unrecorded(cgroup)?;
        match self.claims.store.claim(cgroup)? {
            Some(Ok(claim)) => self.remove_stale_claim(&claim),
            _ => self.remove_record(cgroup),
        }
    }

    /// Restores the records that are missing, removes the unreadable ones of containers that have
    /// ended, and gives every container and shim the CPUs that it should have.
    pub fn repair(&mut self) -> Result<(), Error> {
        let (host, state_dir) = (self.claims.host, self.claims.store.state_dir().to_owned());
        let found = self.unlocked(|| host.discover(&state_dir))??;
        if rebuild::restore(&self.claims.store, host, found)? {
            self.read()?;
        }
        self.load_pool()?;
        let reserved = self.claims.corrupt.iter().map(|(record, _)| record);
        for record in Vec::from_iter(reserved.chain(&self.claims.pool()?.corrupt).cloned()) {
            if corrupt_records::cgroup_of(&record, &self.claims.store, self.claims.host)?.is_none()
            {
                files::remove(&record.path)?;
                self.claims.corrupt.retain(|(other, _)| *other != record);
                self.claims.pool.take();
            }
        }
        // The neighbours come first, so that no owner gains a CPU that they have yet to leave.
        let mut result = self.return_to_pool(&[]).and_then(|()| self.write_deferred(Self::TIMEOUT));
        let owners = self.claims.reserved.iter().filter(|claim| claim.terms.moving.is_none());
        for cgroup in Vec::from_iter(owners.map(|claim| claim.cgroup.clone())) {
            self.relock()?;
            if let Some(claim) = self.claims.reserved.iter().find(|it| it.cgroup == cgroup).cloned()
            {
                result = result.and(self.reconcile_cpuset(&claim));
            }
        }
        result
    }

    /// Undoes the effects of reservations that are no longer among the live claims.
    pub(crate) fn release_reservations(&mut self, ended: &[Claim]) -> Result<(), Error> {
        let released = Vec::from_iter(ended.iter().map(Released::from));
        self.effects.isolation.undo(&self.claims, &released, OnFailure::Warn)?;
        self.return_to_pool(&released)?;
        self.effects.container.undo(&self.claims, &released, OnFailure::Warn)?;
        let had_shared = |it: &&Claim| ended.iter().any(|claim| claim.shares_cpus_with(it));
        self.claims.reserved.iter().filter(had_shared).for_each(|it| self.restore_isolation(it));
        failpoint("ledger.remove_record")?;
        let held = self.update_holds(ended)?;
        for claim in ended {
            if !held.contains(claim) {
                self.record_event(claim, Event::of(Kind::Released, claim));
            }
            self.remove_records_of(claim)?;
        }
        Ok(())
    }

    /// Gives a reservation the partition that it has had to do without.
    pub(crate) fn restore_isolation(&self, claim: &Claim) {
        if let Err(error) = self.effects.isolation.apply(&self.claims, claim) {
            log::warn!("{} has not regained its partition: {}", claim.name(), describe(&error));
        }
    }

    /// Undoes what the kernel shows of a reservation whose record is unreadable or missing.
    fn release_unrecorded(&mut self, cgroup: &CgroupPath) -> Result<(), Error> {
        let host = self.claims.host;
        // The container may have written another's CPUs to its own `cpuset.cpus.exclusive`.
        let cpus = &host.partition_cpus(cgroup)? - &self.claims.partition_cpus();
        if !cpus.is_empty() {
            let released =
                Released::unrecorded(cgroup, cpus, Terms { partition: true, ..Terms::default() });
            self.effects.isolation.undo(&self.claims, &[released], OnFailure::Stop)?;
        }
        let file = self.claims.store.path(Folder::Reserved, cgroup);
        if let Some(at) = self.claims.corrupt.iter().position(|(record, _)| record.path == file) {
            self.claims.corrupt.remove(at);
            let cpus = corrupt_records::cpus_in(cgroup, host)?;
            self.return_to_pool(&[Released::unrecorded(cgroup, cpus, Terms::default())])?;
        }
        Ok(())
    }

    fn return_to_pool(&mut self, released: &[Released]) -> Result<(), Error> {
        self.load_pool()?;
        let undone = self.effects.evictions.undo(&self.claims, released, OnFailure::Warn);
        self.list_deferred(None).and(undone)
    }

    /// Reads the unreserved containers' records, unless they have been, and removes the stale ones.
    fn load_pool(&mut self) -> Result<(), Error> {
        self.claims.pool()?;
        self.remove_stale_pooled()
    }

    /// Removes the stale records that reading the pool has found, if it has been read.
    pub(crate) fn remove_stale_pooled(&mut self) -> Result<(), Error> {
        let Some(mut pool) = self.claims.pool.take() else { return Ok(()) };
        for claim in std::mem::take(&mut pool.stale) {
            self.remove_stale_claim(&claim)?;
        }
        self.claims.pool = pool.into();
        Ok(())
    }

    /// For a container that has no processes left.
    fn remove_stale_claim(&mut self, claim: &Claim) -> Result<(), Error> {
        self.effects.container.undo(&self.claims, &[claim.into()], OnFailure::Warn)?;
        self.remove_records_of(claim)
    }

    fn remove_records_of(&mut self, claim: &Claim) -> Result<(), Error> {
        claim.execs_claim().iter().try_for_each(|execs| self.remove_record(&execs.cgroup))?;
        self.remove_record(&claim.cgroup)
    }

    fn remove_record(&mut self, cgroup: &CgroupPath) -> Result<(), Error> {
        if self.claims.pool.get().is_some_and(|pool| pool.may_include(cgroup)) {
            self.claims.pool.take();
        }
        Ok(self.claims.store.remove(cgroup)?)
    }
}

// The list of shims.
impl Ledger<'_> {
    /// Lists the shim of a bundle, and moves it off the CPUs that are reserved now. `affinity` is
    /// the one that it was started with.
    pub fn register_shim(&self, bundle: &Path, pid: u32, affinity: &CpuSet) -> Result<(), Error> {
        let avoids = &(&self.claims.host.online_cpus()? - affinity) - &self.claims.partition_cpus();
        let shim = Shim { process: ProcessId::of(pid)?, avoids };
        shims::add(&self.claims.store, bundle, &shim)?;
        match self.claims.reserved_cpus() {
            reserved if reserved.is_empty() => Ok(()),
            reserved => {
                ShimAffinity.apply(&Affinity { server: pid, avoids: shim.avoids, reserved })
            }
        }
    }

    /// Takes the shim of a bundle off the list. Doing so twice is harmless.
    pub fn unregister_shim(&self, bundle: &Path) -> Result<(), Error> {
        Ok(shims::remove(&self.claims.store, bundle)?)
    }
}

impl fmt::Debug for Ledger<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ledger").field("reserved", &self.claims.reserved).finish_non_exhaustive()
    }
}
