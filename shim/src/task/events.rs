//! Task events, sent to containerd in order from a queue that survives its restarts.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use containerd_shim_protos::events::task as event;
use containerd_shim_protos::protobuf::Message;
use containerd_shim_protos::shim::event::Envelope;
use containerd_shim_protos::shim::events::ForwardRequest;
use containerd_shim_protos::topics;
use tokio::net::UnixStream;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use crate::wire::{Client, pack};

const SERVICE: &str = "containerd.services.events.ttrpc.v1.Events";
const FIRST_RETRY: Duration = Duration::from_millis(20);
const LAST_RETRY: Duration = Duration::from_secs(1);
/// Events come in bursts, and a new connection costs containerd more than an event does.
const LINGER: Duration = Duration::from_millis(50);
/// How long a client that has called again needs to subscribe again.
const RESUBSCRIBE: Duration = Duration::from_millis(500);
/// How long containerd's CRI plugin may take, after a restart, to open a container's FIFOs again.
const CRI_RECOVERY: Duration = Duration::from_secs(60);

/// An event's message type.
pub trait Topic: Message {
    const TOPIC: &'static str;
}

macro_rules! topics {
    ($($message:ident $topic:ident),*) => {
        $(impl Topic for event::$message {
            const TOPIC: &'static str = topics::$topic;
        })*
    };
}

topics!(
    TaskCreate TASK_CREATE_EVENT_TOPIC,
    TaskStart TASK_START_EVENT_TOPIC,
    TaskExit TASK_EXIT_EVENT_TOPIC,
    TaskDelete TASK_DELETE_EVENT_TOPIC,
    TaskExecAdded TASK_EXEC_ADDED_EVENT_TOPIC,
    TaskExecStarted TASK_EXEC_STARTED_EVENT_TOPIC,
    TaskPaused TASK_PAUSED_EVENT_TOPIC,
    TaskResumed TASK_RESUMED_EVENT_TOPIC,
    TaskCheckpointed TASK_CHECKPOINTED_EVENT_TOPIC,
    TaskOOM TASK_OOM_EVENT_TOPIC
);

struct Queued {
    container: String,
    request: Vec<u8>,
}

/// Whether anyone can be listening. containerd keeps no event for a subscriber that is away, and
/// Docker learns of exits in no other way.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Subscribers {
    Present,
    /// containerd went away at this time.
    Gone(SystemTime),
    /// containerd is back, and its clients may not be.
    Returning {
        gone: SystemTime,
        seen: SystemTime,
    },
    /// They will be by this time.
    Due(SystemTime),
}

pub struct Events {
    socket: PathBuf,
    namespace: String,
    queue: RefCell<VecDeque<Rc<Queued>>>,
    subscribers: Cell<Subscribers>,
    reconnected_at: Cell<Option<Instant>>,
    /// Notified whenever the queue or `subscribers` changes.
    changed: Notify,
}

impl Events {
    pub fn new(socket: PathBuf, namespace: String) -> Rc<Self> {
        let subscribers = Cell::new(Subscribers::Present);
        Rc::new(Self {
            socket,
            namespace,
            queue: RefCell::default(),
            subscribers,
            reconnected_at: Cell::default(),
            changed: Notify::new(),
        })
    }

    pub fn publish<E: Topic>(&self, container: &str, event: &E) {
        let encode = || -> Result<Vec<u8>> {
            let envelope = Envelope {
                timestamp: Some(SystemTime::now().into()).into(),
                namespace: self.namespace.clone(),
                topic: E::TOPIC.to_owned(),
                event: Some(pack(&format!("containerd.events.{}", E::NAME), event)?).into(),
                ..Envelope::default()
            };
            Ok(ForwardRequest { envelope: Some(envelope).into(), ..ForwardRequest::default() }
                .write_to_bytes()?)
        };
        match encode() {
            Ok(request) => self
                .queue
                .borrow_mut()
                .push_back(Rc::new(Queued { container: container.to_owned(), request })),
            Err(error) => log::error!("encode event {}: {error:#}", E::TOPIC),
        }
        self.changed.notify_waiters();
    }

    /// Waits, at most for `limit`, until containerd has all of a container's events.
    pub async fn flush(&self, container: &str, limit: Duration) -> bool {
        let is_sent = || self.queue.borrow().iter().all(|queued| queued.container != container);
        timeout(limit, self.until(is_sent)).await.is_ok()
    }

    /// Drops a deleted container's events. Docker reuses an id when it restarts a container, and
    /// would take a late exit for the new one's.
    pub fn discard(&self, container: &str) {
        self.queue.borrow_mut().retain(|queued| queued.container != container);
        self.changed.notify_waiters();
    }

    /// containerd's last connection has closed under running tasks.
    pub fn containerd_disconnected(&self) {
        self.expire_wait();
        self.set_subscribers(match self.subscribers.get() {
            Subscribers::Gone(gone) | Subscribers::Returning { gone, .. } => {
                Subscribers::Gone(gone)
            }
            Subscribers::Present | Subscribers::Due(_) => Subscribers::Gone(SystemTime::now()),
        });
    }

    pub fn containerd_connected(&self) {
        if let Subscribers::Gone(gone) = self.subscribers.get() {
            self.set_subscribers(Subscribers::Returning { gone, seen: SystemTime::now() });
            self.reconnected_at.set(Some(Instant::now()));
        }
    }

