//! One container, and what each request for its init does to it. `exec` has the requests for its
//! execs, `kill` the signals, and `exit` what follows the death of a process.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use berth_cgroups::{Cgroup, Layout};
use berth_config::request::Resize;
use berth_config::settings::Source;
use berth_engine::{Bundle, Checkpoint};
use berth_io::Endpoints;
use berth_sys::failpoint::reach as failpoint;
use berth_sys::process::SIGKILL;
use containerd_shim_protos::events::task::{
    TaskCheckpointed, TaskCreate, TaskDelete, TaskPaused, TaskResumed, TaskStart,
};
use tokio::sync::Mutex;

use super::bundle_state::BundleState;
use super::cancellation::Cancellation;
use super::counters::{Counters, ExecCounters};
use super::events::Topic;
use super::oom::OomWatch;
use super::phase::{Event, Phase};
use super::process::Process;
use super::shared::Shared;
use crate::exit::Exit;
use crate::status::{Code, Status};
use crate::worker::{Create, Created, Job, Jobs};

/// How long a request waits for containerd to take the events that should precede its answer.
pub(super) const EVENT_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a delete waits for the exit of an exec that it has had to kill.
const LATE_EXIT_TIMEOUT: Duration = Duration::from_secs(5);
/// The status of an exec that could not be started.
pub(super) const NEVER_RAN: u32 = 255;

/// A `Create` request.
pub struct CreateTask {
    pub bundle: Bundle,
    pub job: Create,
    pub endpoints: Endpoints,
    /// The event that announces it, without the pid.
    pub event: TaskCreate,
}

pub struct Container {
    pub bundle: Bundle,
    pub cgroup: Cgroup,
    pub init: Rc<Process>,
    pub(super) execs: RefCell<BTreeMap<String, Rc<Process>>>,
    pub(super) exec_counters: RefCell<ExecCounters>,
    pub(super) created: Created,
    /// Whether it has, or may have had, reserved CPUs.
    pub(super) may_be_reserved: Cell<bool>,
    /// Where its settings are, for a resize.
    settings: Source,
    pub(super) oom: OomWatch,
    pub(super) shared: Rc<Shared>,
    /// Held while a worker changes the cgroup, so that no two workers use its freezer at once.
    pub(super) cgroup_lock: Mutex<()>,
    pub(super) jobs: Rc<Jobs>,
    /// Set while `kill` watches that SIGKILL takes effect.
    pub(super) is_being_killed: Cell<bool>,
    is_abandoned: Cell<bool>,
}

impl Container {
    /// The server's part of a create: opens the streams, has a worker create init, and connects the
    /// two. After a failure the caller has a worker delete what is left.
    pub(super) async fn create(
        shared: Rc<Shared>,
        jobs: Rc<Jobs>,
        CreateTask { bundle, job, endpoints, event }: CreateTask,
        cancelled: impl Future<Output = Status>,
    ) -> Result<Rc<Self>> {
        let init = Rc::new(Process::new(job.id.clone(), endpoints, String::new()));
        let (layout, cancelled) = (Layout::detect()?, pin!(cancelled));
        let mut cancellation = Cancellation::new(cancelled);
        let opening = init.endpoints.open([true; 2], shared.logger_context(&init.id, &bundle));
        let (opened, stdio) = cancellation.or(opening).await?;

        let settings = job.options.settings.clone();
        let job = Job::Create(Box::new(job));
        failpoint("server.create.launch")?;
        let mut launched = shared
            .workers
            .launch(&bundle, job, jobs.begin(), stdio, None, cancellation.wait())
            .await?;
        failpoint("server.create.connect")?;
        let created =
            launched.created.take().context("the worker did not describe the container")?;
        let cgroup = Cgroup::new(&layout, created.cgroup.clone(), created.driver);

        let (terminal, logs) = (launched.terminal.take(), Some(&created.logs));
        let streams = opened.connect(terminal, logs, created.memory_limit, shared.client());
        init.attach(launched, cancellation.or(streams).await?).await?;

        let container = Rc::new(Self {
            oom: OomWatch::start(&init, &cgroup, Rc::clone(&shared.events)),
            bundle,
            cgroup,
            init,
            execs: RefCell::default(),
            exec_counters: RefCell::default(),
            may_be_reserved: Cell::new(created.may_be_reserved),
            settings,
            created,
            shared,
            cgroup_lock: Mutex::default(),
            jobs,
            is_being_killed: Cell::new(false),
            is_abandoned: Cell::new(false),
        });
        // Nothing has been awaited since the container came to exist, so this event is its first.
        container.publish(&TaskCreate { pid: container.init.pid(), ..event });
        Ok(container)
    }

    pub fn id(&self) -> &str {
        &self.init.id
    }

    /// An exec, or init if `exec_id` is empty.
    pub fn process(&self, exec_id: &str) -> Result<Rc<Process>, Status> {
        if exec_id.is_empty() {
            return Ok(Rc::clone(&self.init));
        }
        let exec = self.execs.borrow().get(exec_id).cloned();
        exec.ok_or_else(|| {
            Status::new(Code::NotFound, format_args!("exec {exec_id:?} does not exist"))
        })
    }

    pub fn execs(&self) -> Vec<Rc<Process>> {
        self.execs.borrow().values().cloned().collect()
    }

    pub fn counters(&self) -> Counters {
        let running = self.execs().into_iter().filter(|exec| exec.phase() == Phase::Running);
        let running = running.map(|exec| exec.pid()).collect();
        Counters { execs: *self.exec_counters.borrow(), running, output: self.init.counters() }
    }

