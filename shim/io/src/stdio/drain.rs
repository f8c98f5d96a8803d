//! How long an exit and a delete wait for a process's output. They wait only while that can save
//! some of it. docs/output.md has the same rules.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use berth_config::settings::WhenSlow;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use super::progress::{Progress, Stage, WaitsFor};
use crate::blocking;

/// How often outputs are checked for a stall, which no event signals.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// How often an exit checks whether the container manager has returned.
const ABSENT_POLL_INTERVAL: Duration = Duration::from_millis(250);
/// The sizes to try for a FIFO that is to take the rest of its stream. The first needs
/// `CAP_SYS_RESOURCE`.
const FINAL_FIFO_BYTES: [usize; 2] = [4 << 20, 1 << 20];

/// What the reader of a process's output does when it learns of the exit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Client {
    /// It may do anything, and may not begin to read until then.
    Unknown,
    /// It reads all along, and stops soon: dockerd after 2 s (`Daemon.handleContainerExit`), and CRI
    /// at once in containerd 1.6.20 (`task.Delete`).
    StopsReading,
    /// It is a `binary://` logger, which reads on until the delete terminates it.
    Logger,
}

/// How long a wait for one output may last.
struct Limit {
    /// While nothing moves.
    stalled: Duration,
    in_all: Duration,
}

impl Limit {
    const fn millis(stalled: u64, in_all: u64) -> Self {
        Self { stalled: Duration::from_millis(stalled), in_all: Duration::from_millis(in_all) }
    }
}

pub struct Drain {
    /// Of stdout and stderr, if they are copied.
    pub outputs: [Option<Arc<Progress>>; 2],
    /// Notified when either reaches a new stage.
    changed: Arc<Notify>,
    client: Client,
    when_slow: WhenSlow,
    killed_at: Cell<Option<Instant>>,
}

impl Drain {
    pub fn new(
        outputs: [Option<Arc<Progress>>; 2],
        changed: Arc<Notify>,
        client: Client,
        when_slow: WhenSlow,
    ) -> Self {
        Self { outputs, changed, client, when_slow, killed_at: Cell::default() }
    }

    pub fn note_killed(&self) {
        self.killed_at.set(self.killed_at.get().or(Some(Instant::now())));
    }

    /// See [`Streams::drain`](super::Streams::drain).
    pub async fn before_exit(&self, manager_is_absent: impl Fn() -> bool) {
        let must_wait_for_manager = || {
            !self.is_killed()
                && self.outputs().any(Progress::has_data_without_reader)
                && manager_is_absent()
        };
        // One that is starting does not read the rest of a task that it finds stopped.
        let stops_reading = self.client != Client::Unknown || manager_is_absent();
        loop {
            self.wait(|output| self.exit_limit(output, stops_reading)).await;
            if !must_wait_for_manager() {
                return;
            }
            while must_wait_for_manager() {
                sleep(ABSENT_POLL_INTERVAL).await;
            }
        }
    }

    /// `None` if the exit need not wait for `output`.
    fn exit_limit(&self, output: &Progress, stops_reading: bool) -> Option<Limit> {
        let (waits_for, fifo) = (output.waits_for(), output.fifo());
        if output.has_reached(Stage::Background) {
            let is_unread = fifo.as_ref().is_some_and(|fifo| fifo.may_have_unread_data());
            let may_be_read = stops_reading || waits_for != WaitsFor::Reader;
            (output.has_reached(Stage::Written) && is_unread && may_be_read).then_some(())?;
        }
        let has_been_read = fifo.is_some_and(|fifo| fifo.has_been_read());
        let is_catching_up = self.when_slow == WhenSlow::Spool && has_been_read;
        Some(match waits_for {
            // dockerd waits 10 s for an exit after its SIGKILL.
            WaitsFor::Read if is_catching_up && self.is_killed() => Limit::millis(1000, 8000),
            WaitsFor::Read if is_catching_up => Limit::millis(5000, u64::MAX),
            WaitsFor::Read if self.is_killed() => Limit::millis(250, 1000),
            WaitsFor::Read if stops_reading => Limit::millis(5000, u64::MAX),
            WaitsFor::Read if has_been_read => Limit::millis(500, u64::MAX),
            // Enough for a reader that is blocked in a read to be woken.
            WaitsFor::Read => Limit::millis(50, u64::MAX),
            WaitsFor::Reader if stops_reading => Limit::millis(500, u64::MAX),
            WaitsFor::Reader => Limit::millis(50, u64::MAX),
            WaitsFor::Pipe | WaitsFor::Other if self.is_killed() => Limit::millis(500, 5000),
            WaitsFor::Pipe => Limit::millis(1000, u64::MAX),
            WaitsFor::Other => Limit::millis(5000, u64::MAX),
        })
    }

