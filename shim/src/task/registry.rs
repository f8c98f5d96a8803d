//! The server's containers by id, including those that are still coming or already going.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use anyhow::Result;
use tokio::sync::{Mutex, Notify};

use super::{Container, Shared};
use crate::bundle::Bundle;
use crate::fault::{Fault, Kind};
use crate::reaper::Exit;
use crate::stdio::Endpoints;
use crate::worker::{Create, Job};

#[derive(Default)]
struct Slot {
    /// Empty while it is being created, and again once it has been deleted.
    container: RefCell<Option<Rc<Container>>>,
    /// Held by the create or delete that is under way.
    busy: Mutex<()>,
    unwanted: Notify,
}

pub struct Registry {
    pub shared: Rc<Shared>,
    slots: RefCell<BTreeMap<String, Rc<Slot>>>,
}

impl Registry {
    pub fn new(shared: Shared) -> Self {
        Self { shared: Rc::new(shared), slots: RefCell::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.slots.borrow().is_empty()
    }

    pub fn get(&self, id: &str) -> Result<Rc<Container>, Fault> {
        self.slot(id)?.container.borrow().clone().ok_or_else(|| not_found(id))
    }

    /// Either the container exists afterwards, or nothing of it does.
    pub async fn create(
        &self,
        bundle: Bundle,
        request: Create,
        endpoints: Endpoints,
        cancelled: impl Future<Output = Fault>,
    ) -> Result<Rc<Container>> {
        let id = request.id.clone();
        if self.slot(&id).is_ok() {
            return Err(Kind::AlreadyExists
                .because(format_args!("task {id:?} already exists"))
                .into());
        }
        let slot = Rc::new(Slot::default());
        self.slots.borrow_mut().insert(id.clone(), Rc::clone(&slot));
        let _busy = slot.busy.lock().await;
        let cancelled = async {
            tokio::select! {
                fault = cancelled => fault,
                () = slot.unwanted.notified() => Kind::Cancelled.because("the task was deleted while it was being created"),
            }
        };
        let shared = Rc::clone(&self.shared);
        let created =
            Container::create(shared, bundle.clone(), request, endpoints, cancelled).await;
        match &created {
            Ok(container) => drop(slot.container.replace(Some(Rc::clone(container)))),
            Err(_) => {
                if let Err(error) = self.shared.workers.run(&bundle, Job::Delete).await {
                    log::error!("{id}: clean up after a failed create: {error:#}");
                }
                self.slots.borrow_mut().remove(&id);
            }
        }
        created
    }

    /// Returns init's pid and exit. A create that is under way is cut short.
    pub async fn delete(&self, id: &str) -> Result<(u32, Exit)> {
        let slot = self.slot(id)?;
        slot.unwanted.notify_one();
        let _busy = slot.busy.lock().await;
        let container = slot.container.borrow().clone().ok_or_else(|| not_found(id))?;
        let exit = container.delete().await?;
        slot.container.take();
        self.slots.borrow_mut().remove(id);
        Ok((container.init.pid(), exit))
    }

    /// Lets go of the containers that the `delete` command has taken off the host. containerd runs
    /// that, and announces their end itself, when a server does not answer in time after a restart.
    pub fn forget_removed(&self) {
        self.slots.borrow_mut().retain(|_, slot| {
            let is_removed = |container: &mut Rc<Container>| {
                slot.busy.try_lock().is_ok() && matches!(container.bundle.read_record(), Ok(None))
            };
            slot.container.borrow_mut().take_if(is_removed).inspect(|it| it.forget()).is_none()
        });
    }

    fn slot(&self, id: &str) -> Result<Rc<Slot>, Fault> {
        self.slots.borrow().get(id).cloned().ok_or_else(|| not_found(id))
    }
}

fn not_found(id: &str) -> Fault {
    Kind::NotFound.because(format_args!("task {id:?} does not exist"))
}
