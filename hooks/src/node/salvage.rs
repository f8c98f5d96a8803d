//! Keeping neighbours off the CPUs of a reservation whose record cannot be read.

use berth_config::{CgroupPath, CpuSet};
use serde::Deserialize;

use super::Node;
use crate::Error;
use crate::ledger::{Corrupt, Shelf};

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
        let paths = self.layout.cgroup(CgroupPath::root()).subtree()?;
        let is_named = |path: &CgroupPath| self.ledger.path(Shelf::Reserved, path) == corrupt.path;
        match paths.into_iter().find(is_named).map(|path| self.layout.cgroup(path)) {
            Some(cgroup) if cgroup.is_populated()? => cgroup.effective_cpus(),
            _ => Ok(CpuSet::default()),
        }
    }
}
