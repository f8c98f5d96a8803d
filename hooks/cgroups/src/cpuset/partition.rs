//! Taking CPUs from every process on the host, with a remote cpuset partition (Linux 6.7).
//!
//! The CPUs are marked exclusive in each cgroup from the top down to the container's, which then
//! becomes a partition root. A partition runs on all that it takes, so idle siblings go to an empty
//! one beside it. See "cpuset.cpus.partition" in Documentation/admin-guide/cgroup-v2.rst.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use berth_config::CpuSet;
use berth_sys::files::{self, FileError, unless_gone};
use berth_sys::online_cpus;

use crate::cgroup::Cgroup;
use crate::error::Error;
use crate::layout::Version;
use crate::tree::{REMOVAL_TIMEOUT, remove_tree};

const EXCLUSIVE: &str = "cpuset.cpus.exclusive";
const PARTITION: &str = "cpuset.cpus.partition";
const MEMBER: &str = "member";

impl Cgroup {
    /// Fails where no partition can be made, if that shows before the cgroup exists.
    pub fn check_partition_support(&self) -> Result<(), Error> {
        if self.version() == Version::V1 {
            return Err(Error::NoPartition("this host has cgroup v1; it needs v2".into()));
        }
        // The root cgroup has neither file.
        let top = &self.layout().cpuset().mount;
        let below = fs::read_dir(top).into_iter().flatten().flatten().map(|entry| entry.path());
        let mut dirs = [top.clone()].into_iter().chain(below);
        dirs.find(|dir| dir.join("cpuset.cpus").exists()).map_or(Ok(()), |dir| check_kernel(&dir))
    }

    /// Takes `own` and `idle` from the host. A partition with any CPU of `unbalanced` has no load
    /// balancing, and the kernel admits those of `isolcpus` to no other. Doing so twice is harmless.
    pub fn create_partition(
        &self,
        own: &CpuSet,
        idle: &CpuSet,
        unbalanced: &CpuSet,
    ) -> Result<(), Error> {
        let (dir, held) = (self.cpuset_dir(), own | idle);
        check_kernel(&dir)?;
        for above in self.members_above()?.iter().rev() {
            let before = exclusive(above)?;
            if !held.is_subset(&before) {
                retry_briefly(|| Ok(files::write(&above.join(EXCLUSIVE), &before | &held)?))?;
            }
        }
        let kind = |cpus: &CpuSet| if cpus.intersects(unbalanced) { "isolated" } else { "root" };
        retry_briefly(|| make_partition_root(&dir, own, kind(own)))?;
        if !idle.is_empty() {
            let dir = self.idle_dir();
            fs::create_dir_all(&dir).map_err(FileError::at("create cgroup", &dir))?;
            files::write(&dir.join("cpuset.cpus"), idle)?;
            retry_briefly(|| make_partition_root(&dir, idle, kind(idle)))?;
        }
        Ok(())
    }

    /// Gives `held` back to the host, however far [`create_partition`](Self::create_partition) got.
    pub fn remove_partition(&self, held: &CpuSet) -> Result<(), FileError> {
        for dir in [self.cpuset_dir(), self.idle_dir()] {
            unless_gone(files::write(&dir.join(PARTITION), MEMBER))?;
            unless_gone(set_exclusive(&dir, &CpuSet::default()))?;
        }
        remove_tree(&self.idle_dir())?;
        for above in self.members_above()? {
            let before = exclusive(&above)?;
            if before.intersects(held) {
                unless_gone(set_exclusive(&above, &(&before - held)))?;
            }
        }
        // The partition of a cgroup that systemd has removed ends a moment later.
        let top = self.layout().cpuset().mount.join("cpuset.cpus.effective");
        let (awaited, deadline) = (held & &online_cpus()?, Instant::now() + REMOVAL_TIMEOUT);
        while !awaited.is_subset(&files::parse(&top)?) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }

    /// Empties the cpuset of a cgroup whose container has ended. The kernel refuses a partition that
    /// would leave a sibling without a CPU, even one that has no processes.
    pub fn vacate(&self) -> Result<(), Error> {
        if self.version() == Version::V2 && !self.is_populated()? {
            unless_gone(files::write(&self.cpuset_dir().join("cpuset.cpus"), "\n"))?;
        }
        Ok(())
    }

    /// The CPUs that its partitions have, going by the kernel alone.
    pub fn partition_cpus(&self) -> Result<CpuSet, FileError> {
        match self.version() {
            Version::V1 => Ok(CpuSet::default()),
            Version::V2 => Ok(&exclusive(&self.cpuset_dir())? | &exclusive(&self.idle_dir())?),
        }
    }

    /// The ancestors through which the CPUs must pass, from the parent up. They end below the top,
    /// and below a partition that someone else made, whose CPUs are not berth's to change.
    fn members_above(&self) -> Result<Vec<PathBuf>, FileError> {
        let (mut members, mut dirs) = (Vec::new(), self.dirs_above());
        dirs.pop();
        for dir in dirs {
            match unless_gone(files::read(&dir.join(PARTITION)))? {
                Some(state) if state.trim() == MEMBER => members.push(dir),
                Some(_) => break,
                None => {}
            }
        }
        Ok(members)
    }

    /// No container's id has an `@`.
    fn idle_dir(&self) -> PathBuf {
        self.cpuset_dir().with_file_name(format!("{}@idle", self.path().leaf()))
    }
}

/// A cgroup that is being removed has neither file.
fn check_kernel(dir: &Path) -> Result<(), Error> {
    match !dir.join(EXCLUSIVE).exists() && dir.join("cpuset.cpus").exists() {
        true => Err(Error::NoPartition("it needs Linux 6.7 or later".into())),
        false => Ok(()),
    }
}

/// The kernel accepts these writes even for an invalid partition, so the state is read back.
fn make_partition_root(dir: &Path, cpus: &CpuSet, kind: &str) -> Result<(), Error> {
    let check = || {
        let state = files::read(&dir.join(PARTITION))?;
        let got: CpuSet = files::parse(&dir.join("cpuset.cpus.effective"))?;
        match state.trim() {
            state if state != kind => Err(Error::NoPartition(format!("the kernel says {state:?}"))),
            _ if got != *cpus => Err(Error::NoPartition(format!("the kernel gave CPUs {got}"))),
            _ => Ok(()),
        }
    };
    if check().is_ok() {
        return Ok(());
    }
    files::write(&dir.join(PARTITION), MEMBER)?;
    set_exclusive(dir, cpus)?;
    files::write(&dir.join(PARTITION), kind)?;
    check()
}

/// The CPUs may still be exclusive to a cgroup that systemd has just removed.
fn retry_briefly(attempt: impl Fn() -> Result<(), Error>) -> Result<(), Error> {
    let deadline = Instant::now() + REMOVAL_TIMEOUT;
    loop {
        match attempt() {
            Err(_) if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(10)),
            Err(Error::File(error)) => return Err(Error::PartitionRefused(error)),
            result => return result,
        }
    }
}

fn exclusive(dir: &Path) -> Result<CpuSet, FileError> {
    Ok(unless_gone(files::parse(&dir.join(EXCLUSIVE)))?.unwrap_or_default())
}

fn set_exclusive(dir: &Path, cpus: &CpuSet) -> Result<(), FileError> {
    // Without the newline, the empty set would be no write at all.
    files::write(&dir.join(EXCLUSIVE), format_args!("{cpus}\n"))
}
