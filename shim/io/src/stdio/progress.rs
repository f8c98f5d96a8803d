//! An output's counters, and the detection of a stalled destination.
//!
//! Container managers stop reading soon after they learn of an exit. So the exit is reported only
//! after the last byte has been read, unless the destination has stalled.

use std::cell::Cell;
use std::rc::{Rc, Weak};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::fifo::Fifo;

/// How long a destination may accept nothing before it counts as stalled.
const STALL_TIMEOUT: Duration = Duration::from_secs(5);
/// The same, if the FIFO has no reader or the process was killed.
const SHORT_STALL_TIMEOUT: Duration = Duration::from_millis(500);

/// The byte counters of one output stream.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StreamCounters {
    /// Bytes read from the process.
    pub taken: u64,
    /// Bytes dropped for lack of space, counted once for each destination that lost them.
    pub dropped: u64,
    /// Bytes that are currently spooled for the container manager.
    pub spooled: u64,
}

#[derive(Default)]
pub struct Progress {
    fifo: Weak<Fifo>,
    taken: Cell<u64>,
    dropped: Cell<u64>,
    spooled: Cell<u64>,
    is_finished: Cell<bool>,
    /// The last observed byte count and absence of a reader, and when either last changed.
    seen: Cell<Option<((u64, bool), Instant)>>,
}

impl Progress {
    pub fn new(fifo: Option<&Rc<Fifo>>) -> Self {
        let fifo = fifo.map(Rc::downgrade).unwrap_or_default();
        Self { fifo, ..Self::default() }
    }

    pub fn counters(&self) -> StreamCounters {
        StreamCounters {
            taken: self.taken.get(),
            dropped: self.dropped.get(),
            spooled: self.spooled.get(),
        }
    }

    pub fn set_dropped(&self, bytes: u64) {
        self.dropped.set(bytes);
    }

    pub fn set_spooled(&self, bytes: u64) {
        self.spooled.set(bytes);
    }

    /// Counts bytes read from the source.
    pub fn count(&self, bytes: usize) {
        self.taken.set(self.taken.get() + bytes as u64);
    }

    pub fn finish(&self) {
        self.is_finished.set(true);
    }

    /// Restarts the stall timer.
    pub fn restart(&self) {
        self.seen.take();
    }

    pub fn has_unread_data(&self) -> bool {
        self.fifo.upgrade().is_some_and(|fifo| fifo.unread() > 0)
    }

    /// Whether the FIFO holds data and has no reader.
    pub fn has_data_without_reader(&self) -> bool {
        self.fifo.upgrade().is_some_and(|fifo| fifo.unread() > 0 && fifo.is_reader_absent())
    }

    /// Whether the output has neither finished nor stalled.
    pub fn is_advancing(&self, is_killed: bool) -> bool {
        let fifo = self.fifo.upgrade();
        let delivered = fifo.as_ref().map_or(0, |fifo| fifo.delivered());
        let is_reader_absent = fifo.is_some_and(|fifo| fifo.is_reader_absent());
        let now = (self.taken.get().wrapping_add(delivered), is_reader_absent);
        let since = self.seen.get().filter(|(then, _)| *then == now).map(|(_, since)| since);
        let since = since.unwrap_or_else(Instant::now);
        self.seen.set(Some((now, since)));
        let stall_timeout =
            if is_killed || is_reader_absent { SHORT_STALL_TIMEOUT } else { STALL_TIMEOUT };
        !self.is_finished.get() && since.elapsed() < stall_timeout
    }
}
