//! One container: what each request does to it, and the order in which its life is announced.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use berth_hooks::cgroup::{Cgroup, Layout};
use containerd_shim_protos::events::task::{
    TaskCheckpointed, TaskDelete, TaskExecAdded, TaskExecStarted, TaskExit, TaskPaused,
    TaskResumed, TaskStart,
};
use tokio::sync::Mutex;
use tokio::task::spawn_local;

use super::Shared;
use super::account::{Account, Execs};
use super::oom::OomWatch;
use super::phase::{Event, Phase};
use super::process::Process;
use crate::bundle::Bundle;
use crate::cgroup::{controls, kill_session};
use crate::fault::{Fault, Kind};
use crate::options::Checkpoint;
use crate::reaper::{Child, Exit};
use crate::stdio::Endpoints;
use crate::sys::SIGKILL;
use crate::worker::{Create, Created, Job};

/// How long a request waits for containerd to take the events that should precede its answer.
const EVENT_PATIENCE: Duration = Duration::from_secs(2);
/// How long after init's death an exec that is being started has to fail by itself, with its
/// runtime's own reason and cleanup.
const EXEC_PATIENCE: Duration = Duration::from_secs(1);
/// The status of an exec that could not be started.
const NEVER_RAN: u32 = 255;

pub struct Container {
    pub bundle: Bundle,
    pub cgroup: Cgroup,
    pub init: Rc<Process>,
    execs: RefCell<BTreeMap<String, Rc<Process>>>,
    spent: RefCell<Execs>,
    created: Created,
    oom: OomWatch,
    shared: Rc<Shared>,
    /// Held while a worker changes the cgroup, so that no two disagree about its freezer.
    changing: Mutex<()>,
    is_forgotten: Cell<bool>,
}

impl Container {
    /// Places the container and parks its init. After a failure the caller deletes the bundle's
    /// remains.
    pub(super) async fn create(
        shared: Rc<Shared>,
        bundle: Bundle,
        request: Create,
        endpoints: Endpoints,
        cancelled: impl Future<Output = Fault>,
    ) -> Result<Rc<Self>> {
        let init = Rc::new(Process::new(request.id.clone(), endpoints, String::new()));
        tokio::pin!(cancelled);
        let opening = init.endpoints.open([true; 2], shared.owner(&init.id, &bundle));
        let (opened, ends) = unless(&mut cancelled, opening).await?;
        let job = Job::Create(Box::new(request));
        let mut launched = shared.workers.launch(&bundle, job, ends, None, &mut cancelled).await?;
        let created =
            launched.created.take().context("the worker did not describe the container")?;
        let cgroup = Layout::detect()?.cgroup(created.cgroup.clone()).with_driver(created.driver);
        let streams =
            opened.connect(launched.terminal.take(), Some(&created.output), created.memory_limit);
        init.attach(launched, unless(cancelled, streams).await?)?;
        let oom = OomWatch::start(&init, &cgroup, Rc::clone(&shared.events));
        let (execs, spent, changing, is_forgotten) = Default::default();
        let container = Rc::new(Self {
            bundle,
            cgroup,
            init,
            execs,
            spent,
            created,
            oom,
            shared,
            changing,
            is_forgotten,
        });
        container.follow(Rc::clone(&container).see_init_out());
        Ok(container)
    }

    pub fn id(&self) -> &str {
        &self.init.id
    }

    /// An exec, or init if `exec_id` is empty.
    pub fn process(&self, exec_id: &str) -> Result<Rc<Process>, Fault> {
        if exec_id.is_empty() {
            return Ok(Rc::clone(&self.init));
        }
        let exec = self.execs.borrow().get(exec_id).cloned();
        exec.ok_or_else(|| Kind::NotFound.because(format_args!("exec {exec_id:?} does not exist")))
    }

    pub fn execs(&self) -> Vec<Rc<Process>> {
        self.execs.borrow().values().cloned().collect()
    }

    pub fn account(&self) -> Account {
        let running = self.execs().into_iter().filter(|exec| exec.phase() == Phase::Running);
        let running = running.map(|exec| exec.pid()).collect();
        Account { execs: *self.spent.borrow(), running, output: self.init.tallies() }
    }

