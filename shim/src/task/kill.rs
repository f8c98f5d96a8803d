//! Signals, and making sure that SIGKILL ends a container.

use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use berth_sys::process::SIGKILL;
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::container::Container;
use super::phase::Phase;
use super::process::Process;
use crate::status::{Code, Status};
use crate::worker::Job;

/// How long init has to die after each SIGKILL, in seconds.
const KILL_INTERVALS: [u64; 5] = [1, 2, 4, 8, 16];
/// How long a start or a delete waits for an init that it has killed, and a kill for an exec's launch.
const KILL_TIMEOUT: Duration = Duration::from_secs(30);

impl Container {
    /// `all` is for init, and reaches every process in the cgroup.
    pub async fn kill(self: &Rc<Self>, process: &Process, signal: u32, all: bool) -> Result<()> {
        let is_init = process.id == self.id();
        if signal == SIGKILL && is_init {
            return self.kill_init().await;
        } else if all && is_init && !process.phase().has_exited() {
            let _guard = self.cgroup_lock.lock().await;
            self.run_freezing(Job::Signal(signal)).await?;
        } else {
            // An exec that is being launched gets the signal once it runs, as under the stock shim.
            let is_launched = |phase| is_init || phase != Phase::Starting;
            let _ = timeout(KILL_TIMEOUT, process.until(is_launched)).await;
            process.signal(signal)?;
        }
        process.exit_if_unstarted(signal);
        Ok(())
    }

    /// Returns when init's exit has been published.
    pub(super) async fn kill_init_and_wait(self: &Rc<Self>) -> Result<()> {
        self.kill_init().await?;
        timeout(KILL_TIMEOUT, self.init.wait()).await.map(drop).map_err(|_| {
            let message = format!("process {} outlives SIGKILL", self.init.pid());
            Status::new(Code::Unavailable, message).into()
        })
    }

    /// This waits for no other job. What init leaves behind is killed when it dies.
    async fn kill_init(self: &Rc<Self>) -> Result<()> {
        self.init.signal(SIGKILL)?;
        for exec in self.execs() {
            let _ = exec.signal(SIGKILL);
        }
        self.jobs.hurry();
        if self.init.phase() == Phase::Starting {
            // The exit follows the start, which may hang in a hook.
            let jobs = Rc::clone(&self.jobs);
            spawn_local(async move { jobs.finish().await });
        }
        if !self.is_being_killed.replace(true) {
            spawn_local(Rc::clone(self).kill_all_while_init_lives());
        }
        // On v1 a frozen process dies only once it is thawed.
        if self.init.phase() == Phase::Paused || self.cgroup.may_have_frozen_processes() {
            self.run(Job::Signal(SIGKILL)).await?;
        }
        Ok(())
    }

    /// Init cannot die while it waits for a lock that another of the container's processes holds, as
    /// a pipe's. Nor can it if it has been frozen since the signal.
    async fn kill_all_while_init_lives(self: Rc<Self>) {
        for interval in KILL_INTERVALS.map(Duration::from_secs) {
            if timeout(interval, self.init_exit()).await.is_ok() || !self.bundle_state().is_own() {
                break;
            } else if let Err(error) = self.run(Job::Signal(SIGKILL)).await {
                log::warn!("{}: kill every process: {error:#}", self.id());
            }
        }
        self.is_being_killed.set(false);
    }
}
