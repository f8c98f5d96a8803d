//! A container's cgroup with two children that differ only in their cpusets: one for init, and one
//! for execs. The limits, the freezer and the statistics stay with the parent, and cover both.
//!
//! On v1 the children exist only in the hierarchy that has the cpuset controller.

use std::fs;

use berth_config::{CgroupPath, CpuSet};
use berth_sys::files::{self, FileError, unless_gone};

use crate::cgroup::{Cgroup, Driver};
use crate::error::Error;
use crate::layout::Version;

/// The v2 files from which a program learns its limits, and those that must match them.
const VISIBLE_LIMITS: [&str; 9] = [
    "cpu.max",
    "cpu.max.burst",
    "memory.high",
    "memory.low",
    "memory.max",
    "memory.min",
    "memory.oom.group",
    "memory.swap.max",
    "pids.max",
];

/// A child of a cgroup that is split.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Part {
    /// Init and its descendants.
    Init,
    /// Execs and theirs.
    Execs,
}

impl Part {
    /// Its path below `container`. [`Cgroup::split`] refuses a path that is too long to have one.
    pub fn of(self, container: &CgroupPath) -> CgroupPath {
        container.join(self.name()).unwrap_or_else(|_| container.clone())
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Init => "@init",
            Self::Execs => "@execs",
        }
    }
}

impl Cgroup {
    /// Creates the two children, with their cpusets. Its own must allow both.
    pub fn split(&self, init: &CpuSet, execs: &CpuSet) -> Result<(), Error> {
        let parts = [(self.part(Part::Execs), execs), (self.part(Part::Init), init)];
        for (part, _) in &parts {
            if part.path() == self.path() {
                return Err(Error::NoCpuset(self.path().clone()));
            }
            let dir = part.cpuset_dir();
            fs::create_dir_all(&dir).map_err(FileError::at("create cgroup", &dir))?;
        }
        if self.version() == Version::V2 {
            // A scope has its placeholder, and a cgroup with a process cannot pass controllers down.
            for pid in files::read(&self.file("cgroup.procs")?)?.lines() {
                files::write(&parts[0].0.file("cgroup.procs")?, pid)?;
            }
        }
        parts.iter().try_for_each(|(part, cpus)| part.prepare_cpuset(cpus))
    }

    /// One of its children, for reading and writing that cpuset.
    pub fn part(&self, part: Part) -> Self {
        Self::new(self.layout(), part.of(self.path()), Driver::Cgroupfs)
    }

    /// The directories that a process of `part` is in, one in each hierarchy.
    pub fn entered_as(&self, part: Part) -> Self {
        match self.version() {
            Version::V1 => self.clone().with_cpuset_child(part.name()),
            Version::V2 => self.part(part),
        }
    }

    /// Repeats its limits in init's child. On v2 init sees only that cgroup's, and a runtime such as the
    /// JVM sizes itself by them.
    pub fn copy_limits_to_init(&self) -> Result<(), Error> {
        let names = if self.version() == Version::V2 { &VISIBLE_LIMITS[..] } else { &[] };
        let copy = |name: &&str| {
            let (from, to) = (self.file(name)?, self.part(Part::Init).file(name)?);
            match unless_gone(files::read(&from))?.zip(unless_gone(files::read(&to))?) {
                Some((value, own)) if value != own => Ok(files::write(&to, value.trim())?),
                _ => Ok(()),
            }
        };
        // A quota cannot go below the burst, so it may have to come second.
        let failed = Vec::from_iter(names.iter().filter(|name| copy(name).is_err()));
        failed.into_iter().try_for_each(copy)
    }

    /// Comes before a change of its own memory nodes. On v1 a child inherits none, and its nodes must
    /// at all times be among its parent's.
    pub fn set_mems_of_parts(&self, nodes: &CpuSet) -> Result<(), Error> {
        if self.version() == Version::V1 {
            let own = self.file("cpuset.mems")?;
            files::write(&own, &files::parse::<CpuSet>(&own)? | nodes)?;
            for part in [Part::Init, Part::Execs] {
                files::write(&self.part(part).file("cpuset.mems")?, nodes)?;
            }
        }
        Ok(())
    }
}
