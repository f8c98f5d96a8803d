//! What an output has done so far, and what it waits for. Its task writes this, and the event loop
//! reads it.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU8, AtomicU64};
use std::sync::{Arc, Weak};

use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use super::fifo::Fifo;
use super::flag::Flag;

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

/// What keeps an output from advancing, if it does not.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum WaitsFor {
    /// The FIFO's reader, to read.
    Read,
    /// The FIFO to get a reader.
    Reader,
    /// The lock of the process's pipe.
    Pipe,
    /// A disk, a CPU or anything else.
    Other,
}

/// How far an output has got. One that skips a stage counts as having reached it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// What the process wrote has been passed on. Its background children's output is being copied.
    Background = 1,
    /// Every byte has been passed on. Some may be unread in the FIFO.
    Written,
    /// The destinations are closed.
    Finished,
}

#[derive(Default)]
pub struct Progress {
    fifo: Weak<Fifo>,
    taken: AtomicU64,
    dropped: AtomicU64,
    spooled: AtomicU64,
    /// The last stage that has been reached, or 0.
    stage: AtomicU8,
    /// Notified at each new stage.
    changed: Arc<Notify>,
    is_using_pipe: Flag,
}

impl Progress {
    pub fn new(fifo: Option<&Arc<Fifo>>, changed: Arc<Notify>) -> Self {
        Self { fifo: fifo.map(Arc::downgrade).unwrap_or_default(), changed, ..Self::default() }
    }

    pub fn counters(&self) -> StreamCounters {
        StreamCounters {
            taken: self.taken.load(SeqCst),
            dropped: self.dropped.load(SeqCst),
            spooled: self.spooled.load(SeqCst),
        }
    }

    pub fn set_dropped(&self, bytes: u64) {
        self.dropped.store(bytes, SeqCst);
    }

    pub fn set_spooled(&self, bytes: u64) {
        self.spooled.store(bytes, SeqCst);
    }

    /// Counts bytes read from the source.
    pub fn count(&self, bytes: usize) {
        self.taken.fetch_add(bytes as u64, SeqCst);
    }

    pub fn reach(&self, stage: Stage) {
        self.stage.fetch_max(stage as u8, SeqCst);
        self.changed.notify_one();
    }

    pub fn has_reached(&self, stage: Stage) -> bool {
        self.stage.load(SeqCst) >= stage as u8
    }

    /// Runs a call that takes the lock of the process's pipe.
    pub fn using_pipe<T>(&self, call: impl FnOnce() -> T) -> T {
        let _using = self.is_using_pipe.set();
        call()
    }

    pub fn fifo(&self) -> Option<Arc<Fifo>> {
        self.fifo.upgrade()
    }

    pub fn waits_for(&self) -> WaitsFor {
        match self.fifo().filter(|fifo| fifo.is_awaited()) {
            Some(fifo) if fifo.is_reader_absent() => WaitsFor::Reader,
            Some(_) => WaitsFor::Read,
            None if self.is_using_pipe.is_set() => WaitsFor::Pipe,
            None => WaitsFor::Other,
        }
    }

    /// A value that changes whenever bytes move, or the FIFO's reader comes or goes.
    pub fn activity(&self) -> (u64, bool) {
        let (taken, fifo) = (self.taken.load(SeqCst), self.fifo());
        fifo.map_or((taken, false), |it| (taken.wrapping_add(it.activity()), it.is_reader_absent()))
    }

    /// Whether the FIFO holds data and has no reader.
    pub fn has_data_without_reader(&self) -> bool {
        self.fifo().is_some_and(|fifo| fifo.may_have_unread_data() && fifo.is_reader_absent())
    }
}
