//! When a server with no containers may exit.
//!
//! A pod's containers share one server, and one container's `Shutdown` can arrive between another's
//! `start` and its `Create`. So `start` takes a lease, which lasts until that container is created
//! or given up.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

/// A lease outlives a containerd that dies straight after `start` by this much.
const LEASE: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct Lifetime {
    leases: RefCell<BTreeMap<String, Instant>>,
    connections: Cell<usize>,
    calls: Cell<usize>,
    is_dismissed: Cell<bool>,
    changed: Notify,
}

impl Lifetime {
    pub fn lease(&self, id: String) {
        self.leases.borrow_mut().insert(id, Instant::now() + LEASE);
        self.is_dismissed.set(false);
    }

    pub fn end_lease(&self, id: &str) {
        self.leases.borrow_mut().remove(id);
    }

    /// containerd has no more use for the server, as far as container `id` goes.
    pub fn dismiss(&self, id: &str) {
        self.end_lease(id);
        self.is_dismissed.set(true);
    }

    /// Returns how many are open now.
    pub fn count_connection(&self, change: isize) -> usize {
        self.count(&self.connections, change)
    }

    pub fn count_call(&self, change: isize) {
        self.count(&self.calls, change);
    }

    /// Returns when nothing holds the server any longer.
    pub async fn ended(&self, has_no_tasks: impl Fn() -> bool) {
        loop {
            self.leases.borrow_mut().retain(|_, expiry| *expiry > Instant::now());
            let next_expiry = self.leases.borrow().values().min().copied();
            let is_wanted = self.connections.get() > 0 && !self.is_dismissed.get();
            match next_expiry {
                Some(expiry) => drop(timeout_at(expiry, self.changed.notified()).await),
                None if !is_wanted && self.calls.get() == 0 && has_no_tasks() => return,
                None => self.changed.notified().await,
            }
        }
    }

    fn count(&self, counter: &Cell<usize>, change: isize) -> usize {
        counter.set(counter.get().saturating_add_signed(change));
        self.changed.notify_one();
        counter.get()
    }
}
