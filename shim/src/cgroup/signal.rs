//! Signalling the processes in a cgroup.

use std::collections::BTreeSet;
use std::fs::File;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use berth_hooks::cgroup::Cgroup;
use berth_hooks::files;
use nix::unistd::getsid;
use rustix::event::PollFlags;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use super::controls;
use crate::ready;
use crate::sys::{self, SIGKILL};

const KILL_TIMEOUT: Duration = Duration::from_secs(10);
/// How often a session is searched for processes that were forked during the last search.
const SWEEPS: usize = 8;

/// A paused container stays paused, unless the signal is SIGKILL: on v1 the frozen do not die.
pub fn signal_all(cgroup: &Cgroup, signal: u32) -> Result<()> {
    let controls = controls(cgroup);
    let was_frozen = controls.is_frozen().unwrap_or(false);
    let killed = signal == SIGKILL
        && cgroup
            .unified_dir()
            .is_some_and(|dir| files::write(&dir.join("cgroup.kill"), 1).is_ok());
    if killed && !was_frozen {
        return Ok(());
    }
    // Frozen processes can neither fork nor exit, so the list is complete and its pids stay theirs.
    let froze = !was_frozen
        && controls.set_frozen(true).inspect_err(|error| log::warn!("{error:#}")).is_ok();
    let sent = cgroup.processes().map_err(anyhow::Error::from).and_then(|pids| {
        pids.into_iter().try_for_each(|pid| match sys::kill(pid, signal) {
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => Ok(()),
            result => result.with_context(|| format!("send signal {signal} to process {pid}")),
        })
    });
    if froze || (was_frozen && signal == SIGKILL) {
        controls.set_frozen(false)?;
    }
    sent
}

/// Kills what is left of a session, without waiting for it to die.
pub fn kill_session(cgroup: &Cgroup, id: u32) -> Result<()> {
    let session = |pid: &Pid| getsid(Some(nix::unistd::Pid::from_raw(pid.as_raw_pid())));
    let is_member = |pid: &Pid| session(pid).is_ok_and(|it| it.as_raw() as u32 == id);
    let mut killed = BTreeSet::new();
    for _ in 0..SWEEPS {
        let before = killed.len();
        let pids = cgroup.processes()?.into_iter().filter_map(|pid| Pid::from_raw(pid as i32));
        for pid in pids.filter(is_member) {
            // Asked again with the pidfd in hand, the answer is about the process that it signals.
            if killed.insert(pid.as_raw_pid())
                && let Ok(pidfd) = pidfd_open(pid, PidfdFlags::empty())
                && is_member(&pid)
            {
                let _ = pidfd_send_signal(pidfd, Signal::KILL);
            }
        }
        if killed.len() == before {
            break;
        }
    }
    Ok(())
}

/// Kills every process and returns when they are gone.
pub fn empty(cgroup: &Cgroup) -> Result<()> {
    let deadline = Instant::now() + KILL_TIMEOUT;
    loop {
        let pids = cgroup.processes()?;
        let Some(&first) = pids.first() else { return await_unpopulated(cgroup, deadline) };
        ensure!(Instant::now() < deadline, "process {first} in {} outlives SIGKILL", cgroup.path());
        // Opened before the kill, while the pid is still that process's.
        let last = pids.last().and_then(|&pid| Pid::from_raw(pid as i32));
        let pidfd = last.and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
        signal_all(cgroup, SIGKILL)?;
        if let Some(pidfd) = pidfd {
            // A PID namespace's init can be kept from finishing by zombies that others must reap.
            ready::block_on(pidfd, PollFlags::IN, Instant::now() + Duration::from_millis(100))?;
        }
    }
}

/// A process leaves the list before it has freed its memory, which takes its CPUs a while longer.
fn await_unpopulated(cgroup: &Cgroup, deadline: Instant) -> Result<()> {
    let Some(Ok(events)) = cgroup.unified_dir().map(|dir| File::open(dir.join("cgroup.events")))
    else {
        return Ok(());
    };
    // Reading rearms the file. It fails once systemd has removed the cgroup.
    while rustix::io::pread(&events, &mut [0; 64], 0).is_ok() && cgroup.is_populated()? {
        let changed = ready::block_on(&events, PollFlags::PRI, deadline)?;
        ensure!(changed, "cgroup {} stays populated after SIGKILL", cgroup.path());
    }
    Ok(())
}
