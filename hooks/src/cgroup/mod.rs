//! A container's cgroup on v1, hybrid and v2 hosts: its directories, its processes, its cpuset.

mod cpuset;
mod layout;
mod partition;
pub mod systemd;
mod v1;
mod v2;
mod wanted;

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use berth_config::{CgroupPath, CpuSet};
use serde::{Deserialize, Serialize};

pub use self::layout::{Hierarchy, Layout, Version};
use self::systemd::{Opening, Scope};
use crate::Error;
use crate::files::{self, FileError, unless_gone};

/// The kernel can hold a cgroup for a moment after its last process has left the list, and its CPUs
/// after it has been removed. It gives no sign when it lets go.
const REMOVAL_TIMEOUT: Duration = Duration::from_millis(500);

/// One path, in every hierarchy of the host. The directories need not exist.
#[derive(Debug, Clone)]
pub struct Cgroup {
    layout: Layout,
    path: CgroupPath,
    driver: Driver,
}

/// Who keeps a cgroup's directory.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Driver {
    /// berth itself.
    #[default]
    Cgroupfs,
    /// systemd, as a scope. It rewrites the limits from its own records at every reload, so it must
    /// be told of each, and it removes the directory as soon as that is empty.
    Systemd,
}

impl Cgroup {
    /// The same path under `driver`.
    pub fn with_driver(self, driver: Driver) -> Self {
        Self { driver, ..self }
    }

    /// Who keeps it.
    pub fn driver(&self) -> Driver {
        self.driver
    }

    /// Its unit, under the systemd driver.
    pub fn scope(&self) -> Option<Scope<'_>> {
        (self.driver == Driver::Systemd).then(|| Scope::new(&self.path))
    }

    /// The path below each mount point.
    pub fn path(&self) -> &CgroupPath {
        &self.path
    }

    /// The host's hierarchies.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The directory in `hierarchy`.
    pub fn dir_in(&self, hierarchy: &Hierarchy) -> PathBuf {
        hierarchy.mount.join(self.path.relative())
    }

    /// The directory that has `controller`'s files, if the host mounts it.
    pub fn dir(&self, controller: &str) -> Option<PathBuf> {
        self.layout.hierarchy(controller).map(|hierarchy| self.dir_in(hierarchy))
    }

    /// The directory in the v2 hierarchy, which hybrid hosts have too.
    pub fn unified_dir(&self) -> Option<PathBuf> {
        self.layout.unified().map(|hierarchy| self.dir_in(hierarchy))
    }

    /// Whether it has been created.
    pub fn exists(&self) -> bool {
        self.cpuset_dir().exists()
    }

    /// Creates it, and any missing parents, with `cpus` as its cpuset. A scope needs an `opening`;
    /// without one, creating it is left to whoever launches the container.
    pub fn create(&self, cpus: &CpuSet, opening: Option<&Opening>) -> Result<(), Error> {
        match (self.scope(), opening) {
            (Some(scope), Some(opening)) => scope.start(opening, self.allowed_cpus(cpus))?,
            (Some(_), None) => return Ok(()),
            (None, _) => {}
        }
        for hierarchy in self.layout.hierarchies() {
            let dir = self.dir_in(hierarchy);
            fs::create_dir_all(&dir).map_err(FileError::at("create cgroup", &dir))?;
        }
        match self.layout.version() {
            Version::V1 => Ok(v1::prepare(self, cpus)?),
            Version::V2 => v2::prepare(self, cpus),
        }
    }

    /// Whether it or a child has a process.
    pub fn is_populated(&self) -> Result<bool, FileError> {
        if let Some(dir) = self.unified_dir() {
            let events = unless_gone(files::read(&dir.join("cgroup.events")))?;
            return Ok(events.is_some_and(|events| events.contains("populated 1")));
        }
        // Unlike a v1 process list, this count covers PID namespaces that the reader cannot see.
        // It also counts zombies, which the list leaves out.
        match self.dir("pids").map(|dir| files::parse::<u64>(&dir.join("pids.current"))) {
            Some(count) => Ok(unless_gone(count)?.is_some_and(|count| count > 0)),
            None => Ok(!self.processes()?.is_empty()),
        }
    }

    /// The live processes in it and its children.
    pub fn processes(&self) -> Result<Vec<u32>, FileError> {
        let mut pids = Vec::new();
        for dir in subtree(&self.cpuset_dir())? {
            match unless_gone(files::read(&dir.join("cgroup.procs"))) {
                // A threaded child has no list: its processes are in its parent's.
                Err(error) if error.kind() == ErrorKind::Unsupported => {}
                list => {
                    let list = list?.unwrap_or_default();
                    pids.extend(list.lines().filter_map(|pid| pid.parse::<u32>().ok()));
                }
            }
        }
        // v2 shows a process of another PID namespace as 0, which to kill(2) means "my group".
        pids.retain(|&pid| pid != 0);
        pids.sort_unstable();
        pids.dedup();
        Ok(pids)
    }

    /// Its path, and those of the cgroups below it, parents first.
    pub fn subtree(&self) -> Result<Vec<CgroupPath>, FileError> {
        let mount = &self.layout.cpuset().mount;
        let path =
            |dir: &PathBuf| CgroupPath::root().join(dir.strip_prefix(mount).ok()?.to_str()?).ok();
        Ok(subtree(&self.cpuset_dir())?.iter().filter_map(path).collect())
    }

    /// Removes it and its children from every hierarchy, carrying on past a failure.
    pub fn remove(&self) -> Result<(), Error> {
        // Without the directory, a unit of that name is gone, or is someone else's in another slice.
        let stopped = self.scope().filter(|_| self.exists()).map_or(Ok(()), Scope::stop);
        let results = self.layout.hierarchies().iter().map(|each| remove_tree(&self.dir_in(each)));
        results.fold(Ok(()), Result::and)?;
        Ok(stopped?)
    }

    fn cpuset_dir(&self) -> PathBuf {
        self.dir_in(self.layout.cpuset())
    }

    /// The directories above it, from its parent's to the mount point.
    fn dirs_above(&self) -> Vec<PathBuf> {
        let dir = self.cpuset_dir();
        dir.ancestors().skip(1).take(self.path.components().count()).map(Path::to_owned).collect()
    }
}

