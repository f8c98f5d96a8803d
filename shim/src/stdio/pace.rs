//! Moving a flood in few, large steps.
//!
//! Each move costs a wake-up, whatever its size. So when output pours in, the pipes are enlarged and
//! the stream pauses to let them fill, rather than wake for every write.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::pipe::fcntl_setpipe_size;
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use tokio::io::Interest;

use super::fifo::Fifo;
use super::source::Source;
use crate::ready::ready;

/// Output is a flood from when this much comes within [`FLOOD_TIME`], until a pause brings none.
const FLOOD_BYTES: usize = 256 << 10;
const FLOOD_TIME: Duration = Duration::from_millis(100);
/// The most that an unprivileged process may ask for by default.
const LARGE_PIPE: usize = 1 << 20;
/// Pages in a pipe count against the memory of the container that wrote them.
const MIN_MEMORY_LIMIT: i64 = 128 << 20;
/// A pause is meant to fill a quarter of the pipe, and is at most the latency that it adds.
const PAUSES: [Duration; 2] = [Duration::from_micros(50), Duration::from_millis(2)];

pub struct Pace {
    /// How much the source holds.
    capacity: usize,
    may_enlarge: bool,
    /// What has been moved since `since`.
    moved: usize,
    since: Instant,
    /// Exists during a flood. The event loop's own timers are too coarse.
    timer: Option<OwnedFd>,
}

impl Pace {
    pub fn new(memory_limit: Option<i64>) -> Self {
        let may_enlarge = memory_limit.is_none_or(|limit| limit <= 0 || limit >= MIN_MEMORY_LIMIT);
        Self { capacity: 64 << 10, may_enlarge, moved: 0, since: Instant::now(), timer: None }
    }

    pub fn count(&mut self, bytes: usize, source: &Source, fifo: Option<&Fifo>) {
        if self.timer.is_none() && self.since.elapsed() > FLOOD_TIME {
            (self.moved, self.since) = (0, Instant::now());
        }
        self.moved += bytes;
        if self.timer.is_none() && self.moved >= FLOOD_BYTES && source.is_pipe {
            let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
            self.timer = rustix::time::timerfd_create(TimerfdClockId::Monotonic, flags).ok();
            // Output that nobody reads is better off in the spool.
            if !fifo.is_some_and(Fifo::is_deserted) && std::mem::take(&mut self.may_enlarge) {
                self.capacity = fcntl_setpipe_size(source, LARGE_PIPE).unwrap_or(self.capacity);
                fifo.inspect(|fifo| fifo.enlarge(LARGE_PIPE));
            }
        }
    }

    /// For a source that has little or nothing. Returns whether it has paused, which it does in a flood.
    pub async fn pause(&mut self) -> bool {
        let Some(timer) = self.timer.take().filter(|_| self.moved > 0) else { return false };
        let to_fill = self.since.elapsed().mul_f64(self.capacity as f64 / self.moved as f64);
        let pause = (to_fill / 4).clamp(PAUSES[0], PAUSES[1]);
        (self.moved, self.since) = (0, Instant::now());
        let it_value = Timespec { tv_sec: 0, tv_nsec: pause.subsec_nanos().into() };
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        let has_paused = rustix::time::timerfd_settime(&timer, TimerfdTimerFlags::empty(), &once)
            .is_ok()
            && ready(&timer, Interest::READABLE).await.is_ok();
        self.timer = Some(timer);
        has_paused
    }
}
