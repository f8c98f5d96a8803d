//! How an output is getting on, and whether it is worth waiting for.
//!
//! Engines stop reading soon after they learn of an exit. So the exit is held until the last byte
//! has been taken, but never for a destination that has stopped taking.

use std::cell::Cell;
use std::rc::{Rc, Weak};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::fifo::Fifo;

/// How long a destination that is there may take nothing.
const STALL: Duration = Duration::from_secs(5);
/// The same when there is no reader, or when the process was killed.
const BRIEF_STALL: Duration = Duration::from_millis(500);

/// A stream's bytes so far.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Tally {
    /// Read from the process.
    pub taken: u64,
    /// Lost for lack of room, once for each destination that lost them.
    pub dropped: u64,
    /// Waiting for the engine now.
    pub spooled: u64,
}

pub struct Progress {
    fifo: Weak<Fifo>,
    taken: Cell<u64>,
    dropped: Cell<u64>,
    spooled: Cell<u64>,
    is_finished: Cell<bool>,
    /// What was last seen, and since when it has been so.
    seen: Cell<Option<((u64, bool), Instant)>>,
}

impl Progress {
    pub fn new(fifo: Option<&Rc<Fifo>>) -> Self {
        let (taken, dropped, spooled, is_finished, seen) = Default::default();
        let fifo = fifo.map(Rc::downgrade).unwrap_or_default();
        Self { fifo, taken, dropped, spooled, is_finished, seen }
    }

    pub fn tally(&self) -> Tally {
        Tally { taken: self.taken.get(), dropped: self.dropped.get(), spooled: self.spooled.get() }
    }

    pub fn set_dropped(&self, bytes: u64) {
        self.dropped.set(bytes);
    }

    pub fn set_spooled(&self, bytes: u64) {
        self.spooled.set(bytes);
    }

    /// Counts bytes that have left the source.
    pub fn count(&self, bytes: usize) {
        self.taken.set(self.taken.get() + bytes as u64);
    }

    pub fn finish(&self) {
        self.is_finished.set(true);
    }

    /// Begins a new wait.
    pub fn restart(&self) {
        self.seen.take();
    }

    pub fn awaits_reader(&self) -> bool {
        self.fifo.upgrade().is_some_and(|fifo| fifo.unread() > 0)
    }

    /// Whether it has bytes for a reader that is not there.
    pub fn is_stranded(&self) -> bool {
        self.fifo.upgrade().is_some_and(|fifo| fifo.unread() > 0 && fifo.is_deserted())
    }

    pub fn is_moving(&self, is_hurried: bool) -> bool {
        let fifo = self.fifo.upgrade();
        let delivered = fifo.as_ref().map_or(0, |fifo| fifo.delivered());
        let is_deserted = fifo.is_some_and(|fifo| fifo.is_deserted());
        let now = (self.taken.get().wrapping_add(delivered), is_deserted);
        let since = self.seen.get().filter(|(then, _)| *then == now).map(|(_, since)| since);
        let since = since.unwrap_or_else(Instant::now);
        self.seen.set(Some((now, since)));
        let patience = if is_hurried || is_deserted { BRIEF_STALL } else { STALL };
        !self.is_finished.get() && since.elapsed() < patience
    }
}
