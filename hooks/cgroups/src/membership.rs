//! Putting a process into a cgroup, and finding the cgroup that a process is in.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::chown;
use std::path::Path;

use berth_config::CgroupPath;
use berth_sys::files::{self, FileError, unless_gone};

use crate::cgroup::{Cgroup, Driver};
use crate::error::Error;
use crate::layout::{Layout, Version};

/// Descriptors through which a new process enters a cgroup.
///
/// Writing a pid to `cgroup.procs` takes `cgroup_threadgroup_rwsem`, which blocks every fork on the
/// host and waits for an RCU grace period. `CLONE_INTO_CGROUP` does not, and nor does a thread that
/// moves only itself (`cgroup_procs_write_start` in kernel/cgroup/cgroup.c).
#[derive(Debug)]
pub struct CgroupFds {
    unified: Option<OwnedFd>,
    /// The `tasks` file of each v1 hierarchy.
    tasks: Vec<File>,
}

impl CgroupFds {
    /// Opens them for `cgroup`.
    pub fn open(cgroup: &Cgroup) -> Result<Self, Error> {
        let mut fds = Self { unified: None, tasks: Vec::new() };
        for hierarchy in cgroup.layout().hierarchies() {
            let dir = cgroup.dir_in(hierarchy);
            let failed = FileError::at("open cgroup", &dir);
            if hierarchy.is_unified() {
                fds.unified = Some(File::open(&dir).map_err(failed)?.into());
            } else {
                fds.tasks
                    .push(File::options().write(true).open(dir.join("tasks")).map_err(failed)?);
            }
        }
        Ok(fds)
    }

    /// The v2 directory, for `CLONE_INTO_CGROUP`.
    pub fn unified(&self) -> Option<BorrowedFd<'_>> {
        self.unified.as_ref().map(AsFd::as_fd)
    }

    /// Takes the v2 directory out, when the children of the next fork will inherit that cgroup.
    pub fn take_unified(&mut self) -> Option<OwnedFd> {
        self.unified.take()
    }

    /// Moves the calling thread into the cgroup in each v1 hierarchy, and closes the descriptors.
    pub fn join_v1(self) -> io::Result<()> {
        self.tasks.into_iter().try_for_each(|mut tasks| tasks.write_all(b"0"))
    }
}

impl Layout {
    /// The cgroup that process `pid` is in for `controller`. `None` if that lies outside the
    /// caller's cgroup namespace, or the host does not have the controller.
    pub fn cgroup_of(&self, pid: u32, controller: &str) -> Result<Option<CgroupPath>, Error> {
        let memberships = files::read(Path::new(&format!("/proc/{pid}/cgroup")))?;
        let wanted = if self.version() == Version::V2 { "" } else { controller };
        Ok(memberships.lines().find_map(|line| {
            let (names, path) = line.split_once(':')?.1.split_once(':')?;
            names.split(',').any(|name| name == wanted).then(|| path.parse().ok())?
        }))
    }
}

impl Cgroup {
    /// Moves the calling process into it, in each hierarchy in which it exists.
    pub fn join(&self) -> Result<(), Error> {
        let dirs = self.layout().hierarchies().iter().map(|hierarchy| self.dir_in(hierarchy));
        let dirs: Vec<_> = dirs.filter(|dir| dir.exists()).collect();
        if dirs.is_empty() {
            return Err(Error::NotFound(self.path().clone()));
        }
        Ok(dirs.iter().try_for_each(|dir| files::write(&dir.join("cgroup.procs"), 0))?)
    }

    /// The cgroup that an exec joins. On v2, a cgroup that enables controllers for its children
    /// takes no processes ("No Internal Process Constraint" in cgroup-v2.rst). An `init` that has
    /// enabled some, as systemd does, has moved itself to a child, and the exec joins it there.
    pub fn for_exec(&self, init: u32) -> Result<Self, Error> {
        if self.version() == Version::V1
            || files::read(&self.file("cgroup.subtree_control")?)?.trim().is_empty()
        {
            return Ok(self.clone());
        }
        let path = self.layout().cgroup_of(init, "")?.filter(|path| path.is_within(self.path()));
        Ok(Self::new(self.layout(), path.ok_or(Error::InitLeft)?, Driver::Cgroupfs))
    }

    /// Lets a user create cgroups below this one, on v2. The files of its limits stay root's. See
    /// "Delegation" in cgroup-v2.rst.
    pub fn delegate_to(&self, uid: u32, gid: Option<u32>) -> Result<(), Error> {
        let Some(dir) = self.unified_dir() else { return Ok(()) };
        let names = files::read(Path::new("/sys/kernel/cgroup/delegate"))?;
        for path in names.lines().chain(["."]).map(|name| dir.join(name)) {
            unless_gone(chown(&path, Some(uid), gid).map_err(FileError::at("chown", &path)))?;
        }
        Ok(())
    }
}
