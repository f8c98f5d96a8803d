//! Copying heavy output in few, large transfers.
//!
//! Each transfer costs a wake-up, whatever its size. So during a flood of output the pipes are
//! enlarged, and the copy pauses to let them fill instead of waking for every write. It keeps its
//! thread meanwhile, and moves the bytes by splice(2) where it can.

use std::time::{Duration, Instant};

use super::fifo::Fifo;
use super::source::{CHUNK_BYTES, Source};

/// A flood begins when this many bytes arrive within [`FLOOD_TIME`]. It ends when none arrive
/// during a pause.
const FLOOD_BYTES: usize = 256 << 10;
const FLOOD_TIME: Duration = Duration::from_millis(100);
/// The default of `/proc/sys/fs/pipe-max-size` (pipe(7)).
const LARGE_PIPE: usize = 1 << 20;
/// Pipes are not enlarged under a lower memory limit than this, because their pages are charged to
/// the cgroup of the writer.
const MIN_MEMORY_LIMIT: i64 = 128 << 20;
/// The shortest and the longest pause. A pause aims to let a quarter of the pipe fill, and the
/// longest one bounds the added latency.
const PAUSES: [Duration; 2] = [Duration::from_micros(50), Duration::from_millis(2)];

pub struct Batching {
    /// The size of the source pipe.
    capacity: usize,
    may_enlarge: bool,
    /// Bytes transferred since `since`.
    transferred: usize,
    since: Instant,
    is_flood: bool,
}

impl Batching {
    pub fn new(memory_limit: Option<i64>) -> Self {
        let may_enlarge = memory_limit.is_none_or(|limit| limit <= 0 || limit >= MIN_MEMORY_LIMIT);
        let (capacity, since) = (CHUNK_BYTES, Instant::now());
        Self { capacity, may_enlarge, transferred: 0, since, is_flood: false }
    }

    /// Records a transfer. Returns whether a flood begins with it.
    pub fn count(&mut self, bytes: usize) -> bool {
        if !self.is_flood && self.since.elapsed() > FLOOD_TIME {
            (self.transferred, self.since) = (0, Instant::now());
        }
        self.transferred += bytes;
        self.transferred >= FLOOD_BYTES && !std::mem::replace(&mut self.is_flood, true)
    }

    /// Enlarges the pipes, if that is allowed and has not been done. Returns the size that one
    /// transfer should have.
    pub fn enlarge(&mut self, source: &Source, fifo: Option<&Fifo>) -> usize {
        // Without a reader, output should go to the spool rather than into larger pipes.
        if !fifo.is_some_and(Fifo::is_reader_absent) && std::mem::take(&mut self.may_enlarge) {
            self.capacity = source.enlarge(LARGE_PIPE).unwrap_or(self.capacity);
            fifo.inspect(|fifo| _ = fifo.enlarge(LARGE_PIPE));
        }
        CHUNK_BYTES.max(self.capacity / 2)
    }

    /// Call this when the source has little or no data. Sleeps only during a flood, and returns
    /// whether it did.
    pub fn pause(&mut self) -> bool {
        self.is_flood = self.is_flood && self.transferred > 0;
        if self.is_flood {
            let filled = self.transferred as f64 / self.capacity as f64;
            let pause = self.since.elapsed().div_f64(filled * 4.0).clamp(PAUSES[0], PAUSES[1]);
            (self.transferred, self.since) = (0, Instant::now());
            std::thread::sleep(pause);
        }
        self.is_flood
    }
}
