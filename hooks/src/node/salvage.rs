//! Records that cannot be read: keeping neighbours off their CPUs, and putting the node right.

use berth_config::{CgroupPath, CpuSet};
use serde::Deserialize;

use super::Node;
use crate::cgroup::Cgroup;
use crate::ledger::{Corrupt, Shelf};
use crate::{Error, files};

impl Node<'_> {
    /// The CPUs that the record names, if it is whole and merely of another format. Otherwise those
    /// of the cgroup that its file is named after, if that has processes.
    pub(super) fn salvage(&self, corrupt: &Corrupt) -> Result<CpuSet, Error> {
        #[derive(Deserialize)]
        struct Lasting {
            cpus: CpuSet,
        }
        let bytes = std::fs::read(&corrupt.path).unwrap_or_default();
        if let Ok(Lasting { cpus }) = serde_json::from_slice(&bytes) {
            return Ok(cpus);
        }
        self.occupant(corrupt)?.map_or(Ok(CpuSet::default()), |cgroup| cgroup.effective_cpus())
    }

    /// Removes the unreadable records of containers that have ended, and gives every container and
    /// shim the CPUs that it is due.
    pub fn repair(&mut self) -> Result<(), Error> {
        let reserved = self.corrupt.iter().map(|(corrupt, _)| corrupt.clone());
        for corrupt in Vec::from_iter(reserved.chain(self.pool()?.corrupt.iter().cloned())) {
            if self.occupant(&corrupt)?.is_none() {
                files::remove(&corrupt.path)?;
                self.corrupt.retain(|(other, _)| *other != corrupt);
                self.pool.take();
            }
        }
        let fitted = self.owners.iter().map(|owner| self.fit(owner));
        let fitted = fitted.fold(Ok(()), Result::and);
        self.regrow_pool(&CpuSet::default()).and(fitted)
    }

    /// The cgroup that a record's file is named after, if that has processes.
    fn occupant(&self, corrupt: &Corrupt) -> Result<Option<Cgroup>, Error> {
        let paths = self.layout.cgroup(CgroupPath::root()).subtree()?;
        let is_named = |path: &CgroupPath| {
            let shelves = [Shelf::Reserved, Shelf::Pooled];
            shelves.into_iter().any(|shelf| self.ledger.path(shelf, path) == corrupt.path)
        };
        match paths.into_iter().find(is_named).map(|path| self.layout.cgroup(path)) {
            Some(cgroup) if cgroup.is_populated()? => Ok(Some(cgroup)),
            _ => Ok(None),
        }
    }
}