    pub async fn start_init(self: &Rc<Self>) -> Result<u32> {
        self.init.advance(Event::Start)?;
        let pid = self.init.pid();
        let start = async {
            failpoint("server.start.init")?;
            self.init.start().await?;
            if self.created.needs_start {
                self.run(Job::Start { init: pid }).await?;
            }
            anyhow::Ok(failpoint("server.start.publish")?)
        };
        let started = start.await;
        self.init.advance(Event::Started)?;
        if let Err(error) = started {
            // containerd calls `Delete` next, and must find the task stopped.
            return self.kill_init_and_wait().await.and(Err(error));
        }
        self.publish(&TaskStart { container_id: self.id().to_owned(), pid, ..Default::default() });
        Ok(pid)
    }

    pub async fn set_paused(&self, paused: bool) -> Result<()> {
        let _guard = self.cgroup_lock.lock().await;
        let event = if paused { Event::Pause } else { Event::Resume };
        self.init.phase().next(event)?;
        self.run(if paused { Job::Freeze } else { Job::Thaw }).await?;
        let container_id = self.id().to_owned();
        match (paused, self.init.advance(event)) {
            (true, Ok(())) => self.publish(&TaskPaused { container_id, ..Default::default() }),
            (false, Ok(())) => self.publish(&TaskResumed { container_id, ..Default::default() }),
            (true, Err(status)) => return Err(status.into()),
            // Init had a fatal signal pending, and died as soon as it was thawed.
            (false, Err(_)) => {}
        }
        Ok(())
    }

    pub async fn update(&self, resources: String) -> Result<()> {
        let _guard = self.cgroup_lock.lock().await;
        match self.init.phase() {
            phase if phase.has_exited() => Err(phase.refusal("update").into()),
            _ => self.change_cpus(Job::Update(self.settings.clone(), resources)).await,
        }
    }

    pub async fn resize(&self, keys: Resize) -> Result<()> {
        let _guard = self.cgroup_lock.lock().await;
        if self.init.phase().has_exited() {
            return Err(self.init.phase().refusal("resize").into());
        }
        self.may_be_reserved.set(true);
        self.change_cpus(Job::Resize(self.settings.clone(), keys)).await
    }

    /// For a job that may move a reservation, and so leave that half done if it fails.
    async fn change_cpus(&self, job: Job) -> Result<()> {
        let result = self.run_freezing(job).await;
        if result.is_err()
            && self.may_be_reserved.get()
            && let Err(error) = self.run_freezing(Job::FollowClaim).await
        {
            log::warn!("{}: {error:#}", self.id());
        }
        result
    }

    pub async fn checkpoint(&self, checkpoint: Checkpoint) -> Result<()> {
        let _guard = self.cgroup_lock.lock().await;
        if let phase @ (Phase::Created | Phase::Starting | Phase::Exiting(_) | Phase::Stopped(_)) =
            self.init.phase()
        {
            return Err(phase.refusal("checkpoint").into());
        }
        self.run(Job::Checkpoint(checkpoint)).await?;
        self.publish(&TaskCheckpointed {
            container_id: self.id().to_owned(),
            ..Default::default()
        });
        Ok(())
    }

    /// Removes the container from the host. It can be repeated after a failure.
    pub(super) async fn delete(self: &Rc<Self>) -> Result<Exit> {
        if self.init.phase() == Phase::Created {
            self.kill_init_and_wait().await?;
        }
        let exit = wait_if_exited(&self.init).await?;
        failpoint("server.delete.close_streams")?;
        self.init.close_streams().await;
        self.jobs.finish().await;
        self.run(Job::Delete).await?;
        failpoint("server.delete.publish")?;
        for exec in self.execs.take().into_values() {
            // One that has been started refuses this. It may have outlived init, until just now.
            if exec.advance(Event::Cancel(Exit::now(NEVER_RAN))).is_err() {
                let _ = tokio::time::timeout(LATE_EXIT_TIMEOUT, exec.wait()).await;
            }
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
        if !self.shared.events.flush(self.id(), EVENT_TIMEOUT).await {
            log::warn!("{}: dropping the events that containerd has not taken", self.id());
            self.shared.events.discard(self.id());
        }
        Ok(exit)
    }

    pub(super) fn bundle_state(&self) -> BundleState {
        BundleState::of(&self.bundle, Some(self.init.pid()))
    }

    /// For a container whose exit containerd has published itself: no more of its events are sent.
    pub(super) fn abandon(&self) {
        log::warn!("{}: containerd already deleted this task; dropping its state", self.id());
        self.is_abandoned.set(true);
        self.shared.events.discard(self.id());
        // This also cuts short the wait for its output, which nobody will read.
        let _ = self.init.signal(SIGKILL);
    }

    pub(super) async fn run(&self, job: Job) -> Result<()> {
        self.shared.workers.run(&self.bundle, job, self.jobs.begin()).await
    }

    /// For a job that may freeze the container for a moment, and so leave it frozen if it is killed.
    pub(super) async fn run_freezing(&self, job: Job) -> Result<()> {
        let is_frozen = || self.cgroup.is_frozen();
        let (was_frozen, result) = (is_frozen(), self.run(job).await);
        if result.is_err() && !was_frozen && is_frozen() {
            self.run(Job::Thaw).await?;
        }
        result
    }

    pub(super) fn publish(&self, event: &impl Topic) {
        if !self.is_abandoned.get() {
            self.shared.events.publish(self.id(), event);
        }
    }
}

/// The exit of a process that has exited, once it has been published.
pub(super) async fn wait_if_exited(process: &Process) -> Result<Exit, Status> {
    match process.phase() {
        phase if phase.has_exited() => Ok(process.wait().await),
        phase => Err(phase.refusal("delete")),
    }
}
