//! Launching a further process in a running container.

use std::convert::Infallible;
use std::path::Path;

use anyhow::{Context, Result};
use berth_config::{CgroupPath, CpuSet};
use berth_hooks::cgroup::{Cgroup, Version};
use berth_hooks::{affinity, files};
use oci_spec::runtime::{LinuxNamespaceType, Process};
use rustix::event::PollFlags;

use super::confine::{Confinement, Role};
use super::console::Console;
use super::launch::{Affinity, Doors, Entry, Report};
use super::namespaces::Namespaces;
use super::{identity, sections, support};
use crate::channel::Channel;
use crate::engine::validate::invalid;
use crate::engine::{Init, Parked, Subject, cpu_list, exec_cpus};
use crate::fault::Kind;
use crate::ready;
use crate::stdio::ChildEnds;

/// The worker itself enters the namespaces, unless one is a user namespace. It stays outside the PID
/// namespace, so the container never sees a process that has the host's root directory.
pub fn launch(
    subject: &Subject,
    init: &Init,
    process: Process,
    stdio: ChildEnds,
) -> Result<Parked> {
    let (containers, linux) = sections(&subject.spec)?;
    let process = inherit(process, containers);
    support::validate_process(&process).map_err(invalid)?;

    let found = Namespaces::of_process(linux, init.pid).and_then(|namespaces| {
        let cgroup = cgroup_for_exec(&subject.cgroup, init.pid)?;
        Ok((namespaces, Doors::open(&cgroup)?, cgroup))
    });
    // If init is alive now, the pid was its own throughout.
    if !ready::peek(&init.pidfd, PollFlags::IN)?.is_empty() {
        return Err(Kind::FailedPrecondition.because("the container's init has exited").into());
    }
    let (namespaces, doors, cgroup) = found?;
    let confinement = Confinement::new(subject, &process, Role::Exec)?;
    let (console, masters) = Console::new(stdio, &process)?;
    let (gate, child_end) = Channel::pair()?;

    let last = exec_cpus(subject, &cgroup, &process)?;
    let affinity = prepare_affinity(&cgroup, &process, last.as_ref())?;
    let entry = Entry { doors, namespaces: &namespaces, affinity };
    let mut host_ends = Some((gate, masters));
    let body = |channel: &Channel| {
        host_ends = None;
        let run = || -> Result<Infallible> {
            identity::join_keyring(subject, None)?;
            console.attach(&process)?;
            confinement.confine_and_execute(channel)
        };
        let Err(error) = run();
        error
    };
    let pid = if namespaces.has(LinuxNamespaceType::User) {
        entry.fork_from_stager(&process, None, child_end, body)?
    } else {
        entry.stage(&process)?;
        entry.fork(child_end, body)?
    };
    let (gate, masters) = host_ends.context("only the child gives up the gate")?;
    Report::next(&gate)?;
    Ok(Parked { pid, gate: Some(gate.into()), terminal: masters.take()? })
}

/// What an exec's process leaves out is the container's, but for its rlimits, as under runc.
fn inherit(mut process: Process, containers: &Process) -> Process {
    macro_rules! default_to_containers {
        ($($get:ident $set:ident),*) => {
            $(process.$set(process.$get().clone().or_else(|| containers.$get().clone()));)*
        };
    }
    default_to_containers!(
        capabilities set_capabilities,
        apparmor_profile set_apparmor_profile,
        scheduler set_scheduler,
        io_priority set_io_priority,
        exec_cpu_affinity set_exec_cpu_affinity
    );
    let umask = process.user().umask().or(containers.user().umask());
    process.user_mut().set_umask(umask);
    process
}

/// On v2, a cgroup that passes controllers down takes no processes. An init that has arranged
/// that, as systemd does, has moved itself to a child, and the exec follows it there.
fn cgroup_for_exec(cgroup: &Cgroup, init: u32) -> Result<Cgroup> {
    let Some(dir) = cgroup.unified_dir().filter(|_| cgroup.layout().version() == Version::V2)
    else {
        return Ok(cgroup.clone());
    };
    if files::read(&dir.join("cgroup.subtree_control"))?.trim().is_empty() {
        return Ok(cgroup.clone());
    }
    let memberships = files::read(Path::new(&format!("/proc/{init}/cgroup")))?;
    let path =
        memberships.lines().find_map(|line| line.strip_prefix("0::")?.parse::<CgroupPath>().ok());
    let path = path.filter(|path| path.is_within(cgroup.path()));
    Ok(cgroup.layout().cgroup(path.context("init has left the container's cgroup")?))
}

/// Gives the worker the mask with which the exec is to be born, so that one that is narrowed never
/// runs on the container's other CPUs, not even before it is the user's program.
fn prepare_affinity<'a>(
    cgroup: &Cgroup,
    process: &Process,
    last: Option<&'a CpuSet>,
) -> Result<Affinity<'a>> {
    let asked = process.exec_cpu_affinity().as_ref();
    match (cpu_list(asked.and_then(|asked| asked.initial().as_deref()))?, last) {
        (Some(initial), _) => {
            let context = || format!("set execCPUAffinity.initial {initial}");
            affinity::set(0, &initial).with_context(context)?;
            Ok(last.map_or(Affinity::Keep, Affinity::Exactly))
        }
        (None, Some(last)) => {
            // The worker cannot have the CPUs of a partition, but can pass the wish for them on. If
            // it can have none of this, the exec still narrows itself.
            let _ = affinity::set(0, &(&(&affinity::get(0)? - &cgroup.effective_cpus()?) | last));
            Ok(Affinity::Exactly(last))
        }
        // It may find fewer CPUs than were reserved: one can go offline, or init's cgroup be narrower.
        (None, None) => Ok(Affinity::Reset { expected: None }),
    }
}
