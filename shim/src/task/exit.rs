//! What follows the death of a process, up to its `TaskExit` event.

use std::rc::Rc;

use anyhow::Result;
use berth_sys::describe;
use berth_sys::process::SIGKILL;
use containerd_shim_protos::events::task::TaskExit;
use tokio::task::spawn_local;

use super::container::{Container, EVENT_TIMEOUT};
use super::phase::{Event, Phase};
use super::process::Process;
use crate::docker::is_dockers;
use crate::exit::Exit;
use crate::worker::Job;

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
    /// the pool, and its execs' exits have been published.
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
            if let Some(child) = exec.child() {
                let _ = child.signal(SIGKILL);
            }
        }
        let guard = self.cgroup_lock.lock().await;

        if (self.created.is_reserved || self.cgroup.is_populated().unwrap_or(true))
            && self.bundle_state().is_own()
            && let Err(error) = self.run(Job::Release).await
        {
            log::error!("{}: release: {error:#}", self.id());
        }
        drop(guard);
        for exec in self.execs() {
            exec.until(|phase| matches!(phase, Phase::Created | Phase::Stopped(_))).await;
        }
        self.publish_exit(&self.init, exit).await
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
        if info.by_signal
            && !exec.endpoints.terminal
            && let Some(Err(error)) = session.map(|session| self.cgroup.kill_session(session))
        {
            log::warn!("exec {:?}: kill its children: {}", exec.id, describe(&error));
        }
        self.publish_exit(&exec, info.exit).await
    }

    async fn publish_exit(&self, process: &Process, exit: Exit) -> Result<()> {
        // dockerd reads a container's output whenever it runs, and does not return for an exec's.
        let is_dockers = is_dockers(&self.shared.namespace);
        let is_away = || is_dockers || self.shared.events.containerd_is_away();
        process.drain_output(|| process.id == self.id() && is_away()).await;
        // Whoever waits for the process looks for its OOM event straight afterwards.
        if self.oom.check() {
            self.shared.events.flush(self.id(), EVENT_TIMEOUT).await;
        }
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
