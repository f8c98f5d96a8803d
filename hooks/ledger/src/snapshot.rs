//! Reading the ledger without its lock.

use std::fmt;
use std::path::Path;

use berth_cgroups::{Cgroup, Driver, Layout};
use berth_config::settings::Settings;
use berth_config::{CgroupPath, CpuSet};

use crate::claim::Claim;
use crate::claims::Claims;
use crate::error::Error;
use crate::events::Event;
use crate::holds::{self, Hold, State};
use crate::host_values::Update;
use crate::plan::{ContainerRef, Plan};
use crate::store::{CorruptRecord, Store};
use crate::waiters::{self, Waiter};
use crate::{decision, grants, pool, rebuild, shims};

/// The ledger as it was at one moment. It takes no lock, so it can see a change halfway, and it
/// answers even while a change hangs.
pub struct Snapshot<'a> {
    claims: Claims<'a>,
    layout: &'a Layout,
    stale: Vec<Claim>,
}

impl<'a> Snapshot<'a> {
    /// Reads the ledger under `state_dir`.
    pub fn take(state_dir: &Path, layout: &'a Layout) -> Result<Self, Error> {
        let (claims, stale) = Claims::read(Store::unlocked(state_dir), layout)?;
        claims.pool()?;
        Ok(Self { claims, layout, stale })
    }

    /// Every live claim.
    pub fn claims(&self) -> Result<Vec<Claim>, Error> {
        self.claims.of_containers()
    }

    /// The holds that no container uses.
    pub fn idle_holds(&self) -> Result<Vec<Hold>, Error> {
        self.claims.idle_holds()
    }

    /// The events of the holds that have run out since the lock was last taken, and that belong in
    /// the log in `log_dir`.
    pub fn unrecorded_events(&self, log_dir: &Path) -> Result<Vec<Event>, Error> {
        let mut holds = holds::review(&self.claims.store, &self.claims.reserved, &[])?;
        holds.retain(|(hold, state)| {
            *state == State::Expired && hold.last.log_dir.as_deref() == Some(log_dir)
        });
        holds.sort_by_key(|(hold, _)| hold.ends_at());
        Ok(holds.iter().map(|(hold, _)| Event::expired(hold)).collect())
    }

    /// How many CPUs the device plugin has granted to containers that have not reserved them now.
    pub fn unused_grants(&self) -> Result<usize, Error> {
        Ok(grants::unused_count(&self.claims)?)
    }

    /// The CPUs of the root cgroup, with those of berth's partitions. In a container they may be fewer
    /// than are online.
    pub fn cpus_of_root(&self) -> Result<CpuSet, Error> {
        let root = Cgroup::new(self.layout, CgroupPath::root(), Driver::Cgroupfs);
        Ok(&root.effective_cpus()? | &self.claims.partition_cpus())
    }

    /// The creates that wait for CPUs, in their order.
    pub fn waiters(&self) -> Result<Vec<Waiter>, Error> {
        Ok(waiters::ahead(&self.claims.store)?)
    }

    /// The reservations whose containers have ended, and whose CPUs nobody has released yet.
    pub fn stale_reservations(&self) -> &[Claim] {
        &self.stale
    }

    /// The records that cannot be read, each with the CPUs that it is taken to reserve.
    pub fn corrupt_records(&self) -> Result<Vec<(CorruptRecord, CpuSet)>, Error> {
        let pooled = self.claims.pool()?.corrupt.iter().map(|it| (it.clone(), CpuSet::default()));
        Ok(self.claims.corrupt.iter().cloned().chain(pooled).collect())
    }

    /// The running containers of which the ledger has lost its record. This searches the host.
    pub fn unrecorded(&self) -> Result<Vec<Claim>, Error> {
        let Claims { store, host, .. } = &self.claims;
        let missing = rebuild::unrecorded(store, *host, host.discover(store.state_dir())?)?;
        Ok(missing.into_iter().map(|found| found.claim).collect())
    }

    /// The CPUs that a container should have.
    pub fn desired_cpus(&self, claim: &Claim) -> Result<CpuSet, Error> {
        pool::desired_cpus(&self.claims, claim)
    }

    /// The pid of a container's shim, if it has one that is alive.
    pub fn shim_of(&self, claim: &Claim) -> Option<u32> {
        shims::pid_of(&self.claims.store, &claim.bundle)
    }

    /// Why a `claim` from [`decide`](Self::decide) has its CPUs, in sentences.
    pub fn explain(&self, plan: &Plan, claim: &Claim) -> Result<Vec<String>, Error> {
        decision::explain(&self.claims, plan, &plan.cgroup_in(self.layout), claim)
    }

    /// The host's values that are not what the reservations call for, each as a sentence.
    pub fn wrong_host_values(&self) -> Result<Vec<String>, Error> {
        Ok(Update::of(&self.claims)?
            .map(|update| update.differences())
            .transpose()?
            .unwrap_or_default())
    }

    /// The claim that a container would get.
    pub fn decide(
        &self,
        settings: &Settings,
        container: ContainerRef<'_>,
        plan: &Plan,
    ) -> Result<Claim, Error> {
        decision::decide(
            &self.claims,
            settings,
            container,
            plan,
            &plan.cgroup_in(self.layout),
            None,
        )
    }
}

impl fmt::Debug for Snapshot<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Snapshot").field("reserved", &self.claims.reserved).finish_non_exhaustive()
    }
}
