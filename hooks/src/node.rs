//! Changes to the node's CPUs, each under the ledger's lock.
//!
//! Every step can be the last before a crash. A reservation is recorded before any neighbour is
//! moved, and forgotten only after they have all been moved back, so that whoever next takes the
//! lock finds a dead record and finishes the job.

use std::path::Path;

use berth_config::{CgroupPath, CpuSet};

use crate::cgroup::systemd::Opening;
use crate::cgroup::{Cgroup, Layout};
use crate::ledger::{Corrupt, Creator, Ledger, Record, Shelf};
use crate::placement::{self, Class, Tenant};
use crate::{Error, Topology};

/// The node, locked, with the reservations that are alive.
#[derive(Debug)]
pub struct Node<'a> {
    ledger: Ledger,
    layout: &'a Layout,
    owners: Vec<Record>,
    /// Reservations whose CPUs are unknown.
    corrupt: Vec<Corrupt>,
}

impl<'a> Node<'a> {
    /// Waits for the lock, and gives back the CPUs of reservations that have died.
    pub fn lock(state_dir: &Path, layout: &'a Layout) -> Result<Self, Error> {
        let ledger = Ledger::lock(state_dir)?;
        let mut node = Self { ledger, layout, owners: Vec::new(), corrupt: Vec::new() };
        let mut dead = Vec::new();
        for entry in node.ledger.list(Shelf::Reserved)? {
            match entry {
                Ok(record) if node.is_alive(&record)? => node.owners.push(record),
                Ok(record) => dead.push(record.cgroup),
                Err(corrupt) => node.corrupt.push(corrupt),
            }
        }
        if !dead.is_empty() {
            node.regrow_pool()?;
            dead.iter().try_for_each(|cgroup| node.ledger.remove(cgroup))?;
        }
        Ok(node)
    }

    /// The containers that hold CPUs.
    pub fn owners(&self) -> Vec<Tenant> {
        self.owners.iter().map(Record::tenant).collect()
    }

    /// Every live container. Fails while any record is unreadable, for then nobody knows which
    /// CPUs are free or who would have to leave them.
    pub fn tenants(&self) -> Result<Vec<Tenant>, Error> {
        let (pooled, corrupt) = self.pooled()?;
        if let Some(Corrupt { path, problem }) = self.corrupt.iter().chain(&corrupt).next().cloned()
        {
            return Err(Error::CorruptRecord { path, problem });
        }
        Ok(self.owners.iter().chain(&pooled).map(Record::tenant).collect())
    }

    /// Fails if another container has, or is about to have, processes in `cgroup` or above it. The
    /// end of a container takes its whole subtree along.
    pub fn check_vacant(&self, cgroup: &Cgroup) -> Result<(), Error> {
        for path in std::iter::successors(Some(cgroup.path().clone()), CgroupPath::parent) {
            if let Some(Ok(record)) = self.ledger.find(&path)?
                && self.is_alive(&record)?
            {
                return Err(Error::CgroupInUse(path));
            }
        }
        if cgroup.is_populated()? {
            return Err(Error::CgroupInUse(cgroup.path().clone()));
        }
        Ok(())
    }

    /// Records a new container, clears its CPUs if it reserves them, and creates its cgroup.
    /// Returns the cgroup's CPUs.
    pub fn enter(&mut self, record: Record, opening: Option<&Opening>) -> Result<CpuSet, Error> {
        for corrupt in &self.corrupt {
            log::warn!("{:?} is unreadable, so its CPUs may be shared", corrupt.path);
        }
        let cgroup = self.cgroup(&record);
        let cpus = record.placement.current(&self.reserved());
        self.ledger.remove(&record.cgroup)?;
        self.ledger.put(&record)?;
        if record.placement.class == Class::Reserved {
            self.owners.push(record);
            self.fit_pool(Err)?;
        }
        cgroup.create(&cpus, opening)?;
        Ok(cpus)
    }

