//! A cgroup's CPUs and memory nodes, which it has from its creation on.

mod partition;
mod requested;
mod v1;
mod v2;

use std::fs;

use berth_config::{CgroupPath, CpuSet};
use berth_sys::files::{self, FileError, unless_gone};

use crate::cgroup::Cgroup;
use crate::error::Error;
use crate::layout::Version;
use crate::systemd::{Property, ScopeStart, Systemd};

impl Cgroup {
    /// Creates it, and any missing parents, with `cpus` as its cpuset. A scope needs `start`;
    /// without that, creating it is left to the OCI runtime.
    pub fn create(&self, cpus: &CpuSet, start: Option<&ScopeStart>) -> Result<(), Error> {
        match (self.scope(), start) {
            (Some(scope), Some(start)) => scope.start(start, self.allowed_cpus(cpus))?,
            (Some(_), None) => return Ok(()),
            (None, _) => {}
        }
        for hierarchy in self.layout().hierarchies() {
            let dir = self.dir_in(hierarchy);
            fs::create_dir_all(&dir).map_err(FileError::at("create cgroup", &dir))?;
        }
        match self.version() {
            Version::V1 => Ok(v1::prepare(self, cpus)?),
            Version::V2 => v2::prepare(self, cpus),
        }
    }

    /// The CPUs that the nearest existing ancestor can pass down.
    pub fn cpus_of_parent(&self) -> Result<CpuSet, Error> {
        self.of_parent("cpus")?.ok_or(Error::NoCpuset(CgroupPath::root()))
    }

    /// The memory nodes that the nearest existing ancestor can pass down.
    pub fn mems_of_parent(&self) -> Result<Option<CpuSet>, FileError> {
        self.of_parent("mems")
    }

    /// Those of `cpus` that are in every ancestor's `cpuset.cpus`, even if a partition has them now.
    pub fn allowed_by_ancestors(&self, mut cpus: CpuSet) -> Result<CpuSet, FileError> {
        for dir in self.dirs_above() {
            let setting = unless_gone(files::parse::<CpuSet>(&dir.join("cpuset.cpus")))?;
            if let Some(setting) = setting.filter(|setting| !setting.is_empty()) {
                cpus = &cpus & &setting;
            }
        }
        Ok(cpus)
    }

    /// The CPUs that its processes can run on now.
    pub fn effective_cpus(&self) -> Result<CpuSet, Error> {
        let file = match self.version() {
            Version::V1 => "cpuset.effective_cpus",
            Version::V2 => "cpuset.cpus.effective",
        };
        // On v2, a cgroup without the controller has its parent's.
        let own = unless_gone(files::parse(&self.cpuset_dir().join(file)))?;
        own.map_or_else(|| self.cpus_of_parent(), Ok)
    }

    /// Moves every process in it, and in its children, onto `cpus` before returning. A cgroup that
    /// does not exist has none to move.
    pub fn set_cpus(&self, cpus: &CpuSet) -> Result<(), Error> {
        self.set_cpus_with(cpus, &CpuSet::default(), &mut Systemd::default())
    }

    /// [`set_cpus`](Self::set_cpus) for one of many cgroups, over a shared connection. `released`
    /// are the CPUs that a reservation is giving back.
    pub fn set_cpus_with(
        &self,
        cpus: &CpuSet,
        released: &CpuSet,
        systemd: &mut Systemd,
    ) -> Result<(), Error> {
        let dir = self.cpuset_dir();
        let file = dir.join("cpuset.cpus");
        let Some(old) = unless_gone(files::parse::<CpuSet>(&file))? else { return Ok(()) };
        // The file is written last, so that it shows whether systemd has been told too.
        if old != *cpus
            && let Some((scope, property)) = self.scope().zip(self.allowed_cpus(cpus))
        {
            scope.set_with(systemd, &[property])?;
        }
        unless_gone(match self.version() {
            Version::V1 if old != *cpus || released.intersects(cpus) => {
                v1::set_cpus(&dir, old, cpus)
            }
            // The kernel narrows the children by itself.
            Version::V2 if old != *cpus => files::write(&file, cpus),
            Version::V1 | Version::V2 => Ok(()),
        })?;
        Ok(())
    }

    /// Gives a cgroup that a runtime made the cpuset controller, if it lacks that.
    pub fn enable_cpuset(&self) -> Result<(), Error> {
        if self.cpuset_dir().join("cpuset.cpus").exists() {
            return Ok(());
        }
        let cpus = self.cpus_of_parent()?;
        match self.scope().zip(self.allowed_cpus(&cpus)) {
            Some((scope, property)) => Ok(scope.set(&[property])?),
            None => v2::prepare(self, &cpus),
        }
    }

    /// Confines the memory of a cgroup that a runtime made to one node.
    pub fn bind_memory(&self, node: u32) -> Result<(), Error> {
        if let Some(scope) = self.scope().filter(|_| self.version() == Version::V2) {
            scope.set(&[("AllowedMemoryNodes", (&CpuSet::from_iter([node])).into())])?;
        }
        Ok(files::write(&self.cpuset_dir().join("cpuset.mems"), node)?)
    }

    /// The property for `cpus`. systemd does not manage the cpuset controller on v1.
    fn allowed_cpus(&self, cpus: &CpuSet) -> Option<Property> {
        (self.version() == Version::V2).then(|| ("AllowedCPUs", cpus.into()))
    }

    fn of_parent(&self, kind: &str) -> Result<Option<CpuSet>, FileError> {
        let file = match self.version() {
            Version::V1 => format!("cpuset.{kind}"),
            Version::V2 => format!("cpuset.{kind}.effective"),
        };
        for dir in self.dirs_above() {
            let found = unless_gone(files::parse::<CpuSet>(&dir.join(&file)))?;
            if found.as_ref().is_some_and(|set| !set.is_empty()) {
                return Ok(found);
            }
        }
        Ok(None)
    }
}
