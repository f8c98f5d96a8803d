//! Launching a further process in a running container.

use std::convert::Infallible;
use std::path::Path;

use anyhow::{Context, Result};
use berth_config::{CgroupPath, CpuSet, ExecCpus};
use berth_hooks::cgroup::{Cgroup, Version};
use berth_hooks::files;
use oci_spec::runtime::{LinuxNamespaceType, Process};
use rustix::event::PollFlags;

use super::confine::{Confinement, Role};
use super::console::Console;
use super::launch::{Affinity, Doors, Entry, Report};
use super::namespaces::Namespaces;
use super::{identity, init, sections, support};
use crate::channel::Channel;
use crate::engine::validate::invalid;
use crate::engine::{Init, Parked, Subject};
use crate::fault::Kind;
use crate::stdio::ChildEnds;
use crate::{ready, sys};

/// The worker itself enters the namespaces. It stays outside the PID namespace, so the container
/// never sees a process that has the host's root.
pub fn launch(
    subject: &Subject,
    init: &Init,
    process: Process,
    stdio: ChildEnds,
) -> Result<Parked> {
    let (containers, linux) = sections(&subject.spec)?;
    let process = inherit(process, containers);
    support::validate_process(&process).map_err(invalid)?;
    let affinity = process.exec_cpu_affinity().as_ref();
    let initial = cpu_list(affinity.and_then(|affinity| affinity.initial().as_deref()))?;
    let last = cpu_list(affinity.and_then(|affinity| affinity.cpu_affinity_final().as_deref()))?;

    let found = Namespaces::of_process(linux, init.pid).and_then(|namespaces| {
        Ok((namespaces, Doors::open(&cgroup_for_exec(&subject.cgroup, init.pid)?)?))
    });
    // If init is alive now, the pid was its own throughout.
    if !ready::peek(&init.pidfd, PollFlags::IN)?.is_empty() {
        return Err(Kind::FailedPrecondition.because("the container's init has exited").into());
    }
    let (namespaces, doors) = found?;
    let confinement = Confinement::new(subject, &process, Role::Exec)?;
    let (console, masters) = Console::new(stdio, &process)?;
    let (gate, child_end) = Channel::pair()?;

    if let Some(cpus) = &initial {
        sys::set_affinity(cpus).with_context(|| format!("set execCPUAffinity.initial {cpus}"))?;
    }
    // An exec may find fewer CPUs than were reserved: one can go offline, or init's cgroup be narrower.
    let affinity = match (&initial, &last) {
        (Some(_), None) => Affinity::Keep,
        _ => Affinity::Reset { expected: None },
    };
    let entry = Entry { doors, namespaces: &namespaces, affinity };
    entry.stage(&process)?;
    let mut host_ends = Some((gate, masters));
    let pid = entry.fork(child_end, |channel| {
        host_ends = None;
        let run = || -> Result<Infallible> {
            narrow_affinity(last.as_ref(), subject.record.exec_cpus)?;
            if namespaces.has(LinuxNamespaceType::User) {
                identity::become_root()?;
            }
            init::join_keyring(subject, None)?;
            console.attach(&process)?;
            confinement.confine_and_execute(channel)
        };
        let Err(error) = run();
        error
    })?;
    let (gate, masters) = host_ends.context("only the child gives up the gate")?;
    Report::next(&gate)?;
    Ok(Parked { pid, gate: Some(gate.into()), terminal: masters.take()? })
}

/// What an exec's process leaves out is the container's.
fn inherit(mut process: Process, containers: &Process) -> Process {
    macro_rules! default_to_containers {
        ($($get:ident $set:ident),*) => {
            $(process.$set(process.$get().clone().or_else(|| containers.$get().clone()));)*
        };
    }
    process.set_rlimits(process.rlimits().clone().filter(|limits| !limits.is_empty()));
    process
        .set_apparmor_profile(process.apparmor_profile().clone().filter(|name| !name.is_empty()));
    default_to_containers!(
        capabilities set_capabilities,
        rlimits set_rlimits,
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

fn cpu_list(list: Option<&str>) -> Result<Option<CpuSet>> {
    let cpus: CpuSet = list.unwrap_or_default().parse().context("process.execCPUAffinity")?;
    Ok(Some(cpus).filter(|cpus| !cpus.is_empty()))
}

fn narrow_affinity(last: Option<&CpuSet>, policy: ExecCpus) -> Result<()> {
    if let Some(cpus) = last {
        sys::set_affinity(cpus).with_context(|| format!("set execCPUAffinity.final {cpus}"))?;
    }
    if policy == ExecCpus::First {
        sys::set_affinity(&sys::affinity(0)?.iter().take(1).collect())?;
    }
    Ok(())
}
