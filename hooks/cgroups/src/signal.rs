//! Signalling the processes in a cgroup.

use std::collections::BTreeSet;
use std::fs::File;
use std::time::{Duration, Instant};

use berth_sys::process::{SIGKILL, kill};
use berth_sys::{describe, files, poll};
use nix::unistd::getsid;
use rustix::event::PollFlags;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use crate::cgroup::Cgroup;
use crate::error::Error;

const KILL_TIMEOUT: Duration = Duration::from_secs(10);
/// How often a session is searched for processes that were forked during the last search.
const SESSION_SEARCHES: usize = 8;

impl Cgroup {
    /// Sends `signal` to every process. A paused container stays paused, unless the signal is
    /// SIGKILL: on v1, a frozen process dies only once it is thawed.
    pub fn signal_all(&self, signal: u32) -> Result<(), Error> {
        let was_frozen = self.is_frozen();
        if signal == SIGKILL && self.write_kill_file() && !was_frozen {
            return Ok(self.thaw_children()?);
        }

        // Frozen processes can neither fork nor exit, so the list is complete and no pid is reused.
        let froze = !was_frozen
            && self.freeze().inspect_err(|error| log::warn!("{}", describe(error))).is_ok();
        let sent = self.processes().map_err(Error::from).and_then(|pids| {
            pids.into_iter().try_for_each(|pid| match kill(pid, signal) {
                Err(error) if error.raw_os_error() == Some(libc::ESRCH) => Ok(()),
                result => {
                    result.map_err(Error::os(format!("send signal {signal} to process {pid}")))
                }
            })
        });
        if froze || (was_frozen && signal == SIGKILL) {
            self.thaw()?;
        }
        if signal == SIGKILL {
            self.thaw_children()?;
        }
        sent
    }

    /// Has the kernel kill every process, which it can from Linux 5.14 on. Returns whether it did.
    fn write_kill_file(&self) -> bool {
        self.unified_dir().is_some_and(|dir| files::write(&dir.join("cgroup.kill"), 1).is_ok())
    }

    /// Kills the processes of session `id`, without waiting for them to die.
    pub fn kill_session(&self, id: u32) -> Result<(), Error> {
        // A session of another PID namespace is 0, which rustix cannot return.
        let session = |pid: &Pid| getsid(Some(nix::unistd::Pid::from_raw(pid.as_raw_pid())));
        let is_member = |pid: &Pid| session(pid).is_ok_and(|it| it.as_raw() as u32 == id);
        let mut killed = BTreeSet::new();
        for _ in 0..SESSION_SEARCHES {
            let before = killed.len();
            let pids = self.processes()?.into_iter().filter_map(|pid| Pid::from_raw(pid as i32));
            for pid in pids.filter(is_member) {
                // The second check, with the pidfd open, rules out that the pid has been reused.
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

    /// Kills every process, and returns when they are gone, or when `is_ours` says that the processes
    /// that have just been listed are another container's.
    pub fn kill_and_wait(&self, is_ours: impl Fn() -> bool) -> Result<(), Error> {
        // Live processes could add child cgroups for as long as the first listing lasts.
        if self.has_children() {
            self.signal_all(SIGKILL)?;
        }
        let deadline = Instant::now() + KILL_TIMEOUT;
        loop {
            let pids = self.processes()?;
            let Some(&pid) = pids.first() else { return self.wait_until_unpopulated(deadline) };
            if !is_ours() {
                return Ok(());
            } else if Instant::now() >= deadline {
                return Err(Error::SurvivedKill { cgroup: self.path().clone(), pid });
            }
            // Opened before the kill, while the pid is still that process's.
            let last = pids.last().and_then(|&pid| Pid::from_raw(pid as i32));
            let pidfd = last.and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
            self.signal_all(SIGKILL)?;
            if let Some(pidfd) = pidfd {
                // The wait is short: a PID namespace's init exits only after others have reaped
                // their zombies in it (`zap_pid_ns_processes` in kernel/pid_namespace.c).
                poll::wait_for(pidfd, PollFlags::IN, Instant::now() + Duration::from_millis(100))
                    .map_err(Error::os("wait for a killed process"))?;
            }
        }
    }

    /// A process leaves `cgroup.procs` before it has freed its memory, and uses its CPUs until then.
    fn wait_until_unpopulated(&self, deadline: Instant) -> Result<(), Error> {
        let Some(Ok(events)) = self.unified_dir().map(|dir| File::open(dir.join("cgroup.events")))
        else {
            return Ok(());
        };
        // Reading rearms the notification. It fails once systemd has removed the cgroup.
        while rustix::io::pread(&events, &mut [0; 64], 0).is_ok() && self.is_populated()? {
            let changed = poll::wait_for(&events, PollFlags::PRI, deadline);
            if !changed.map_err(Error::os("wait for cgroup.events"))? {
                return Err(Error::StillPopulated(self.path().clone()));
            }
        }
        Ok(())
    }
}
