//! The server's containers by id, including those that are being created or deleted.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use tokio::sync::{Mutex, Notify};
use tokio::time::{Instant, timeout_at};

use super::container::{Container, CreateTask};
use super::lifetime::Lifetime;
use super::shared::Shared;
use crate::exit::Exit;
use crate::status::{Code, Status};
use crate::worker::{Job, Jobs};

/// How long the last output and the exits may take when the host shuts down.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
struct Slot {
    /// Empty while it is being created, and again once it has been deleted.
    container: RefCell<Option<Rc<Container>>>,
    /// Held by the create or delete that is under way.
    busy: Mutex<()>,
    delete_requested: Notify,
    jobs: Rc<Jobs>,
}

pub struct Registry {
    pub shared: Rc<Shared>,
    pub lifetime: Lifetime,
    slots: RefCell<BTreeMap<String, Rc<Slot>>>,
}

impl Registry {
    pub fn new(shared: Shared) -> Self {
        Self { shared: Rc::new(shared), lifetime: Lifetime::default(), slots: RefCell::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.slots.borrow().is_empty()
    }

    pub fn get(&self, id: &str) -> Result<Rc<Container>, Status> {
        self.slot(id)?.container.borrow().clone().ok_or_else(|| not_found(id))
    }

    /// Either the container exists afterwards, or nothing of it does.
    pub async fn create(
        &self,
        request: CreateTask,
        cancelled: impl Future<Output = Status>,
    ) -> Result<Rc<Container>> {
        let (id, bundle) = (request.job.id.clone(), request.bundle.clone());
        if self.slot(&id).is_ok() {
            return Err(Status::new(
                Code::AlreadyExists,
                format_args!("task {id:?} already exists"),
            )
            .into());
        }
        let slot = Rc::new(Slot::default());
        self.slots.borrow_mut().insert(id.clone(), Rc::clone(&slot));
        let _busy = slot.busy.lock().await;
        let cancelled = async {
            tokio::select! {
                status = cancelled => status,
                () = slot.delete_requested.notified() => Status::new(Code::Cancelled, "the task was deleted while it was being created"),
            }
        };
        let shared = Rc::clone(&self.shared);
        let created = Container::create(shared, Rc::clone(&slot.jobs), request, cancelled).await;
        match &created {
            Ok(container) => {
                slot.container.replace(Some(Rc::clone(container)));
                container.watch_init();
            }
            Err(_) => {
                let deleting = self.shared.workers.run(&bundle, Job::Delete, slot.jobs.begin());
                if let Err(error) = deleting.await {
                    log::error!("{id}: clean up after a failed create: {error:#}");
                }
                self.slots.borrow_mut().remove(&id);
            }
        }
        created
    }

    /// Returns init's pid and exit. A create that is under way is cancelled.
    pub async fn delete(&self, id: &str) -> Result<(u32, Exit)> {
        let slot = self.slot(id)?;
        slot.delete_requested.notify_one();
        if slot.busy.try_lock().is_err() {
            // An earlier delete may hang in a hook, long after its caller has gone.
            slot.jobs.finish().await;
        }
        slot.jobs.hurry();
        let _busy = slot.busy.lock().await;
        let container = slot.container.borrow().clone().ok_or_else(|| not_found(id))?;
        let exit = container.delete().await?;
        slot.container.take();
        self.slots.borrow_mut().remove(id);
        Ok((container.init.pid(), exit))
    }

    /// Drops the containers that containerd has abandoned.
    pub fn drop_abandoned(&self) {
        self.slots.borrow_mut().retain(|_, slot| {
            let is_abandoned = |container: &mut Rc<Container>| {
                slot.busy.try_lock().is_ok() && container.bundle_state().is_abandoned()
            };
            slot.container.borrow_mut().take_if(is_abandoned).inspect(|it| it.abandon()).is_none()
        });
    }

    /// Returns when the server has no containers, expects none, and may exit.
    pub async fn finished(&self) {
        self.lifetime.ended(|| self.is_empty()).await;
    }

    /// Returns when PID 1 has asked the server to exit, and its containers have stopped. containerd is
    /// gone by then and deletes nothing, and systemd would wait 90 s for the server.
    pub async fn stopped_by_host(&self) {
        self.shared.reaper.terminated_by_init().await;
        let all = Vec::from_iter(self.slots.borrow().values().cloned());
        let containers = Vec::from_iter(all.iter().filter_map(|it| it.container.borrow().clone()));
        for container in &containers {
            container.init_exit().await;
        }
        let deadline = Instant::now() + SHUTDOWN_TIMEOUT;
        for container in &containers {
            let _ = timeout_at(deadline, container.init.wait()).await;
        }
    }

    fn slot(&self, id: &str) -> Result<Rc<Slot>, Status> {
        self.slots.borrow().get(id).cloned().ok_or_else(|| not_found(id))
    }
}

fn not_found(id: &str) -> Status {
    Status::new(Code::NotFound, format_args!("task {id:?} does not exist"))
}
