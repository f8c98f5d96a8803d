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

use super::namespaces::Namespaces;
use super::{attributes, identity};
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
        // Whoever may read /proc/PID/environ of a process that waits would find containerd's there.
        sys::erase_environment().context("clear the environment")?;
        self.namespaces.enter_before_fork()?;
        identity::protect_process()
    }

    /// [`stage`](Self::stage) and [`fork`](Self::fork) in a child, which leaves the caller on the
    /// host. If there is a `configure`, the caller runs it on that child's pid between the two.
    pub fn fork_from_stager(
        mut self,
        process: &Process,
        configure: Option<&dyn Fn(u32) -> Result<()>>,
        channel: Channel,
        body: impl FnOnce(&Channel) -> anyhow::Error,
    ) -> Result<u32> {
        use LinuxNamespaceType::{Cgroup, Pid, User};
        let namespaces = self.namespaces;
        // Others in the user namespace can see the process from its birth, unless it has a PID
        // namespace of its own. It must not have the host's uid 0 then.
        let is_seen = namespaces.joins(User) && !namespaces.creates(Pid);
        // The namespace's root may not fork into the cgroup, nor may a process from another cgroup
        // namespace, so the stager starts there.
        let starts_inside = is_seen || namespaces.has(User) && namespaces.joins(Cgroup);
        let (stager, stager_end) = Channel::pair()?;
        let side = match self.doors.unified.take_if(|_| starts_inside) {
            Some(cgroup) => sys::fork_into(cgroup.as_fd()).context("fork into the cgroup")?,
            None => sys::fork()?,
        };
        let Side::Parent { child: stager_pid } = side else {
            drop(stager);
            let forked = self.stage(process).and_then(|()| {
                configure.map_or(Ok(()), |_| Report::ask_host(&stager_end))?;
                if is_seen {
                    identity::become_root().and_then(|()| identity::protect_process())?;
                }
                self.fork(channel, body)
            });
            match forked.and_then(|pid| Ok(stager_end.send(&Report::Forked(pid), &[])?)) {
                Ok(()) => sys::exit_now(0),
                Err(error) => Report::fail(&stager_end, &error),
            }
        };
        drop((self, channel, body, stager_end));
        loop {
            match (Report::next(&stager)?, configure) {
                (Report::Forked(pid), _) => return Ok(pid),
                (Report::NeedsHost, Some(configure)) => configure(stager_pid)?,
                (other, _) => bail!("unexpected report {other:?}"),
            }
            stager.go()?;
        }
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
