//! A cgroup's CPUs and memory nodes, which it has from its creation on.

mod managed;
mod partition;
mod requested;
mod v1;
mod v2;

use std::fs;
use std::io::ErrorKind;
use std::time::Duration;

use berth_config::{CgroupPath, CpuSet};
use berth_sys::files::{self, FileError, unless_gone};

pub use self::managed::ManagersCpus;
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
        self.prepare_cpuset(cpus)
    }

    pub(crate) fn prepare_cpuset(&self, cpus: &CpuSet) -> Result<(), Error> {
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
        match self.try_set_cpus(cpus, &CpuSet::default())? {
            true => Ok(()),
            false => self.force_cpus(cpus, &mut Systemd::default(), crate::tree::WALK_TIMEOUT),
        }
    }

    /// [`set_cpus`](Self::set_cpus), if that takes at most one write. Returns false, having changed
    /// nothing, if it takes a call to systemd or a walk of child cgroups. `released` are the CPUs
    /// that a reservation is giving back, for which a child on v1 may be waiting.
    pub fn try_set_cpus(&self, cpus: &CpuSet, released: &CpuSet) -> Result<bool, Error> {
        let file = self.cpuset_dir().join("cpuset.cpus");
        let Some(old) = unless_gone(files::parse::<CpuSet>(&file))? else { return Ok(true) };
        let is_v1 = self.version() == Version::V1;
        if is_v1 && (old != *cpus || released.intersects(cpus)) && self.has_children() {
            return Ok(false);
        } else if old == *cpus || self.cpuset_needs_systemd() {
            return Ok(old == *cpus);
        }
        match unless_gone(files::write(&file, cpus)) {
            // It has gained a child since.
            Err(error) if is_v1 && error.kind() == ErrorKind::ResourceBusy => Ok(false),
            written => Ok(written.map(|_| true)?),
        }
    }

    /// [`set_cpus`](Self::set_cpus), even if its file has `cpus` already. Many cgroups can share
    /// one connection. A walk of its children may take `timeout`.
    pub fn force_cpus(
        &self,
        cpus: &CpuSet,
        systemd: &mut Systemd,
        timeout: Duration,
    ) -> Result<(), Error> {
        let dir = self.cpuset_dir();
        let file = dir.join("cpuset.cpus");
        let Some(old) = unless_gone(files::parse::<CpuSet>(&file))? else { return Ok(()) };
        // The file is written last, so that it shows whether systemd has been told too.
        if let Some(property) = self.allowed_cpus(cpus) {
            self.set_properties(systemd, &[property])?;
        }
        unless_gone(match self.version() {
            Version::V1 => v1::set_cpus(&dir, old, cpus, timeout),
            // The kernel narrows the children by itself.
            Version::V2 => files::write(&file, cpus),
        })?;
        Ok(())
    }

    /// Whether systemd keeps a copy of its cpuset, which it does only on v2.
    pub fn cpuset_needs_systemd(&self) -> bool {
        self.is_scope() && self.version() == Version::V2
    }

    /// Gives a cgroup that a runtime made the cpuset controller, if it lacks that.
    pub fn enable_cpuset(&self) -> Result<(), Error> {
        if self.cpuset_dir().join("cpuset.cpus").exists() {
            return Ok(());
        }
        let cpus = self.cpus_of_parent()?;
        match self.allowed_cpus(&cpus).filter(|_| self.is_scope()) {
            Some(property) => self.set_properties(&mut Systemd::default(), &[property]),
            None => v2::prepare(self, &cpus),
        }
    }

    /// Confines the memory of a cgroup that a runtime made to one node.
    pub fn bind_memory(&self, node: u32) -> Result<(), Error> {
        if self.version() == Version::V2 {
            let property = ("AllowedMemoryNodes", (&CpuSet::from_iter([node])).into());
            self.set_properties(&mut Systemd::default(), &[property])?;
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
