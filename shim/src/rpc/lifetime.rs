//! When a server with no containers may exit.
//!
//! A pod's containers share one server, and one container's `Shutdown` can arrive between another's
//! `start` and its `Create`. So `start` takes a lease, which lasts until that container is created
//! or given up.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

/// A lease outlives a containerd that dies straight after `start` by this much.
const LEASE: Duration = Duration::from_secs(15);
/// containerd sends no `Shutdown` after a `Delete` whose client has gone, and stays connected. An
/// emptied server that hears nothing for this long leaves by itself.
const FORGOTTEN: Duration = Duration::from_secs(15);
/// containerd can give a shim up without ever calling it, and only removes the bundle then.
const LOOK_EVERY: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Lifetime {
    /// Each lasts until its time, or until its bundle, if that is known, has gone.
    leases: RefCell<BTreeMap<String, (Instant, Option<PathBuf>)>>,
    connections: Cell<usize>,
    calls: Cell<usize>,
    is_dismissed: Cell<bool>,
    /// The latest container's `Create` has not come yet.
    is_expecting: Cell<bool>,
    changed: Notify,
}

impl Lifetime {
    pub fn lease(&self, id: String, bundle: Option<PathBuf>) {
        self.leases.borrow_mut().insert(id, (Instant::now() + LEASE, bundle));
        self.is_dismissed.set(false);
        self.is_expecting.set(true);
    }

    pub fn end_lease(&self, id: &str) {
        self.leases.borrow_mut().remove(id);
        self.is_expecting.set(false);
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
            self.leases.borrow_mut().retain(|_, (expiry, bundle)| {
                let is_given_up = bundle.as_ref().is_some_and(|bundle| !bundle.exists());
                // containerd may even leave its connection open.
                self.is_dismissed.set(self.is_dismissed.get() || is_given_up);
                *expiry > Instant::now() && !is_given_up
            });
            let is_leased = !self.leases.borrow().is_empty();
            let is_wanted = self.connections.get() > 0 && !self.is_dismissed.get();
            let is_idle = self.calls.get() == 0 && has_no_tasks();
            if is_leased {
                let _ = timeout(LOOK_EVERY, self.changed.notified()).await;
            } else if is_idle && !is_wanted {
                return;
            } else if is_idle && !self.is_expecting.get() {
                if timeout(FORGOTTEN, self.changed.notified()).await.is_err() {
                    return;
                }
            } else {
                self.changed.notified().await;
            }
        }
    }

    fn count(&self, counter: &Cell<usize>, change: isize) -> usize {
        counter.set(counter.get().saturating_add_signed(change));
        self.changed.notify_one();
        counter.get()
    }
}
