//! The interface for records without terms. berth itself has no use for it, but other programs may.

use std::path::Path;

use berth_config::{CgroupPath, CpuSet};

use crate::cgroup::systemd::Opening;
use crate::files::FileError;
use crate::ledger::{Corrupt, Ledger, Record, Shelf};
use crate::{Error, Node};

impl Ledger {
    /// [`claims`](Self::claims), without their terms.
    pub fn list(&self, shelf: Shelf) -> Result<Vec<Result<Record, Corrupt>>, FileError> {
        Ok(self.claims(shelf)?.into_iter().map(|entry| Ok(entry?.record)).collect())
    }

    /// [`claim`](Self::claim), without its terms.
    pub fn find(&self, cgroup: &CgroupPath) -> Result<Option<Result<Record, Corrupt>>, FileError> {
        Ok(self.claim(cgroup)?.map(|entry| Ok(entry?.record)))
    }

    /// [`store`](Self::store), for a claim without terms.
    pub fn put(&self, record: &Record) -> Result<(), FileError> {
        self.store(&record.clone().into())
    }
}

impl Node<'_> {
    /// Records a new container, clears its CPUs if it reserves them, and creates its cgroup.
    /// Returns the cgroup's CPUs.
    pub fn enter(&mut self, record: Record, opening: Option<&Opening>) -> Result<CpuSet, Error> {
        self.book(record.into(), |cgroup, cpus| cgroup.create(cpus, opening))
    }

    /// [`claim`](Self::claim), without its terms.
    pub fn record(&self, cgroup: &CgroupPath, bundle: &Path) -> Result<Record, Error> {
        Ok(self.claim(cgroup, bundle)?.record)
    }
}
