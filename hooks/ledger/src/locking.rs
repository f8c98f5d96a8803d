//! Taking the ledger's lock, and giving it up for as long as something slow is done.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use berth_cgroups::Layout;
use berth_sys::describe;

use crate::claim::Claim;
use crate::claims::Claims;
use crate::effects::Effects;
use crate::error::Error;
use crate::host::Host;
use crate::ledger::Ledger;
use crate::store::Store;
use crate::{detached, rebuild, waiters};

impl<'a> Ledger<'a> {
    /// How long one process may keep another waiting for the lock.
    pub const TIMEOUT: Duration = Store::TIMEOUT;
    /// The same for work that can be left for later, such as returning CPUs to the pool.
    pub const BRIEF_TIMEOUT: Duration = Duration::from_secs(1);

    /// Waits for the lock, and finishes what its last holders have left undone: it rebuilds a lost
    /// ledger, releases the reservations that are stale, and writes deferred cpusets.
    pub fn lock(state_dir: &Path, layout: &'a Layout) -> Result<Self, Error> {
        Self::lock_within(state_dir, layout, Self::TIMEOUT)
    }

    /// [`lock`](Self::lock), with another timeout than [`TIMEOUT`](Self::TIMEOUT).
    pub fn lock_within(
        state_dir: &Path,
        layout: &'a Layout,
        timeout: Duration,
    ) -> Result<Self, Error> {
        Self::open(Store::lock_within(state_dir, timeout)?, layout, Effects::on_host(layout))
    }

    pub(crate) fn open(
        store: Store,
        host: &'a dyn Host,
        effects: Effects<'a>,
    ) -> Result<Self, Error> {
        let claims = Claims::unread(store, host);
        let mut ledger =
            Self { claims, effects, unsaved: BTreeSet::new(), has_deferred: false, watch: None };
        ledger.read()?;
        ledger.adopt_deferred()?;
        // An interrupted move may have been waiting for one of those cpusets.
        if ledger.has_moves() && !ledger.has_deferred_cpusets() {
            ledger.read().and_then(|()| ledger.adopt_deferred())?;
        }
        if ledger.claims.reserved.iter().any(|claim| claim.terms.has_host_values()) {
            detached::need_watcher(ledger.claims.store.state_dir());
        }
        Ok(ledger)
    }

    /// Runs `slow` without the lock. The claims may have changed by the time that this returns.
    pub fn unlocked<T>(&mut self, slow: impl FnOnce() -> T) -> Result<T, Error> {
        self.claims.store.unlock();
        let result = slow();
        self.relock().map(|()| result)
    }

    /// Takes the lock again, if [`unlocked`](Self::unlocked) has failed to.
    pub(crate) fn relock(&mut self) -> Result<(), Error> {
        if self.claims.store.is_locked() {
            return Ok(());
        }
        self.claims.store.relock(Self::TIMEOUT)?;
        // Nothing may be decided from the claims as they were before.
        self.read().inspect_err(|_| self.claims.store.unlock())
    }

    /// Reads the claims afresh, and removes the reservations, holds and waiters that have ended.
    pub(crate) fn read(&mut self) -> Result<(), Error> {
        let Claims { store, host, .. } = &mut self.claims;
        let was_lost = rebuild::if_lost(store, *host, Self::TIMEOUT)?;
        let stale = self.claims.reread()?;
        let stale = self.finish_moves(stale)?;
        waiters::ahead(&self.claims.store)?;
        // The container of an unreadable or a lost record may have ended too.
        if was_lost || !stale.is_empty() || !self.claims.corrupt.is_empty() {
            self.release_reservations(&stale)?;
        }
        self.restore_lost_partitions()?;
        self.restore_claims_of_execs();
        self.update_holds(&[]).map(drop)
    }

    /// Such a claim follows from its container's, so it is written again if it is missing or unreadable.
    fn restore_claims_of_execs(&mut self) {
        for execs in Vec::from_iter(self.claims.reserved.iter().filter_map(Claim::execs_claim)) {
            if !matches!(self.find(&execs.cgroup), Ok(Some(_))) {
                let restored = self
                    .write_record(&execs)
                    .and_then(|()| self.effects.container.apply(&self.claims, &execs));
                restored.unwrap_or_else(|error| {
                    log::warn!("restore the record of {}: {}", execs.name(), describe(&error))
                });
            }
        }
    }

    /// A shim of commit 4b80264 that removes a record leaves another reservation of the same CPUs
    /// without its partition.
    fn restore_lost_partitions(&self) -> Result<(), Error> {
        let Claims { host, reserved, .. } = &self.claims;
        for claim in reserved.iter().filter(|claim| claim.terms.partition && !self.has_moves()) {
            let cgroup = claim.cpuset_cgroup();
            if host.partition_cpus(&cgroup)?.is_empty()
                && host.is_populated(&claim.cgroup)?
                && host.effective_cpus(&cgroup)? == claim.own_cpus()
            {
                self.restore_isolation(claim);
            }
        }
        Ok(())
    }
}
