//! Copying heavy output in few, large transfers.
//!
//! Each transfer costs a wake-up, whatever its size. So during a flood of output the pipes are
//! enlarged, and the copy pauses to let them fill instead of waking for every write.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::pipe::fcntl_setpipe_size;
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use tokio::io::Interest;

use super::fifo::Fifo;
use super::source::Source;
use crate::ready::ready;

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
    /// A timerfd, present only during a flood. tokio's timers have a resolution of 1 ms, which is
    /// too coarse.
    timer: Option<OwnedFd>,
}

impl Batching {
    pub fn new(memory_limit: Option<i64>) -> Self {
        let may_enlarge = memory_limit.is_none_or(|limit| limit <= 0 || limit >= MIN_MEMORY_LIMIT);
        Self { capacity: 64 << 10, may_enlarge, transferred: 0, since: Instant::now(), timer: None }
    }

    /// Records a transfer, and detects the start of a flood.
    pub fn count(&mut self, bytes: usize, source: &Source, fifo: Option<&Fifo>) {
        if self.timer.is_none() && self.since.elapsed() > FLOOD_TIME {
            (self.transferred, self.since) = (0, Instant::now());
        }
        self.transferred += bytes;
        if self.timer.is_none() && self.transferred >= FLOOD_BYTES && source.is_pipe {
            let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
            self.timer = rustix::time::timerfd_create(TimerfdClockId::Monotonic, flags).ok();
            // Without a reader, output should go to the spool rather than into larger pipes.
            if !fifo.is_some_and(Fifo::is_reader_absent) && std::mem::take(&mut self.may_enlarge) {
                self.capacity = fcntl_setpipe_size(source, LARGE_PIPE).unwrap_or(self.capacity);
                fifo.inspect(|fifo| fifo.enlarge(LARGE_PIPE));
            }
        }
    }

    /// Call this when the source has little or no data. Pauses only during a flood, and returns
    /// whether it did.
    pub async fn pause(&mut self) -> bool {
        let Some(timer) = self.timer.take().filter(|_| self.transferred > 0) else { return false };
        let to_fill = self.since.elapsed().mul_f64(self.capacity as f64 / self.transferred as f64);
        let pause = (to_fill / 4).clamp(PAUSES[0], PAUSES[1]);
        (self.transferred, self.since) = (0, Instant::now());
        let it_value = Timespec { tv_sec: 0, tv_nsec: pause.subsec_nanos().into() };
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        let has_paused = rustix::time::timerfd_settime(&timer, TimerfdTimerFlags::empty(), &once)
            .is_ok()
            && ready(&timer, Interest::READABLE).await.is_ok();
        self.timer = Some(timer);
        has_paused
    }
}