/// `dir` and every directory below it, parents first.
fn subtree(dir: &Path) -> Result<Vec<PathBuf>, FileError> {
    let mut dirs = vec![dir.to_owned()];
    let mut next = 0;
    while let Some(dir) = dirs.get(next).cloned() {
        next += 1;
        // A directory has two links, and one more for each child.
        if dir.metadata().is_ok_and(|meta| meta.nlink() == 2) {
            continue;
        }
        let entries = match unless_gone(fs::read_dir(&dir).map_err(FileError::at("list", &dir))) {
            // A container can nest its cgroups deeper than a path reaches.
            Err(error) if error.kind() == ErrorKind::InvalidFilename => None,
            entries => entries?,
        };
        let children = entries.into_iter().flatten().flatten();
        let children = children.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        dirs.extend(children.map(|entry| entry.path()));
    }
    Ok(dirs)
}

fn remove_tree(dir: &Path) -> Result<(), FileError> {
    let remove = |dir: &Path| {
        unless_gone(fs::remove_dir(dir).map_err(FileError::at("remove cgroup", dir))).map(drop)
    };
    let deadline = Instant::now() + REMOVAL_TIMEOUT;
    loop {
        match remove(dir).or_else(|_| subtree(dir)?.iter().rev().try_for_each(|dir| remove(dir))) {
            Err(error) if error.kind() == ErrorKind::ResourceBusy && Instant::now() < deadline => {
                std::thread::sleep(Duration::from_millis(1));
            }
            result => return result,
        }
    }
}
