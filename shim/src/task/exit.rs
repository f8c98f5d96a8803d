//! What follows the death of a process, up to its `TaskExit` event.

use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use berth_io::blocking;
use berth_ledger::docker::is_dockers;
use berth_sys::describe;
use berth_sys::failpoint::reach as failpoint;
use berth_sys::process::SIGKILL;
use containerd_shim_protos::events::task::TaskExit;
use tokio::task::spawn_local;
use tokio::time::{Instant, timeout, timeout_at};

use super::container::{Container, EVENT_TIMEOUT};
use super::phase::{Event, Phase};
use super::process::Process;
use crate::exit::Exit;
use crate::worker::Job;

/// How long an exit waits for its CPUs to be released, or an exec's for its children to be killed.
/// That work goes on afterwards.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(3);
/// How much longer init's exit waits while the container still has processes.
const KILL_TIMEOUT: Duration = Duration::from_secs(10);

impl Container {
    /// Handles init's exit in the background, whenever it comes.
    pub(super) fn watch_init(self: &Rc<Self>) {
        self.spawn(Rc::clone(self).handle_init_exit());
    }

    /// The same for an exec that has been started.
    pub(super) fn watch_exec(self: &Rc<Self>, exec: Rc<Process>, session: Option<u32>) {
        self.spawn(Rc::clone(self).handle_exec_exit(exec, session));
    }

    fn spawn(&self, handler: impl Future<Output = Result<()>> + 'static) {
        let id = self.id().to_owned();
        spawn_local(async move {
            handler.await.unwrap_or_else(|error| log::error!("{id}: publish an exit: {error:#}"));
        });
    }

    /// Init's exit is published last: after the processes that it left are dead, its CPUs are back in
    /// the pool, and its execs' exits have been published. The first two get a limited time.
    async fn handle_init_exit(self: Rc<Self>) -> Result<()> {
        let exit = self.init.exited().await?.exit;
        // systemd is about to remove the cgroup, and its count of OOM kills with it.
        self.oom.check();
        if self.bundle_state().is_own()
            && let Err(error) = exit.save(&self.bundle)
        {
            log::warn!("{}: {}", self.id(), describe(&error));
        }
        for exec in self.execs() {
            exec.until(|phase| phase != Phase::Starting).await;
            // This also bounds the wait for its output. One that has finished keeps all of that.
            if exec.child().is_some_and(|child| !child.has_ended_unkilled()) {
                let _ = exec.signal(SIGKILL);
            }
        }
        let mut releasing = spawn_local(Rc::clone(&self).release());
        let is_overdue = timeout(CLEANUP_TIMEOUT, &mut releasing).await.is_err();
        let deadline = Instant::now() + KILL_TIMEOUT;
        if is_overdue && self.cgroup.is_populated().unwrap_or(false) {
            let _ = timeout_at(deadline, releasing).await;
        }
        for exec in self.execs() {
            let has_ended = |phase: Phase| phase == Phase::Created || phase.has_exited();
            if timeout_at(deadline, exec.until(has_ended)).await.is_ok() {
                exec.until(|phase| matches!(phase, Phase::Created | Phase::Stopped(_))).await;
            }
        }
        self.publish_exit(&self.init, exit).await
    }

    /// Kills what init has left, and returns the container's CPUs to the pool.
    async fn release(self: Rc<Self>) {
        self.jobs.hurry();
        // It counts as a job while it waits for the lock, so that no delete comes before it.
        let running = self.jobs.begin();
        let _guard = self.cgroup_lock.lock().await;
        if (self.may_be_reserved.get() || self.cgroup.is_populated().unwrap_or(true))
            && self.bundle_state().is_own()
            && let Err(error) = self.shared.workers.run(&self.bundle, Job::Release, running).await
        {
            log::error!("{}: release: {error:#}", self.id());
        }
    }

    async fn handle_exec_exit(
        self: Rc<Self>,
        exec: Rc<Process>,
        session: Option<u32>,
    ) -> Result<()> {
        let info = exec.exited().await?;
        self.exec_counters.borrow_mut().add(Some(info));
        // Docker and kubelet end a health check that has timed out by killing its first process,
        // which is often a shell. A terminal's jobs get SIGHUP instead, which they may ignore.
        if let Some(session) = session.filter(|_| info.by_signal && !exec.endpoints.terminal) {
            let (cgroup, id) = (self.cgroup.clone(), exec.id.clone());
            let killing = blocking::run(move || {
                if let Err(error) = cgroup.kill_session(session) {
                    log::warn!("exec {id:?}: kill its children: {}", describe(&error));
                }
            });
            let _ = timeout(CLEANUP_TIMEOUT, spawn_local(killing)).await;
        }
        self.publish_exit(&exec, info.exit).await
    }

    async fn publish_exit(&self, process: &Process, exit: Exit) -> Result<()> {
        // dockerd reads a container's output whenever it runs, and does not return for an exec's.
        let is_dockers = is_dockers(&self.shared.namespace);
        let events = &self.shared.events;
        let is_away =
            || is_dockers || events.containerd_is_away() || events.cri_may_be_recovering();
        process.drain_output(|| process.id == self.id() && is_away()).await;
        // Whoever waits for the process looks for its OOM event straight afterwards.
        if self.oom.check() {
            self.shared.events.flush(self.id(), EVENT_TIMEOUT).await;
        }
        // Nothing may keep an exit from being published.
        let _ = failpoint("server.exit.publish");
        self.publish(&TaskExit {
            container_id: self.id().to_owned(),
            id: process.id.clone(),
            pid: process.pid(),
            exit_status: exit.status,
            exited_at: Some(exit.at.into()).into(),
            ..Default::default()
        });
        Ok(process.advance(Event::Published)?)
    }
}