    /// A call has come that only containerd's client would cause, so that client is back.
    pub fn client_called(&self) {
        self.expire_wait();
        if let Subscribers::Returning { .. } = self.subscribers.get() {
            self.set_subscribers(Subscribers::Due(SystemTime::now() + RESUBSCRIBE));
        }
    }

    /// Whether containerd is away, or so recently back that its clients may still be.
    pub fn containerd_is_away(&self) -> bool {
        matches!(self.subscribers.get(), Subscribers::Gone(_))
            || self.time_until_due().is_some_and(|wait| !wait.is_zero())
    }

    /// Whether CRI, which containerd starts after it has connected, may not have come to this pod yet.
    pub fn cri_may_be_recovering(&self) -> bool {
        self.namespace == "k8s.io"
            && self.reconnected_at.get().is_some_and(|at| at.elapsed() < CRI_RECOVERY)
    }

    /// Sends for as long as the server lives. An event leaves the queue only once it is answered.
    pub async fn run(self: Rc<Self>) {
        let mut retry = FIRST_RETRY;
        loop {
            let can_send = || {
                !self.queue.borrow().is_empty()
                    && !matches!(self.subscribers.get(), Subscribers::Gone(_))
            };
            self.until(can_send).await;
            match self.send_queue().await {
                Ok(()) => retry = FIRST_RETRY,
                Err(error) => {
                    log::debug!("events wait for {:?}: {error:#}", self.socket);
                    sleep(retry).await;
                    retry = LAST_RETRY.min(retry * 2);
                }
            }
        }
    }

    /// Uses a new connection, so that an idle shim keeps none open.
    async fn send_queue(&self) -> Result<()> {
        let mut client = Client::new(UnixStream::connect(&self.socket).await?);
        loop {
            let _ = timeout(LINGER, self.until(|| !self.queue.borrow().is_empty())).await;
            let subscribers = self.subscribers.get();
            if let Some(wait) = self.time_until_due() {
                let _ = timeout(wait, self.until(|| self.subscribers.get() != subscribers)).await;
                if self.subscribers.get() == subscribers {
                    self.set_subscribers(Subscribers::Present);
                }
                return Ok(());
            }
            let next = self.queue.borrow().front().cloned();
            let Some(next) = next.filter(|_| subscribers == Subscribers::Present) else {
                return Ok(());
            };
            if let Err(refusal) = client.call(SERVICE, "Forward", next.request.clone()).await? {
                log::error!("containerd refused an event of {}: {refusal}", next.container);
            }
            self.queue.borrow_mut().retain(|queued| !Rc::ptr_eq(queued, &next));
            self.changed.notify_waiters();
        }
    }

    /// How long clients may still need, if containerd has just returned.
    fn time_until_due(&self) -> Option<Duration> {
        let due = match self.subscribers.get() {
            Subscribers::Present | Subscribers::Gone(_) => return None,
            Subscribers::Due(due) => due,
            Subscribers::Returning { gone, seen } => {
                // containerd connects to its shims first, and opens its sockets later.
                let opened =
                    self.socket.metadata().and_then(|meta| meta.modified()).unwrap_or(seen);
                let back = opened.max(seen);
                back + redial_delay(back.duration_since(gone).unwrap_or_default())
            }
        };
        Some(
            due.duration_since(SystemTime::now())
                .unwrap_or_default()
                .min(redial_delay(Duration::MAX)),
        )
    }

    /// Ends a wait for clients that has run out while there was nothing to send.
    fn expire_wait(&self) {
        if self.time_until_due() == Some(Duration::ZERO) {
            self.set_subscribers(Subscribers::Present);
        }
    }

    fn set_subscribers(&self, subscribers: Subscribers) {
        self.subscribers.set(subscribers);
        self.changed.notify_waiters();
    }

    async fn until(&self, holds: impl Fn() -> bool) {
        while !holds() {
            self.changed.notified().await;
        }
    }
}

/// The longest that a gRPC client waits between two attempts, `outage` after it lost its server.
/// Its delay starts at 1 s and grows by 1.6, which makes it 0.6 times the time so far plus 1 s,
/// with 20% jitter (doc/connection-backoff.md in gRPC). Docker caps it at a minute.
fn redial_delay(outage: Duration) -> Duration {
    let delay = (outage.as_secs_f64() * 0.6 + 1.0).min(60.0) * 1.2;
    Duration::from_secs_f64(delay) + RESUBSCRIBE
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outage_that_ended_long_ago_delays_nothing_after_the_next() {
        let events = Events::new("/missing".into(), String::new());
        let long_ago = SystemTime::now() - Duration::from_secs(86_400);
        events.set_subscribers(Subscribers::Returning { gone: long_ago, seen: long_ago });
        events.containerd_disconnected();
        events.containerd_connected();
        assert!(events.time_until_due().unwrap() < redial_delay(Duration::from_secs(60)));

        events.set_subscribers(Subscribers::Returning { gone: long_ago, seen: long_ago });
        events.client_called();
        assert!(!events.containerd_is_away());
    }

    #[tokio::test(start_paused = true)]
    async fn cri_has_a_minute_to_recover_however_short_the_outage() {
        let events = Events::new("/missing".into(), "k8s.io".into());
        events.containerd_connected();
        assert!(!events.cri_may_be_recovering());
        events.containerd_disconnected();
        events.containerd_connected();
        events.client_called();
        sleep(CRI_RECOVERY / 2).await;
        assert!(events.cri_may_be_recovering());
        sleep(CRI_RECOVERY / 2).await;
        assert!(!events.cri_may_be_recovering());
    }
}
