//! Creating an additional process in a running container, as runc's `linuxSetnsInit.Init` does.

use std::convert::Infallible;

use anyhow::{Context, Result};
use berth_cgroups::{Cgroup, CgroupFds, Part};
use berth_config::CpuSet;
use berth_sys::{Channel, affinity, poll};
use oci_spec::runtime::{LinuxNamespaceType, Process};
use rustix::event::PollFlags;

use super::confine::Confinement;
use super::console::Console;
use super::namespaces::Namespaces;
use super::role::Role;
use super::spawn::{Affinity, Spawner};
use super::sync::SyncMessage;
use super::{credentials, support};
use crate::container::Container;
use crate::error::{Error, ErrorKind};
use crate::exec_affinity::{cpu_list, exec_cpus};
use crate::interface::{CreatedProcess, InitProcess, StdioFds};
use crate::validate::process_and_linux;

/// The worker itself joins the namespaces, unless one is a user namespace. Joining a PID namespace
/// affects only its children (setns(2)), so the container never sees a process that has the host's
/// root directory.
pub fn create(
    container: &Container,
    init: &InitProcess,
    process: Process,
    stdio: StdioFds,
) -> Result<CreatedProcess> {
    let (init_process, linux) = process_and_linux(&container.spec)?;
    let process = inherit_from_init(process, init_process);
    support::validate_process(&process).map_err(Error::invalid_because)?;

    let opened = Namespaces::of_process(linux, init.pid).and_then(|namespaces| {
        let cgroup = match container.record.is_split {
            true => container.cgroup.entered_as(Part::Execs),
            false => container.cgroup.for_exec(init.pid)?,
        };
        Ok((namespaces, CgroupFds::open(&cgroup)?, cgroup))
    });
    // If init is still alive, its pid was not reused while those were opened.
    if !poll::peek(&init.pidfd, PollFlags::IN)?.is_empty() {
        return Err(
            Error::new(ErrorKind::FailedPrecondition, "the container's init has exited").into()
        );
    }
    let (namespaces, cgroup_fds, cgroup) = opened?;
    let confinement = Confinement::new(container, &process, Role::Exec)?;
    let (console, master_receiver) = Console::new(stdio, &process)?;
    let (start_socket, child_end) = Channel::pair()?;

    let final_cpus = exec_cpus(container, &cgroup, &process)?;
    let affinity = prepare_affinity(&cgroup, &process, final_cpus.as_ref())?;
    let spawner = Spawner { cgroup_fds, namespaces: &namespaces, affinity };
    let mut worker_fds = Some((start_socket, master_receiver));
    let child_main = |channel: &Channel| {
        // The child closes its copies, so that it reads EOF if the other side exits.
        worker_fds = None;
        let run = || -> Result<Infallible> {
            credentials::join_keyring(container, None)?;
            console.attach(&process)?;
            confinement.confine_and_execute(channel)
        };
        let Err(error) = run();
        error
    };
    let pid = if namespaces.has(LinuxNamespaceType::User) {
        spawner.fork_via_intermediate(&process, None, child_end, child_main)?
    } else {
        spawner.prepare_parent(&process)?;
        spawner.fork(child_end, child_main)?
    };
    let (start_socket, master_receiver) =
        worker_fds.context("the start socket was closed in the worker")?;
    SyncMessage::receive(&start_socket)?;
    Ok(CreatedProcess {
        pid,
        start_socket: Some(start_socket.into()),
        terminal: master_receiver.take()?,
    })
}

/// Fills in what an exec's process leaves out from the spec's `process`, as runc's `newInitConfig`
/// does. The rlimits are not inherited, since runc never stores init's in its `Config`.
fn inherit_from_init(mut process: Process, init_process: &Process) -> Process {
    macro_rules! default_to_init {
        ($($get:ident $set:ident),*) => {
            $(process.$set(process.$get().clone().or_else(|| init_process.$get().clone()));)*
        };
    }
    default_to_init!(
        capabilities set_capabilities,
        apparmor_profile set_apparmor_profile,
        scheduler set_scheduler,
        io_priority set_io_priority,
        exec_cpu_affinity set_exec_cpu_affinity
    );
    let umask = process.user().umask().or(init_process.user().umask());
    process.user_mut().set_umask(umask);
    process
}

/// Sets the worker's affinity to the one that the exec is to inherit, and returns what the exec
/// does with it. An exec that is restricted to some CPUs thus never runs on the container's others,
/// even during its setup.
fn prepare_affinity<'a>(
    cgroup: &Cgroup,
    process: &Process,
    final_cpus: Option<&'a CpuSet>,
) -> Result<Affinity<'a>> {
    let requested = process.exec_cpu_affinity().as_ref();
    match (cpu_list(requested.and_then(|requested| requested.initial().as_deref()))?, final_cpus) {
        (Some(initial), _) => {
            let context = || format!("set execCPUAffinity.initial {initial}");
            affinity::set(0, &initial).with_context(context)?;
            Ok(final_cpus.map_or(Affinity::Inherit, Affinity::Set))
        }
        (None, Some(final_cpus)) => {
            // The worker cannot run on the CPUs of a cpuset partition, but the kernel remembers the
            // requested mask, and the child inherits that. If the call fails, the exec still sets
            // its own affinity.
            let _ =
                affinity::set(0, &(&(&affinity::get(0)? - &cgroup.effective_cpus()?) | final_cpus));
            Ok(Affinity::Set(final_cpus))
        }
        // Nothing is expected, because there may be fewer CPUs than were reserved: one can go
        // offline, or init can have moved to a child cgroup with a smaller cpuset.
        (None, None) => Ok(Affinity::Reset { expected: None }),
    }
}
