//! Forking a process into a container's cgroup and namespaces, and hearing from it until it parks.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result, bail};
use berth_config::CpuSet;
use berth_hooks::cgroup::Cgroup;
use berth_hooks::{affinity, files};
use oci_spec::runtime::{LinuxNamespaceType, Process};
use serde::{Deserialize, Serialize};

use super::attributes;
use super::namespaces::Namespaces;
use crate::channel::Channel;
use crate::fault::describe;
use crate::sys::{self, Side};

/// What a forked process tells the worker.
#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    /// It waits for the worker to do something on the host.
    NeedsHost,
    /// It waits for the worker to open the source of the spec's mount of this index.
    NeedsSource(usize),
    /// It has forked the container's process.
    Forked(u32),
    Warning(String),
    /// It is confined and waits at the gate.
    Parked,
    Failed(String),
}

impl Report {
    /// The next report that is neither a warning nor a failure.
    pub fn next(channel: &Channel) -> Result<Self> {
        loop {
            match channel.receive()?.map(|(report, _)| report) {
                Some(Self::Warning(warning)) => log::warn!("{warning}"),
                Some(Self::Failed(reason)) => bail!(reason),
                Some(report) => return Ok(report),
                None => bail!("the process died while it was being set up"),
            }
        }
    }

    /// Has the worker act on the host, and waits until it has.
    pub fn ask_host(channel: &Channel) -> Result<()> {
        channel.send(&Self::NeedsHost, &[])?;
        Ok(channel.await_go()?)
    }

    /// Has the worker open the source of a mount.
    pub fn ask_for_source(channel: &Channel, index: usize) -> Result<OwnedFd> {
        channel.send(&Self::NeedsSource(index), &[])?;
        match channel.receive::<Option<i32>>()?.context("the worker has gone")? {
            (Some(errno), _) => Err(std::io::Error::from_raw_os_error(errno).into()),
            (None, mut fds) => fds.pop().context("the worker sent no descriptor"),
        }
    }

    /// Ends a forked process.
    pub fn fail(channel: &Channel, error: &anyhow::Error) -> ! {
        let _ = channel.send(&Self::Failed(describe(error)), &[]);
        sys::exit_now(1)
    }
}

/// Open doors into a cgroup. Moving a process takes a lock over all of the kernel's forks and
/// waits out a grace period; being born in the cgroup, or moving only one's own thread, does not.
pub struct Doors {
    unified: Option<File>,
    tasks: Vec<File>,
}

impl Doors {
    pub fn open(cgroup: &Cgroup) -> Result<Self> {
        let mut doors = Self { unified: None, tasks: Vec::new() };
        for hierarchy in cgroup.layout().hierarchies() {
            let dir = cgroup.dir_in(hierarchy);
            let context = || format!("open cgroup {dir:?}");
            if hierarchy.is_unified() {
                doors.unified = Some(File::open(&dir).with_context(context)?);
            } else {
                doors.tasks.push(
                    File::options().write(true).open(dir.join("tasks")).with_context(context)?,
                );
            }
        }
        Ok(doors)
    }
}

/// What becomes of the CPU mask that the process inherits.
#[derive(Debug, Clone, Copy)]
pub enum Affinity<'a> {
    /// It is widened to the whole cpuset, which must then be `expected` if that is given.
    Reset {
        expected: Option<&'a CpuSet>,
    },
    Exactly(&'a CpuSet),
    Keep,
}

/// Everything that takes a process from the host into a container.
pub struct Entry<'a> {
    pub doors: Doors,
    pub namespaces: &'a Namespaces,
    pub affinity: Affinity<'a>,
}

impl Entry<'_> {
    /// Changes the caller for good, so that its children start in the container's namespaces. What
    /// needs the host's privileges is done on the way.
    pub fn stage(&self, process: &Process) -> Result<()> {
        if let Some(score) = process.oom_score_adj() {
            files::write(Path::new("/proc/self/oom_score_adj"), score)?;
        }
        attributes::raise_hard_limits(process)?;
        self.namespaces.enter_before_fork()
    }

    /// Forks a sibling of the caller, which runs `body` on the container's CPUs and in its
    /// namespaces. `body` returns only to report an error on `channel`.
    pub fn fork(
        self,
        channel: Channel,
        body: impl FnOnce(&Channel) -> anyhow::Error,
    ) -> Result<u32> {
        let cgroup = self.doors.unified.as_ref().map(File::as_fd);
        match sys::clone_sibling(self.namespaces.creates(LinuxNamespaceType::Pid), cgroup)
            .context("fork into the cgroup")?
        {
            Side::Parent { child } => Ok(child),
            Side::Child => {
                // Standard error is about to become the container's.
                log::set_max_level(log::LevelFilter::Off);
                let error = self.arrive().map_or_else(|error| error, |()| body(&channel));
                Report::fail(&channel, &error)
            }
        }
    }

    fn arrive(self) -> Result<()> {
        drop(self.doors.unified);
        for mut tasks in self.doors.tasks {
            tasks.write_all(b"0").context("join the cgroup")?;
        }
        match self.affinity {
            Affinity::Reset { expected } => {
                // The kernel keeps the mask that an ancestor asked for, as with `taskset containerd`,
                // and narrows every later cpuset by it.
                affinity::set(0, &CpuSet::every()).context("reset the CPU affinity")?;
                expected.map_or(Ok(()), |own| affinity::expect(0, own))?;
            }
            Affinity::Exactly(cpus) => {
                affinity::set(0, cpus).with_context(|| format!("set the CPU affinity {cpus}"))?
            }
            Affinity::Keep => {}
        }
        rustix::process::setsid().context("start a session")?;
        self.namespaces.enter_after_fork()
    }
}