    pub async fn start_init(&self) -> Result<u32> {
        self.init.advance(Event::Start)?;
        let pid = self.init.pid();
        let mut started = self.init.open_gate().await;
        if started.is_ok() && self.created.needs_start {
            started = self.run(Job::Start { init: pid }).await;
        }
        self.init.advance(Event::Started)?;
        if let Err(error) = started {
            // The engine deletes next, and must find the task stopped.
            self.init.signal(SIGKILL)?;
            self.init.wait().await;
            return Err(error);
        }
        self.publish(&TaskStart { container_id: self.id().to_owned(), pid, ..Default::default() });
        Ok(pid)
    }

    pub fn add_exec(&self, id: String, endpoints: Endpoints, definition: String) -> Result<()> {
        // While init's exit waits for an exec's start, the container is running to its engine.
        if self.init.phase() == Phase::Paused
            || self.execs().iter().all(|it| it.phase() != Phase::Starting)
        {
            self.check_accepts_execs()?;
        }
        endpoints.outputs()?;
        // Docker takes an exit whose id is the container's for init's.
        if id.is_empty() || id == self.id() || self.execs.borrow().contains_key(&id) {
            return Err(Kind::AlreadyExists
                .because(format_args!("process {id:?} already exists"))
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
        Ok(())
    }

    pub async fn start_exec(
        self: &Rc<Self>,
        exec: Rc<Process>,
        cancelled: impl Future<Output = Fault>,
    ) -> Result<u32> {
        self.check_accepts_execs()?;
        exec.advance(Event::Start)?;
        if let Err(error) = self.launch_exec(&exec, cancelled).await {
            self.spent.borrow_mut().add(None);
            exec.advance(Event::Abandon(Exit::now(NEVER_RAN)))?;
            return Err(error);
        }
        let session = exec.child().and_then(Child::session);
        // It exists now. If it dies at the gate, that is an exit like any other.
        tokio::select! {
            biased;
            opened = exec.open_gate() => opened.unwrap_or_else(|error| log::warn!("exec {:?}: {error:#}", exec.id)),
            // The container can stop it there, and init's exit must not wait for that.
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
        self.follow(Rc::clone(self).see_exec_out(exec, session));
        Ok(pid)
    }

    async fn launch_exec(
        &self,
        exec: &Process,
        cancelled: impl Future<Output = Fault>,
    ) -> Result<()> {
        let init = self.init.child().context("the container has no init")?;
        let (process, size) = exec.take_definition();
        let job = Job::Exec { init: init.pid(), process, terminal: exec.endpoints.terminal, size };
        let overdue = async {
            let exit = self.init_exit().await;
            tokio::time::sleep(EXEC_PATIENCE).await;
            exit
        };
        let cancelled = async {
            tokio::select! {
                fault = cancelled => fault,
                exit = overdue => Phase::Exiting(exit).refuse("exec in"),
            }
        };
        tokio::pin!(cancelled);
        let owner = self.shared.owner(&exec.id, &self.bundle);
        let opening = exec.endpoints.open(exec.endpoints.outputs()?, owner);
        let (opened, ends) = unless(&mut cancelled, opening).await?;
        let workers = &self.shared.workers;
        let mut launched =
            workers.launch(&self.bundle, job, ends, Some(init.pidfd()?), cancelled).await?;
        let child = launched.child.clone();
        let streams =
            opened.connect(launched.terminal.take(), None, self.created.memory_limit).await;
        // One that a runtime has launched waits at no gate.
        streams
            .and_then(|it| exec.attach(launched, it))
            .inspect_err(|_| drop(child.signal(SIGKILL)))
    }

    async fn init_exit(&self) -> Exit {
        match self.init.child() {
            Some(init) => init.exit().await,
            None => std::future::pending().await,
        }
    }

    fn check_accepts_execs(&self) -> Result<(), Fault> {
        match self.init.phase() {
            Phase::Paused => Err(Phase::Paused.refuse("exec in")),
            _ if self.init.child().is_none_or(|child| child.is_reaped()) => {
                Err(Kind::FailedPrecondition.because("cannot exec in a container that is stopped"))
            }
            _ => Ok(()),
        }
    }

    /// `all` is for init, and reaches every process in the cgroup.
    pub async fn kill(&self, process: &Process, signal: u32, all: bool) -> Result<()> {
        let is_init = process.id == self.id();
        if signal == SIGKILL && is_init {
            process.signal(signal)?;
            for exec in self.execs() {
                let _ = exec.signal(signal);
            }
            // What init leaves behind is killed when it dies. But on v1 the frozen do not die.
            let _changing = self.changing.lock().await;
            if process.phase() == Phase::Paused
                || controls(&self.cgroup).is_frozen().unwrap_or(false)
            {
                self.run(Job::Signal(signal)).await?;
            }
        } else if all && is_init && !process.phase().is_dead() {
            let _changing = self.changing.lock().await;
            self.run_freezing(Job::Signal(signal)).await?;
        } else {
            process.signal(signal)?;
        }
        process.end_if_unstarted(signal);
        Ok(())
    }

    pub async fn set_paused(&self, paused: bool) -> Result<()> {
        let _changing = self.changing.lock().await;
        let event = if paused { Event::Pause } else { Event::Resume };
        self.init.phase().next(event)?;
        self.run(Job::SetFrozen(paused)).await?;
        let container_id = self.id().to_owned();
        match (paused, self.init.advance(event)) {
            (true, Ok(())) => self.publish(&TaskPaused { container_id, ..Default::default() }),
            (false, Ok(())) => self.publish(&TaskResumed { container_id, ..Default::default() }),
            (true, Err(fault)) => return Err(fault.into()),
            // Init had a fatal signal pending, and died as soon as it was thawed.
            (false, Err(_)) => {}
        }
        Ok(())
    }

    pub async fn update(&self, resources: String) -> Result<()> {
        let _changing = self.changing.lock().await;
        match self.init.phase() {
            phase if phase.is_dead() => Err(phase.refuse("update").into()),
            _ => self.run_freezing(Job::Update(resources)).await,
        }
    }

    pub async fn checkpoint(&self, checkpoint: Checkpoint) -> Result<()> {
        let _changing = self.changing.lock().await;
        if let phase @ (Phase::Created | Phase::Starting | Phase::Exiting(_) | Phase::Stopped(_)) =
            self.init.phase()
        {
            return Err(phase.refuse("checkpoint").into());
        }
        self.run(Job::Checkpoint(checkpoint)).await?;
        self.publish(&TaskCheckpointed {
            container_id: self.id().to_owned(),
            ..Default::default()
        });
        Ok(())
    }

    pub async fn delete_exec(&self, exec: &Rc<Process>) -> Result<Exit> {
        if exec.until(|phase| phase != Phase::Starting).await == Phase::Created {
            // The stock shim's status for one that nobody tried to start.
            exec.advance(Event::Abandon(Exit::now(0)))?;
        }
        let exit = stopped(exec).await?;
        exec.close_streams().await;
        self.execs.borrow_mut().retain(|_, other| !Rc::ptr_eq(other, exec));
        Ok(exit)
    }

    /// Takes the container off the host. It can be repeated after a failure.
    pub(super) async fn delete(&self) -> Result<Exit> {
        if self.init.phase() == Phase::Created {
            self.init.signal(SIGKILL)?;
            self.init.wait().await;
        }
        let exit = stopped(&self.init).await?;
        self.init.close_streams().await;
        self.run(Job::Delete).await?;
        for exec in self.execs.take().into_values() {
            exec.advance(Event::Abandon(Exit::now(NEVER_RAN)))?;
            exec.close_streams().await;
        }
        // Init's is the event with no id of its own.
        self.publish(&TaskDelete {
            container_id: self.id().to_owned(),
            pid: self.init.pid(),
            exit_status: exit.status,
            exited_at: Some(exit.at.into()).into(),
            ..Default::default()
        });
        if !self.shared.events.flush(self.id(), EVENT_PATIENCE).await {
            log::warn!("{}: dropping the events that containerd has not taken", self.id());
            self.shared.events.discard(self.id());
        }
        Ok(exit)
    }

    /// For one whose end containerd has announced itself: nothing more is said of it.
    pub(super) fn forget(&self) {
        log::warn!("{}: containerd has given it up, and has had it removed", self.id());
        self.is_forgotten.set(true);
        self.shared.events.discard(self.id());
        // Its output has nobody left to wait for.
        let _ = self.init.signal(SIGKILL);
    }

    /// Sees a process out in the background.
    fn follow(&self, seeing: impl Future<Output = Result<()>> + 'static) {
        let id = self.id().to_owned();
        spawn_local(async move {
            seeing.await.unwrap_or_else(|error| log::error!("{id}: announce an exit: {error:#}"));
        });
    }

    /// Init's exit is announced last: after its leftovers are dead, its CPUs are back in the pool,
    /// and its execs have been announced.
    async fn see_init_out(self: Rc<Self>) -> Result<()> {
        let exit = self.init.death().await?.exit;
        // systemd is about to remove the cgroup, and its count of OOM kills with it.
        self.oom.check();
        if self.has_bundle()
            && let Err(error) = self.bundle.write_exit(exit)
        {
            log::warn!("{}: {error:#}", self.id());
        }
        for exec in self.execs() {
            exec.until(|phase| phase != Phase::Starting).await;
            if let Some(child) = exec.child() {
                let _ = child.signal(SIGKILL);
            }
        }
        let changing = self.changing.lock().await;

        if (self.created.is_reserved || self.cgroup.is_populated().unwrap_or(true))
            && self.has_bundle()
            && let Err(error) = self.run(Job::Release).await
        {
            log::error!("{}: release: {error:#}", self.id());
        }
        drop(changing);
        for exec in self.execs() {
            exec.until(|phase| matches!(phase, Phase::Created | Phase::Stopped(_))).await;
        }
        self.announce_exit(&self.init, exit).await
    }

    async fn see_exec_out(self: Rc<Self>, exec: Rc<Process>, session: Option<u32>) -> Result<()> {
        let death = exec.death().await?;
        self.spent.borrow_mut().add(Some(death));
        // Engines end a check that is overdue by killing its first process, which is often a shell.
        // A terminal's jobs get its hang-up instead, which they are free to ignore.
        if death.by_signal
            && !exec.endpoints.terminal
            && let Some(Err(error)) = session.map(|session| kill_session(&self.cgroup, session))
        {
            log::warn!("exec {:?}: end its children: {error:#}", exec.id);
        }
        self.announce_exit(&exec, death.exit).await
    }

    async fn announce_exit(&self, process: &Process, exit: Exit) -> Result<()> {
        // dockerd reads a container's output whenever it runs, and does not return for an exec's.
        let is_dockers = crate::is_dockers(&self.shared.namespace);
        let is_away = || is_dockers || self.shared.events.engine_is_away();
        process.settle_output(|| process.id == self.id() && is_away()).await;
        // Whoever waits for the process looks for its OOM event straight afterwards.
        if self.oom.check() {
            self.shared.events.flush(self.id(), EVENT_PATIENCE).await;
        }
        self.publish(&TaskExit {
            container_id: self.id().to_owned(),
            id: process.id.clone(),
            pid: process.pid(),
            exit_status: exit.status,
            exited_at: Some(exit.at.into()).into(),
            ..Default::default()
        });
        Ok(process.advance(Event::Settled)?)
    }

    async fn run(&self, job: Job) -> Result<()> {
        self.shared.workers.run(&self.bundle, job).await
    }

    /// For a job that may freeze the container for a moment, and so leave it frozen if it is killed.
    async fn run_freezing(&self, job: Job) -> Result<()> {
        let is_frozen = || controls(&self.cgroup).is_frozen().unwrap_or(false);
        let (was_frozen, result) = (is_frozen(), self.run(job).await);
        if result.is_err() && !was_frozen && is_frozen() {
            self.run(Job::SetFrozen(false)).await?;
        }
        result
    }

    /// Once containerd has given a container up, its bundle can be that of another with the same id.
    fn has_bundle(&self) -> bool {
        !self.bundle.read_pid().is_ok_and(|pid| pid != Some(self.init.pid()))
    }

    fn publish(&self, event: &impl super::events::Topic) {
        if !self.is_forgotten.get() {
            self.shared.events.publish(self.id(), event);
        }
    }
}

/// The exit of a process that is dead, once it has been announced.
async fn stopped(process: &Process) -> Result<Exit, Fault> {
    match process.phase() {
        phase if phase.is_dead() => Ok(process.wait().await),
        phase => Err(phase.refuse("delete")),
    }
}

async fn unless<T>(
    cancelled: impl Future<Output = Fault>,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    tokio::select! {
        biased;
        done = work => done,
        fault = cancelled => Err(fault.into()),
    }
}