    /// Returns when the streams can be closed. A FIFO that is full is enlarged, so that its reader
    /// can read the rest afterwards.
    pub async fn before_delete(&self) {
        let mut to_enlarge =
            Vec::from_iter(self.outputs().filter(|_| self.client != Client::Logger));
        self.wait(|output| {
            let limit = self.delete_limit(output)?;
            if output.waits_for() == WaitsFor::Read
                && !self.is_killed()
                && let Some(at) = to_enlarge.iter().position(|it| std::ptr::eq(*it, output))
                && let Some(fifo) = to_enlarge.remove(at).fifo()
            {
                blocking::run(move || FINAL_FIFO_BYTES.iter().any(|&it| fifo.enlarge(it))).detach();
            }
            Some(limit)
        })
        .await;
    }

    /// Whether a FIFO had unread bytes when that was last measured.
    pub fn may_have_unread_data(&self) -> bool {
        self.outputs().filter_map(Progress::fifo).any(|fifo| fifo.may_have_unread_data())
    }

    /// `None` if the delete need not wait for `output`.
    fn delete_limit(&self, output: &Progress) -> Option<Limit> {
        let reads_on = self.client != Client::Logger;
        let is_safe = || reads_on && output.fifo().is_some_and(|fifo| !fifo.is_reader_absent());
        if output.has_reached(Stage::Finished) || (output.has_reached(Stage::Written) && is_safe())
        {
            return None;
        }
        Some(match output.waits_for() {
            WaitsFor::Read if self.is_killed() && reads_on => Limit::millis(250, 500),
            WaitsFor::Read => Limit::millis(2000, 10_000),
            // The container manager may be opening the FIFO just now.
            WaitsFor::Reader => Limit::millis(250, 10_000),
            WaitsFor::Pipe => Limit::millis(1000, 10_000),
            WaitsFor::Other => Limit::millis(5000, 60_000),
        })
    }

    /// Waits until each output has no limit, or has reached it.
    async fn wait(&self, mut limit: impl FnMut(&Progress) -> Option<Limit>) {
        let (began, mut seen) = (Instant::now(), [None; 2]);
        loop {
            let mut is_waiting = false;
            for (output, seen) in self.outputs().zip(&mut seen) {
                let Some(Limit { stalled, in_all }) = limit(output) else { continue };
                let activity = output.activity();
                seen.take_if(|(then, _)| *then != activity);
                let (_, moved_at) = seen.get_or_insert((activity, Instant::now()));
                let since = began.max(self.killed_at.get().unwrap_or(began));
                is_waiting |= moved_at.elapsed() < stalled && since.elapsed() < in_all;
            }
            if !is_waiting {
                return;
            }
            let _ = timeout(POLL_INTERVAL, self.changed.notified()).await;
        }
    }

    fn outputs(&self) -> impl Iterator<Item = &Progress> {
        self.outputs.iter().flatten().map(|output| &**output)
    }

    fn is_killed(&self) -> bool {
        self.killed_at.get().is_some()
    }
}
