//! A container's cgroup.

pub mod systemd;

use std::path::PathBuf;

pub use berth_cgroups::{Driver, Hierarchy, Version};
use berth_config::{CgroupPath, CpuSet};
use berth_sys::files::FileError;

use self::systemd::{Opening, Scope};
use super::error::Error;

#[deprecated(note = "use berth_cgroups::Layout")]
#[derive(Debug, Clone)]
pub struct Layout(pub(super) berth_cgroups::Layout);

impl Layout {
    pub fn detect() -> Result<Self, Error> {
        Ok(Self(berth_cgroups::Layout::detect()?))
    }

    pub fn cgroup(&self, path: CgroupPath) -> Cgroup {
        let current = berth_cgroups::Cgroup::new(&self.0, path, Driver::Cgroupfs);
        Cgroup { current, layout: self.clone() }
    }

    pub fn version(&self) -> Version {
        self.0.version()
    }

    pub fn hierarchies(&self) -> &[Hierarchy] {
        self.0.hierarchies()
    }
}

#[deprecated(note = "use berth_cgroups::Cgroup")]
#[derive(Debug, Clone)]
pub struct Cgroup {
    pub(super) current: berth_cgroups::Cgroup,
    layout: Layout,
}

impl Cgroup {
    pub fn with_driver(self, driver: Driver) -> Self {
        let current = berth_cgroups::Cgroup::new(&self.layout.0, self.path().clone(), driver);
        Self { current, ..self }
    }

    pub fn driver(&self) -> Driver {
        self.current.driver()
    }

    pub fn scope(&self) -> Option<Scope<'_>> {
        self.current.scope().map(Scope)
    }

    pub fn path(&self) -> &CgroupPath {
        self.current.path()
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    pub fn dir_in(&self, hierarchy: &Hierarchy) -> PathBuf {
        self.current.dir_in(hierarchy)
    }

    pub fn dir(&self, controller: &str) -> Option<PathBuf> {
        self.current.dir(controller)
    }

    pub fn unified_dir(&self) -> Option<PathBuf> {
        self.current.unified_dir()
    }

    pub fn exists(&self) -> bool {
        self.current.exists()
    }

    pub fn create(&self, cpus: &CpuSet, opening: Option<&Opening>) -> Result<(), Error> {
        Ok(self.current.create(cpus, opening.map(Opening::to_current).as_ref())?)
    }

    pub fn is_populated(&self) -> Result<bool, FileError> {
        self.current.is_populated()
    }

    pub fn processes(&self) -> Result<Vec<u32>, FileError> {
        self.current.processes()
    }

    pub fn subtree(&self) -> Result<Vec<CgroupPath>, FileError> {
        self.current.subtree()
    }

    pub fn remove(&self) -> Result<(), Error> {
        Ok(self.current.remove()?)
    }

    pub fn cpus_of_parent(&self) -> Result<CpuSet, Error> {
        Ok(self.current.cpus_of_parent()?)
    }

    pub fn effective_cpus(&self) -> Result<CpuSet, Error> {
        Ok(self.current.effective_cpus()?)
    }

    pub fn set_cpus(&self, cpus: &CpuSet) -> Result<(), Error> {
        Ok(self.current.set_cpus(cpus)?)
    }

    pub fn check_can_isolate(&self) -> Result<(), Error> {
        Ok(self.current.check_partition_support()?)
    }
}
