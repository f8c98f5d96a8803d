//! A cgroup's directories, and the processes in them.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use berth_config::CgroupPath;
use berth_sys::files::{self, FileError, unless_gone};
use rustix::buffer::spare_capacity;
use rustix::fs::{XattrFlags, getxattr, setxattr};
use serde::{Deserialize, Serialize};

use crate::error::Error;
use crate::layout::{Hierarchy, Layout, Version};
use crate::systemd::Scope;
use crate::tree::{self, has_children, remove_tree};

/// How many cgroups [`Cgroup::lists_a_process`] reads.
const MAX_LISTS: usize = 64;
/// See xattr(7).
const XATTR_SIZE_MAX: usize = 64 << 10;

/// One path, in every hierarchy of the host. The directories need not exist.
#[derive(Debug, Clone)]
pub struct Cgroup {
    layout: Layout,
    path: CgroupPath,
    driver: Driver,
    /// On v1, a child that stands for it in the hierarchy of the cpuset controller.
    cpuset_child: Option<&'static str>,
}

/// The cgroup driver: who manages a cgroup's directory.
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
    /// The cgroup at `path` on the host that has `layout`.
    pub fn new(layout: &Layout, path: CgroupPath, driver: Driver) -> Self {
        Self { layout: layout.clone(), path, driver, cpuset_child: None }
    }

    pub(crate) fn with_cpuset_child(self, name: &'static str) -> Self {
        Self { cpuset_child: Some(name), ..self }
    }

    /// Who manages it.
    pub fn driver(&self) -> Driver {
        self.driver
    }

    /// Whether it is a scope unit of systemd's.
    pub fn is_scope(&self) -> bool {
        self.driver == Driver::Systemd
    }

    /// Its unit, under the systemd driver.
    #[doc(hidden)]
    pub fn scope(&self) -> Option<Scope<'_>> {
        self.is_scope().then(|| Scope::new(&self.path))
    }

    /// Which interface its controllers have.
    pub fn version(&self) -> Version {
        self.layout.version()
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
        let mut dir = hierarchy.mount.join(self.path.relative());
        dir.extend(self.cpuset_child.filter(|_| hierarchy == self.layout.cpuset()));
        dir
    }

    /// The directory that has `controller`'s files, if the host mounts it.
    pub fn dir(&self, controller: &str) -> Option<PathBuf> {
        self.layout.hierarchy(controller).map(|hierarchy| self.dir_in(hierarchy))
    }

    /// The directory in the v2 hierarchy, which hybrid hosts have too.
    pub fn unified_dir(&self) -> Option<PathBuf> {
        self.layout.unified_hierarchy().map(|hierarchy| self.dir_in(hierarchy))
    }

    /// Whether it has been created.
    pub fn exists(&self) -> bool {
        self.cpuset_dir().exists()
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
            None => Ok(self.lists_a_process()?.unwrap_or(true)),
        }
    }

    /// Whether [`processes`](Self::processes) has any. `None` if it has too many children to tell
    /// quickly.
    pub fn lists_a_process(&self) -> Result<Option<bool>, FileError> {
        let (mut found, mut lists) = (false, 0);
        tree::for_each(&self.cpuset_dir(), |dir| {
            (found, lists) = (!processes_in(dir)?.is_empty(), lists + 1);
            Ok(!found && lists < MAX_LISTS)
        })?;
        Ok((found || lists < MAX_LISTS).then_some(found))
    }

    /// The live processes in it and its children.
    pub fn processes(&self) -> Result<Vec<u32>, FileError> {
        let mut pids = Vec::new();
        tree::for_each(&self.cpuset_dir(), |dir| {
            pids.extend(processes_in(dir)?);
            Ok(true)
        })?;
        pids.sort_unstable();
        pids.dedup();
        Ok(pids)
    }

    /// Whether there is a cgroup below it, in the hierarchy that has the cpuset controller.
    pub fn has_children(&self) -> bool {
        has_children(&self.cpuset_dir())
    }

    /// Its path, and those of the cgroups below it, parents first.
    pub fn subtree(&self) -> Result<Vec<CgroupPath>, FileError> {
        let mut paths = Vec::new();
        self.search(|path| {
            paths.push(path.clone());
            true
        })?;
        Ok(paths)
    }

    /// Calls `visit` with its path and those below it, parents first. The children of a cgroup are
    /// skipped if `visit` returns false for it.
    pub fn search(&self, mut visit: impl FnMut(&CgroupPath) -> bool) -> Result<(), FileError> {
        let enter = |dir: &Path, parent: Option<&CgroupPath>| {
            let path = match parent {
                Some(parent) => dir.file_name().and_then(|name| parent.join(name.to_str()?).ok()),
                None => Some(self.path.clone()),
            };
            Ok(path.filter(|path| visit(path)))
        };
        tree::walk(&self.cpuset_dir(), tree::WALK_TIMEOUT, enter, |_, _| Ok(()))
    }

    /// Whether [`remove`](Self::remove) would call systemd or walk child cgroups.
    pub fn is_slow_to_remove(&self) -> bool {
        (self.is_scope() && self.exists())
            || self.layout.hierarchies().iter().any(|each| has_children(&self.dir_in(each)))
    }

    /// Stores `value` in an extended attribute of its directory, which is removed with that.
    pub fn set_attribute(&self, name: &str, value: &[u8]) -> Result<(), FileError> {
        let dir = self.cpuset_dir();
        setxattr(&dir, name, value, XattrFlags::empty()).map_err(FileError::at("label", &dir))
    }

    /// What [`set_attribute`](Self::set_attribute) has stored.
    pub fn attribute(&self, name: &str) -> Option<Vec<u8>> {
        let mut value = Vec::with_capacity(XATTR_SIZE_MAX);
        getxattr(self.cpuset_dir(), name, spare_capacity(&mut value)).ok()?;
        Some(value)
    }

    /// Removes it and its children from every hierarchy, carrying on past a failure.
    pub fn remove(&self) -> Result<(), Error> {
        // Without the directory, a unit of that name is gone, or is someone else's in another slice.
        let stopped = self.scope().filter(|_| self.exists()).map_or(Ok(()), Scope::stop);
        let results = self.layout.hierarchies().iter().map(|each| remove_tree(&self.dir_in(each)));
        results.fold(Ok(()), Result::and)?;
        Ok(stopped?)
    }

    /// The path of one of its files. On v1, the file's name begins with that of its controller.
    pub(crate) fn file(&self, name: &str) -> Result<PathBuf, Error> {
        let controller = name.split('.').next().unwrap_or(name);
        let missing = || Error::NoController { file: name.into(), controller: controller.into() };
        Ok(self.dir(controller).ok_or_else(missing)?.join(name))
    }

    /// The directory in the hierarchy that has the cpuset controller. On v2 there is no other.
    pub(crate) fn cpuset_dir(&self) -> PathBuf {
        self.dir_in(self.layout.cpuset())
    }

    /// The directories above it, from its parent's to the mount point.
    pub(crate) fn dirs_above(&self) -> Vec<PathBuf> {
        let dir = self.cpuset_dir();
        dir.ancestors().skip(1).take(self.path.components().count()).map(Path::to_owned).collect()
    }
}

/// The processes of one cgroup, without those of its children.
fn processes_in(dir: &Path) -> Result<Vec<u32>, FileError> {
    let list = match unless_gone(files::read(&dir.join("cgroup.procs"))) {
        // A threaded child has no list: its processes are in its parent's.
        Err(error) if error.kind() == ErrorKind::Unsupported => None,
        list => list?,
    };
    // v2 shows a process of another PID namespace as 0, which to kill(2) means "my group".
    let pids = list.iter().flat_map(|list| list.lines()).filter_map(|pid| pid.parse().ok());
    Ok(pids.filter(|&pid| pid != 0).collect())
}
