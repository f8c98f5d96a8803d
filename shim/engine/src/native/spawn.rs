//! Forking a process into a container's cgroup and namespaces.
//!
//! Some namespaces take effect only for the children of the process that enters them, so the parent
//! enters those first. Where the worker must stay on the host, that parent is a short-lived
//! intermediate process, like stage 1 (`STAGE_CHILD`) of runc's `nsexec`.

use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use anyhow::{Context, Result, bail};
use berth_cgroups::CgroupFds;
use berth_config::CpuSet;
use berth_sys::process::Fork;
use berth_sys::{Channel, affinity, files};
use nix::sched::CloneFlags;
use oci_spec::runtime::{LinuxNamespaceType, Process};

use super::namespaces::{Namespaces, flag_names};
use super::sync::SyncMessage;
use super::{attributes, credentials};

/// What to do with the CPU affinity that the process inherits.
#[derive(Debug, Clone, Copy)]
pub enum Affinity<'a> {
    /// Widen it to the whole cpuset. If `expected` is given, fail unless that is the result.
    Reset { expected: Option<&'a CpuSet> },
    /// Set it to these CPUs.
    Set(&'a CpuSet),
    /// Leave it unchanged.
    Inherit,
}

/// The cgroup, namespaces and CPU affinity in which a new process is to run.
pub struct Spawner<'a> {
    pub cgroup_fds: CgroupFds,
    pub namespaces: &'a Namespaces,
    pub affinity: Affinity<'a>,
}

