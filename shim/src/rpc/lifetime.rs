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
/// containerd can give a container up without a call, and only removes its bundle then.
const LOOK_EVERY: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Lifetime {
    leases: RefCell<BTreeMap<String, Lease>>,
    connections: Cell<usize>,
    calls: Cell<usize>,
    is_dismissed: Cell<bool>,
    changed: Notify,
}

struct Lease {
    expiry: Instant,
    /// While that exists and containerd is connected, the `Create` may be as late as it likes.
    bundle: Option<PathBuf>,
}

impl Lifetime {
    pub fn lease(&self, id: String, bundle: Option<PathBuf>) {
        self.leases.borrow_mut().insert(id, Lease { expiry: Instant::now() + LEASE, bundle });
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
            self.review_leases();
            if !has_no_tasks() {
                // Each of the containers that are left has a `Shutdown` of its own to come.
                self.is_dismissed.set(false);
            }
            if !has_no_tasks() || self.calls.get() > 0 {
                self.changed.notified().await;
            } else if !self.leases.borrow().is_empty() {
                let _ = timeout(LOOK_EVERY, self.changed.notified()).await;
            } else if self.connections.get() == 0
                || self.is_dismissed.get()
                || timeout(FORGOTTEN, self.changed.notified()).await.is_err()
            {
                return;
            }
        }
    }

    fn review_leases(&self) {
        self.leases.borrow_mut().retain(|_, Lease { expiry, bundle }| match bundle {
            Some(bundle) if !bundle.exists() => {
                // containerd may even leave its connection open.
                self.is_dismissed.set(true);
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
        lifetime.lease("late".into(), Some(bundle.path().into()));
        lifetime.dismiss("other");
        assert_eq!(stay(&lifetime).await, None);
        drop(bundle);
        assert_eq!(stay(&lifetime).await, Some(Duration::ZERO));
    }

    #[tokio::test(start_paused = true)]
    async fn a_lease_that_nobody_comes_for_runs_out() {
        let lifetime = Lifetime::default();
        lifetime.lease("unreached".into(), Some("/".into()));
        assert_eq!(stay(&lifetime).await, Some(LEASE));
        lifetime.count_connection(1);
        lifetime.lease("elsewhere".into(), None);
        assert_eq!(stay(&lifetime).await, Some(LEASE + FORGOTTEN));
    }

    #[tokio::test(start_paused = true)]
    async fn one_containers_shutdown_does_not_stand_for_that_of_the_last() {
        let lifetime = Lifetime::default();
        lifetime.count_connection(1);
        lifetime.dismiss("app");
        assert!(timeout(LEASE, lifetime.ended(|| false)).await.is_err());
        assert_eq!(stay(&lifetime).await, Some(FORGOTTEN));
        lifetime.dismiss("pause");
        assert_eq!(stay(&lifetime).await, Some(Duration::ZERO));
    }
}
