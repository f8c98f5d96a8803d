//! The requests for a container's execs.

use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use berth_io::Endpoints;
use berth_sys::failpoint::reach as failpoint;
use berth_sys::process::SIGKILL;
use containerd_shim_protos::events::task::{TaskExecAdded, TaskExecStarted};

use super::cancellation::Cancellation;
use super::container::{Container, NEVER_RAN, wait_if_exited};
use super::phase::{Event, Phase};
use super::process::Process;
use crate::exit::Exit;
use crate::reaper::Child;
use crate::status::{Code, Status};
use crate::worker::{Exec, Job};

/// How long after init's death an exec that is being started has to fail by itself, with its
/// runtime's own reason and cleanup.
const EXEC_GRACE: Duration = Duration::from_secs(1);

/// How often an exec that has yet to start checks whether the container is frozen.
const FROZEN_INTERVAL: Duration = Duration::from_secs(5);

impl Container {
    pub fn add_exec(&self, id: String, endpoints: Endpoints, definition: String) -> Result<()> {
        // While init's exit waits for an exec's start, the container is running as far as containerd knows.
        if self.init.phase() == Phase::Paused
            || self.execs().iter().all(|it| it.phase() != Phase::Starting)
        {
            self.check_accepts_execs()?;
        }
        endpoints.outputs()?;
        // Docker takes an exit whose id is the container's for init's.
        if id.is_empty() || id == self.id() || self.execs.borrow().contains_key(&id) {
            return Err(Status::new(
                Code::AlreadyExists,
                format_args!("process {id:?} already exists"),
            )
            .into());
        }
        self.publish(&TaskExecAdded {
            container_id: self.id().to_owned(),
            exec_id: id.clone(),
            ..Default::default()
        });
        self.execs
            .borrow_mut()
            .insert(id.clone(), Rc::new(Process::new(id, endpoints, definition)));
        self.shared.expect_job();
        Ok(())
    }

    pub async fn start_exec(
        self: &Rc<Self>,
        exec: Rc<Process>,
        cancelled: impl Future<Output = Status>,
    ) -> Result<u32> {
        self.check_accepts_execs()?;
        exec.advance(Event::Start)?;
        if let Err(error) = self.launch_exec(&exec, cancelled).await {
            self.exec_counters.borrow_mut().add(None);
            exec.advance(Event::Cancel(Exit::now(NEVER_RAN)))?;
            return Err(error);
        }
        let session = exec.child().and_then(Child::session);
        // It exists now. If it dies before its execve, that is an exit like any other.
        tokio::select! {
            biased;
            opened = exec.start() => opened.unwrap_or_else(|error| log::warn!("exec {:?}: {error:#}", exec.id)),
            // The container can send it SIGSTOP before its execve, and init's exit must not wait for it.
            _ = self.init_exit() => {}
        }
        let (pid, exec_id) = (exec.pid(), exec.id.clone());
        self.publish(&TaskExecStarted {
            container_id: self.id().to_owned(),
            exec_id,
            pid,
            ..Default::default()
        });
        exec.advance(Event::Started)?;
        self.watch_exec(exec, session);
        Ok(pid)
    }

    async fn launch_exec(
        &self,
        exec: &Process,
        cancelled: impl Future<Output = Status>,
    ) -> Result<()> {
        let init = self.init.child().context("the container has no init")?;
        let (process, size) = exec.take_definition();
        let job =
            Job::Exec(Exec { init: init.pid(), process, terminal: exec.endpoints.terminal, size });
        let overdue = async {
            let exit = self.init_exit().await;
            tokio::time::sleep(EXEC_GRACE).await;
            exit
        };
        let cancelled = async {
            tokio::select! {
                status = cancelled => status,
                status = self.stays_frozen() => status,
                exit = overdue => Phase::Exiting(exit).refusal("exec in"),
            }
        };
        let cancelled = pin!(cancelled);
        let mut cancellation = Cancellation::new(cancelled);
        let context = self.shared.logger_context(&exec.id, &self.bundle);
        let opening = exec.endpoints.open(exec.endpoints.outputs()?, context);
        let (opened, stdio) = cancellation.or(opening).await?;
        failpoint("server.exec.launch")?;
        let (workers, running, init) = (&self.shared.workers, self.jobs.begin(), init.pidfd()?);
        let mut launched = workers
            .launch(&self.bundle, job, running, stdio, Some(init), cancellation.wait())
            .await?;
        let child = launched.child.clone();
        let connect = async {
            failpoint("server.exec.connect")?;
            let (terminal, client) = (launched.terminal.take(), self.shared.client());
            let streams = opened.connect(terminal, None, self.created.memory_limit, client);
            exec.attach(launched, cancellation.or(streams).await?).await
        };
        // An exec of an OCI runtime has no start socket, so it would not exit by itself.
        connect.await.inspect_err(|_| drop(child.signal(SIGKILL)))
    }

    /// Returns if something other than `Pause` keeps the cgroup frozen. An exec stops as it enters.
    async fn stays_frozen(&self) -> Status {
        let mut was_frozen = false;
        loop {
            tokio::time::sleep(FROZEN_INTERVAL).await;
            let frozen = self.cgroup.check_thawed().err();
            match frozen.filter(|_| self.init.phase() != Phase::Paused) {
                Some(error) if was_frozen => return Status::new(Code::FailedPrecondition, error),
                frozen => was_frozen = frozen.is_some(),
            }
        }
    }

    pub(super) async fn init_exit(&self) -> Exit {
        match self.init.child() {
            Some(init) => init.exit().await,
            None => std::future::pending().await,
        }
    }

    fn check_accepts_execs(&self) -> Result<(), Status> {
        match self.init.phase() {
            Phase::Paused => Err(Phase::Paused.refusal("exec in")),
            _ if self.init.child().is_none_or(|child| child.is_reaped()) => Err(Status::new(
                Code::FailedPrecondition,
                "cannot exec in a container that is stopped",
            )),
            _ => Ok(()),
        }
    }

    pub async fn delete_exec(&self, exec: &Rc<Process>) -> Result<Exit> {
        if exec.until(|phase| phase != Phase::Starting).await == Phase::Created {
            // The stock shim's status for one that nobody tried to start.
            exec.advance(Event::Cancel(Exit::now(0)))?;
        }
        let exit = wait_if_exited(exec).await?;
        exec.close_streams().await;
        self.execs.borrow_mut().retain(|_, other| !Rc::ptr_eq(other, exec));
        Ok(exit)
    }
}
