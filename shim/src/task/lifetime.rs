//! When a server with no containers may exit.
//!
//! A pod's containers share one server, and one container's `Shutdown` can arrive between another's
//! `start` command and its `Create`. So `start` registers a pending create, which lasts until that
//! container is created or abandoned.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::Duration;

use berth_engine::Bundle;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use super::bundle_state::BundleState;

/// How long a create stays pending if containerd dies straight after `start`.
const PENDING_TIMEOUT: Duration = Duration::from_secs(15);
/// containerd sends no `Shutdown` after a `Delete` whose client has gone, and stays connected. So an
/// empty server that has had no call for this long exits by itself.
const IDLE_TIMEOUT: Duration = Duration::from_secs(15);
/// How often the bundle of a pending create is checked.
const POLL_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Lifetime {
    pending: RefCell<BTreeMap<String, PendingCreate>>,
    connections: Cell<usize>,
    calls: Cell<usize>,
    shutdown_requested: Cell<bool>,
    changed: Notify,
}

struct PendingCreate {
    expiry: Instant,
    /// While that is in use and containerd is connected, the `Create` can take any time.
    bundle: Option<Bundle>,
}

impl Lifetime {
    pub fn add_pending(&self, id: String, bundle: Option<Bundle>) {
        self.pending
            .borrow_mut()
            .insert(id, PendingCreate { expiry: Instant::now() + PENDING_TIMEOUT, bundle });
        self.shutdown_requested.set(false);
    }

    pub fn remove_pending(&self, id: &str) {
        self.pending.borrow_mut().remove(id);
    }

    /// containerd has no more use for the server, as far as container `id` goes.
    pub fn request_shutdown(&self, id: &str) {
        self.remove_pending(id);
        self.shutdown_requested.set(true);
    }

    /// Returns how many are open now.
    pub fn count_connection(&self, change: isize) -> usize {
        self.count(&self.connections, change)
    }

    pub fn count_call(&self, change: isize) {
        self.count(&self.calls, change);
    }

    /// Returns when nothing keeps the server alive any longer.
    pub async fn ended(&self, has_no_tasks: impl Fn() -> bool) {
        loop {
            self.expire_pending();
            if !has_no_tasks() {
                // Each of the containers that are left has a `Shutdown` of its own to come.
                self.shutdown_requested.set(false);
            }
            if !has_no_tasks() || self.calls.get() > 0 {
                self.changed.notified().await;
            } else if !self.pending.borrow().is_empty() {
                let _ = timeout(POLL_INTERVAL, self.changed.notified()).await;
            } else if self.connections.get() == 0
                || self.shutdown_requested.get()
                || timeout(IDLE_TIMEOUT, self.changed.notified()).await.is_err()
            {
                return;
            }
        }
    }

    fn expire_pending(&self) {
        self.pending.borrow_mut().retain(|_, PendingCreate { expiry, bundle }| match bundle {
            Some(bundle) if BundleState::of(bundle, None).is_abandoned() => {
                // containerd may even leave its connection open.
                self.shutdown_requested.set(true);
                false
            }
            Some(_) if self.connections.get() > 0 => true,
            Some(_) | None => *expiry > Instant::now(),
        });
    }

    fn count(&self, counter: &Cell<usize>, change: isize) -> usize {
        counter.set(counter.get().saturating_add_signed(change));
        self.changed.notify_one();
        counter.get()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How long an empty server stays, if less than an hour.
    async fn stay(lifetime: &Lifetime) -> Option<Duration> {
        let began = Instant::now();
        let ended = timeout(Duration::from_secs(3600), lifetime.ended(|| true)).await;
        ended.ok().map(|()| began.elapsed())
    }

    #[tokio::test(start_paused = true)]
    async fn a_connected_containerd_has_time_to_create_for_as_long_as_it_keeps_the_bundle() {
        let (lifetime, bundle) = (Lifetime::default(), tempfile::tempdir().unwrap());
        lifetime.count_connection(1);
        lifetime.add_pending("late".into(), Some(Bundle::new(bundle.path())));
        lifetime.request_shutdown("other");
        assert_eq!(stay(&lifetime).await, None);
        drop(bundle);
        assert_eq!(stay(&lifetime).await, Some(Duration::ZERO));
    }

    #[tokio::test(start_paused = true)]
    async fn a_pending_create_that_never_comes_expires() {
        let lifetime = Lifetime::default();
        lifetime.add_pending("unreached".into(), Some(Bundle::new("/")));
        assert_eq!(stay(&lifetime).await, Some(PENDING_TIMEOUT));
        lifetime.count_connection(1);
        lifetime.add_pending("elsewhere".into(), None);
        assert_eq!(stay(&lifetime).await, Some(PENDING_TIMEOUT + IDLE_TIMEOUT));
    }

    #[tokio::test(start_paused = true)]
    async fn one_containers_shutdown_does_not_stand_for_that_of_the_last() {
        let lifetime = Lifetime::default();
        lifetime.count_connection(1);
        lifetime.request_shutdown("app");
        assert!(timeout(PENDING_TIMEOUT, lifetime.ended(|| false)).await.is_err());
        assert_eq!(stay(&lifetime).await, Some(IDLE_TIMEOUT));
        lifetime.request_shutdown("pause");
        assert_eq!(stay(&lifetime).await, Some(Duration::ZERO));
    }
}
