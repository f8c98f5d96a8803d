//! A cgroup's CPUs and memory nodes.

use berth_config::{CgroupPath, CpuSet};

use super::systemd::{self, Manager};
use super::{Cgroup, Version, v1, v2};
use crate::Error;
use crate::files::{self, FileError, unless_gone};

impl Cgroup {
    /// The CPUs that the nearest existing ancestor can pass down.
    pub fn cpus_of_parent(&self) -> Result<CpuSet, Error> {
        self.of_parent("cpus")?.ok_or(Error::NoCpuset(CgroupPath::root()))
    }

    /// The memory nodes that the nearest existing ancestor can pass down.
    pub(crate) fn mems_of_parent(&self) -> Result<Option<CpuSet>, FileError> {
        self.of_parent("mems")
    }

    /// Those of `cpus` that no ancestor's setting leaves out, whoever has them at the moment.
    pub(crate) fn permitted(&self, mut cpus: CpuSet) -> Result<CpuSet, FileError> {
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
        let file = match self.layout.version() {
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
        self.move_to(cpus, &CpuSet::default(), &mut Manager::default())
    }

    /// [`set_cpus`](Self::set_cpus) as one of many. `returning` are the CPUs that a reservation is
    /// giving back.
    pub(crate) fn move_to(
        &self,
        cpus: &CpuSet,
        returning: &CpuSet,
        manager: &mut Manager,
    ) -> Result<(), Error> {
        let dir = self.cpuset_dir();
        let file = dir.join("cpuset.cpus");
        let Some(old) = unless_gone(files::parse::<CpuSet>(&file))? else { return Ok(()) };
        // The file comes last, so that it shows whether all was done.
        if old != *cpus
            && let Some((scope, property)) = self.scope().zip(self.allowed_cpus(cpus))
        {
            scope.set_through(manager, &[property])?;
        }
        unless_gone(match self.layout.version() {
            Version::V1 if old != *cpus || returning.intersects(cpus) => {
                v1::set_cpus(&dir, old, cpus)
            }
            // The kernel narrows the children by itself.
            Version::V2 if old != *cpus => files::write(&file, cpus),
            Version::V1 | Version::V2 => Ok(()),
        })?;
        Ok(())
    }

    /// Gives a cgroup that a runtime made the cpuset controller, if it lacks that.
    pub(crate) fn provide_cpuset(&self) -> Result<(), Error> {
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
    pub(crate) fn bind_memory(&self, node: u32) -> Result<(), Error> {
        if let Some(scope) = self.scope().filter(|_| self.layout.version() == Version::V2) {
            scope.set(&[("AllowedMemoryNodes", (&CpuSet::from_iter([node])).into())])?;
        }
        Ok(files::write(&self.cpuset_dir().join("cpuset.mems"), node)?)
    }

    /// systemd has no part in v1 cpusets.
    pub(super) fn allowed_cpus(&self, cpus: &CpuSet) -> Option<systemd::Property> {
        (self.layout.version() == Version::V2).then(|| ("AllowedCPUs", cpus.into()))
    }

    fn of_parent(&self, kind: &str) -> Result<Option<CpuSet>, FileError> {
        let file = match self.layout.version() {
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