impl Spawner<'_> {
    /// Moves the caller, irreversibly, into the namespaces that its child must inherit. Before
    /// that, it sets what needs privileges on the host.
    pub fn prepare_parent(&self, process: &Process) -> Result<()> {
        leave_host(self.namespaces, process)?;
        credentials::protect_process()
    }

    /// Forks a child of the caller, which stays on the host. The child does for itself what
    /// [`prepare_parent`](Self::prepare_parent) would, so no namespace may
    /// [need its parent](Namespaces::needs_parent). The caller must not be dumpable, which the child inherits.
    pub fn fork_child(
        self,
        process: &Process,
        channel: Channel,
        child_main: impl FnOnce(&Channel) -> anyhow::Error,
    ) -> Result<u32> {
        let namespaces = self.namespaces;
        let forked = berth_sys::process::clone_child(
            namespaces.created_by_fork(),
            self.cgroup_fds.unified(),
        );
        self.after_fork(forked, || leave_host(namespaces, process), channel, child_main)
    }

    /// Runs [`prepare_parent`](Self::prepare_parent) and [`fork`](Self::fork) in an intermediate
    /// process, so that the caller stays on the host. Between the two, the caller runs `configure`,
    /// if given, with the pid of the intermediate process.
    pub fn fork_via_intermediate(
        mut self,
        process: &Process,
        configure: Option<&dyn Fn(u32) -> Result<()>>,
        channel: Channel,
        child_main: impl FnOnce(&Channel) -> anyhow::Error,
    ) -> Result<u32> {
        use LinuxNamespaceType::{Cgroup, Pid, User};
        let namespaces = self.namespaces;
        // Unless the child gets a new PID namespace, the processes of a user namespace that it
        // joins can see it as soon as it is forked. It must not have the host's uid 0 by then.
        let is_visible_in_userns = namespaces.joins(User) && !namespaces.creates(Pid);
        // `CLONE_INTO_CGROUP` is denied to the root of a user namespace, and to a process whose
        // cgroup namespace does not contain the target ("Delegation Containment" in the kernel's
        // cgroup-v2.rst). In those cases the intermediate process itself starts in the cgroup.
        let starts_in_cgroup =
            is_visible_in_userns || namespaces.has(User) && namespaces.joins(Cgroup);
        let (intermediate, intermediate_end) = Channel::pair()?;
        let forked = match starts_in_cgroup.then(|| self.cgroup_fds.take_unified()).flatten() {
            Some(cgroup) => {
                berth_sys::process::clone_child(CloneFlags::empty(), Some(cgroup.as_fd()))
                    .context("fork into the cgroup")?
            }
            None => berth_sys::process::fork()?,
        };
        let Fork::Parent { child: intermediate_pid } = forked else {
            drop(intermediate);
            let forked = self.prepare_parent(process).and_then(|()| {
                configure.map_or(Ok(()), |_| SyncMessage::request_host_setup(&intermediate_end))?;
                if is_visible_in_userns {
                    credentials::become_root().and_then(|()| credentials::protect_process())?;
                }
                self.fork(channel, child_main)
            });
            match forked.and_then(|pid| Ok(intermediate_end.send(&SyncMessage::Forked(pid), &[])?))
            {
                Ok(()) => berth_sys::process::exit_now(0),
                Err(error) => SyncMessage::exit_with_error(&intermediate_end, &error),
            }
        };
        drop((self, channel, child_main, intermediate_end));
        loop {
            match (SyncMessage::receive(&intermediate)?, configure) {
                (SyncMessage::Forked(pid), _) => return Ok(pid),
                (SyncMessage::HostSetup, Some(configure)) => configure(intermediate_pid)?,
                (other, _) => bail!("unexpected sync message {other:?}"),
            }
            intermediate.sync()?;
        }
    }

    /// Forks a sibling of the caller (`CLONE_PARENT`), which runs `child_main` on the container's
    /// CPUs and in its namespaces. `child_main` returns only with an error, which is sent on
    /// `channel`.
    pub fn fork(
        self,
        channel: Channel,
        child_main: impl FnOnce(&Channel) -> anyhow::Error,
    ) -> Result<u32> {
        let forked = berth_sys::process::clone_sibling(
            self.namespaces.created_by_fork(),
            self.cgroup_fds.unified(),
        );
        self.after_fork(forked, || Ok(()), channel, child_main)
    }

    fn after_fork(
        self,
        forked: io::Result<Fork>,
        first: impl FnOnce() -> Result<()>,
        channel: Channel,
        child_main: impl FnOnce(&Channel) -> anyhow::Error,
    ) -> Result<u32> {
        let context = || match self.namespaces.created_by_fork() {
            none if none.is_empty() => "fork into the cgroup".to_owned(),
            flags => format!("fork into the cgroup, and create namespaces {}", flag_names(flags)),
        };
        match forked.with_context(context)? {
            Fork::Parent { child } => Ok(child),
            Fork::Child => {
                // Standard error is about to become the container's.
                log::set_max_level(log::LevelFilter::Off);
                let set_up = first().and_then(|()| self.set_up_child());
                let error = set_up.map_or_else(|error| error, |()| child_main(&channel));
                SyncMessage::exit_with_error(&channel, &error)
            }
        }
    }

    /// The child's first steps: the cgroup v1 hierarchies, the affinity, a session and the remaining
    /// namespaces.
    fn set_up_child(self) -> Result<()> {
        self.cgroup_fds.join_v1().context("join the cgroup")?;
        match self.affinity {
            Affinity::Reset { expected } => {
                // The kernel remembers the affinity that an ancestor requested, as with `taskset
                // containerd`, and intersects every later cpuset with it. runc resets it too
                // (`tryResetCPUAffinity`).
                affinity::set(0, &CpuSet::every()).context("reset the CPU affinity")?;
                expected.map_or(Ok(()), |cpus| affinity::expect(0, cpus))?;
            }
            Affinity::Set(cpus) => {
                affinity::set(0, cpus).with_context(|| format!("set the CPU affinity {cpus}"))?
            }
            Affinity::Inherit => {}
        }
        rustix::process::setsid().context("start a session")?;
        self.namespaces.enter_after_fork()
    }
}

/// Sets what needs privileges on the host, and then enters the first of the namespaces.
fn leave_host(namespaces: &Namespaces, process: &Process) -> Result<()> {
    if let Some(score) = process.oom_score_adj() {
        files::write(Path::new("/proc/self/oom_score_adj"), score)?;
    }
    attributes::raise_hard_limits(process)?;
    // Until the process executes its program, /proc/PID/environ would show containerd's environment.
    berth_sys::process::erase_environment().context("clear the environment")?;
    namespaces.enter_before_fork()
}