    /// The record of the container with this cgroup and bundle.
    pub fn record(&self, cgroup: &CgroupPath, bundle: &Path) -> Result<Record, Error> {
        match self.ledger.find(cgroup)? {
            Some(Ok(record)) if record.bundle == bundle => Ok(record),
            Some(Err(Corrupt { path, problem })) => Err(Error::CorruptRecord { path, problem }),
            Some(Ok(_)) | None => Err(Error::NotRecorded(cgroup.clone())),
        }
    }

    /// Replaces the record of an unreserved container, and moves it accordingly.
    pub fn change(&self, record: &Record) -> Result<(), Error> {
        self.ledger.put(record)?;
        self.fit(record)
    }

    /// Sets a container's cpuset to what it is due now.
    pub fn fit(&self, record: &Record) -> Result<(), Error> {
        self.cgroup(record).set_cpus(&record.placement.current(&self.reserved()))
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
        if let Ok(record) = self.record(cgroup, bundle) {
            self.ledger.put(&Record { creator: Creator::current()?, ..record })?;
        }
        Ok(())
    }

    /// Forgets a container whose processes are gone, and returns its CPUs to the pool. Doing so
    /// twice is harmless.
    pub fn leave(&mut self, cgroup: &CgroupPath, bundle: &Path) -> Result<(), Error> {
        if self.is_anothers(cgroup, bundle)? {
            return Ok(());
        }
        let file = self.ledger.path(Shelf::Reserved, cgroup);
        let before = self.owners.len() + self.corrupt.len();
        self.owners.retain(|owner| owner.cgroup != *cgroup);
        self.corrupt.retain(|corrupt| corrupt.path != file);
        if self.owners.len() + self.corrupt.len() < before {
            self.regrow_pool()?;
        }
        Ok(self.ledger.remove(cgroup)?)
    }

    fn is_anothers(&self, cgroup: &CgroupPath, bundle: &Path) -> Result<bool, Error> {
        Ok(matches!(self.ledger.find(cgroup)?, Some(Ok(record)) if record.bundle != bundle))
    }

    /// One container that cannot be moved back must not keep the CPUs from everybody.
    fn regrow_pool(&self) -> Result<(), Error> {
        if !self.corrupt.is_empty() {
            return Ok(()); // Growing could put neighbours on the unreadable record's CPUs.
        }
        self.fit_pool(|error| {
            log::warn!("a container did not regain its CPUs: {error}");
            Ok(())
        })
    }

    /// Sets every unreserved container's cpuset to what the reservations leave it.
    fn fit_pool(&self, on_failure: impl Fn(Error) -> Result<(), Error>) -> Result<(), Error> {
        let (reserved, online) = (self.reserved(), Topology::online()?);
        for record in self.pooled()?.0 {
            let cpus = &record.placement.current(&reserved) & &online;
            // An empty set means that its CPUs went offline, and the kernel has moved it.
            if !cpus.is_empty()
                && let Err(error) = self.cgroup(&record).set_cpus(&cpus)
            {
                on_failure(error)?;
            }
        }
        Ok(())
    }

    /// The live unreserved containers; the records of dead ones are removed on the way.
    fn pooled(&self) -> Result<(Vec<Record>, Vec<Corrupt>), Error> {
        let (mut live, mut corrupt) = (Vec::new(), Vec::new());
        for entry in self.ledger.list(Shelf::Pooled)? {
            match entry {
                Ok(record) if self.is_alive(&record)? => live.push(record),
                Ok(record) => self.ledger.remove(&record.cgroup)?,
                Err(unreadable) => corrupt.push(unreadable),
            }
        }
        Ok((live, corrupt))
    }

    /// A creator exits only after it has populated the cgroup. So the cgroup is looked at again
    /// after the creator is seen dead, or a handover between the two looks would be missed.
    fn is_alive(&self, record: &Record) -> Result<bool, Error> {
        let cgroup = self.cgroup(record);
        if cgroup.is_populated()? {
            return Ok(true);
        }
        Ok(match record.creator.is_alive()? {
            Some(alive) => alive || cgroup.is_populated()?,
            None => cgroup.exists(),
        })
    }

    fn reserved(&self) -> CpuSet {
        placement::reserved(&self.owners())
    }

    fn cgroup(&self, record: &Record) -> Cgroup {
        self.layout.cgroup(record.cgroup.clone()).with_driver(record.driver)
    }
}
