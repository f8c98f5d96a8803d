//! The live claims, as read from the store. Nothing here changes a record or the host.

use std::cell::OnceCell;

use berth_config::{CgroupPath, CpuSet};
use berth_placement::{Class, PlacedContainer, Placement};

use crate::claim::Claim;
use crate::corrupt_records;
use crate::error::Error;
use crate::holds::{self, Hold};
use crate::host::Host;
use crate::store::{CorruptRecord, Folder, Store};

/// The claims that count at this moment.
pub struct Claims<'a> {
    pub store: Store,
    pub host: &'a dyn Host,
    pub reserved: Vec<Claim>,
    /// Reservations that cannot be read, each with the CPUs that it is taken to have.
    pub corrupt: Vec<(CorruptRecord, CpuSet)>,
    /// Read when first needed: an unreserved container's create does not need it.
    pub pool: OnceCell<Records>,
}

/// The records of one folder, by their state.
#[derive(Debug, Default)]
pub struct Records {
    pub live: Vec<Claim>,
    /// Of containers that have ended.
    pub stale: Vec<Claim>,
    pub corrupt: Vec<CorruptRecord>,
}

impl Records {
    fn read(store: &Store, host: &dyn Host, folder: Folder) -> Result<Self, Error> {
        let mut records = Self::default();
        for entry in store.claims(folder)? {
            match entry {
                Ok(claim) if host.is_alive(&claim)? => records.live.push(claim),
                Ok(claim) => records.stale.push(claim),
                Err(corrupt) => records.corrupt.push(corrupt),
            }
        }
        Ok(records)
    }

    /// Whether the record of `cgroup` may be among these.
    pub fn may_include(&self, cgroup: &CgroupPath) -> bool {
        !self.corrupt.is_empty()
            || self.live.iter().chain(&self.stale).any(|it| it.cgroup == *cgroup)
    }
}

impl<'a> Claims<'a> {
    /// Also returns the reservations that are stale.
    pub fn read(store: Store, host: &'a dyn Host) -> Result<(Self, Vec<Claim>), Error> {
        let mut claims = Self::unread(store, host);
        claims.reread().map(|stale| (claims, stale))
    }

    /// Has no claims until [`reread`](Self::reread) is called.
    pub fn unread(store: Store, host: &'a dyn Host) -> Self {
        Self { store, host, reserved: Vec::new(), corrupt: Vec::new(), pool: OnceCell::new() }
    }

    /// Returns the reservations that are stale.
    pub fn reread(&mut self) -> Result<Vec<Claim>, Error> {
        let (store, host) = (&self.store, self.host);
        let Records { live, stale, corrupt } = Records::read(store, host, Folder::Reserved)?;
        let with_cpus =
            |record| corrupt_records::cpus_of(&record, store, host).map(|it| (record, it));
        self.corrupt = corrupt.into_iter().map(with_cpus).collect::<Result<_, _>>()?;
        (self.reserved, self.pool) = (live, OnceCell::new());
        Ok(stale)
    }

    /// The pinned and shared containers.
    pub fn pool(&self) -> Result<&Records, Error> {
        if let Some(pool) = self.pool.get() {
            return Ok(pool);
        }
        let pool = Records::read(&self.store, self.host, Folder::Pooled)?;
        Ok(self.pool.get_or_init(|| pool))
    }

    /// The reservations, then the others.
    pub fn all(&self) -> Result<Vec<Claim>, Error> {
        Ok([&self.reserved[..], &self.pool()?.live].concat())
    }

    /// The claims of containers: all but those of execs, and the temporary ones of moves.
    pub fn of_containers(&self) -> Result<Vec<Claim>, Error> {
        Ok(self
            .all()?
            .into_iter()
            .filter(|it| it.terms.moving.is_none() && !it.terms.of_execs)
            .collect())
    }

    /// The holds that no container uses.
    pub fn idle_holds(&self) -> Result<Vec<Hold>, Error> {
        let holds = holds::review(&self.store, &self.reserved, &[])?.into_iter();
        Ok(holds.filter(|(_, state)| state.is_idle()).map(|(hold, _)| hold).collect())
    }

    /// The other reservations that have some of the CPUs of `claim`.
    pub fn sharing_with(&self, claim: &Claim) -> Vec<&Claim> {
        self.reserved.iter().filter(|other| other.shares_cpus_with(claim)).collect()
    }

    /// The reservations as placement sees them, unreadable ones included.
    pub fn reservations(&self) -> Vec<PlacedContainer> {
        let unreadable = self.corrupt.iter().filter(|(_, cpus)| !cpus.is_empty());
        let unreadable = unreadable.map(|(record, cpus)| PlacedContainer {
            name: format!("the unreadable record {:?}", record.path),
            placement: Placement { class: Class::Reserved, cpus: cpus.clone() },
        });
        self.reserved.iter().map(Claim::placed).chain(unreadable).collect()
    }

    /// Every reserved CPU, idle siblings included.
    pub fn reserved_cpus(&self) -> CpuSet {
        let unreadable = self.corrupt.iter().map(|(_, cpus)| cpus);
        self.reserved.iter().map(|claim| &claim.placement.cpus).chain(unreadable).sum()
    }

    /// The reserved CPUs that are in partitions.
    pub fn partition_cpus(&self) -> CpuSet {
        let isolated = self.reserved.iter().filter(|claim| claim.terms.partition);
        isolated.map(|claim| &claim.placement.cpus).sum()
    }

    /// `pinned`, without the CPUs that its parent lacks, if the kernel would take it so and leave some.
    /// kubelet's shared pool has such CPUs wherever `kubepods` has been narrowed.
    pub fn fit_to_parent(&self, pinned: CpuSet, of_parent: &CpuSet) -> Result<CpuSet, Error> {
        if !self.host.allows_wider_children() || !pinned.intersects(of_parent) {
            return Ok(pinned);
        }
        Ok(&pinned - &(&self.host.online_cpus()? - of_parent))
    }

    /// The CPUs that the parent of `cgroup` would pass down if no reservation had a partition.
    pub fn cpus_below_parent(&self, cgroup: &CgroupPath) -> Result<CpuSet, Error> {
        let (effective, partitions) = (self.host.cpus_of_parent(cgroup)?, self.partition_cpus());
        if partitions.is_empty() {
            return Ok(effective);
        }
        Ok(&effective | &self.host.allowed_by_ancestors(cgroup, partitions)?)
    }
}
