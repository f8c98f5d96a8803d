//! The write end of a container manager's FIFO or a logger's pipe, whose reader may come and go.
//!
//! The shim keeps no read end open, so that it can tell an absent reader from a slow one.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use berth_sys::poll::{peek, wait_for};
use rustix::event::PollFlags;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::pipe::fcntl_setpipe_size;
use tokio::io::Interest;

use super::flag::Flag;
use crate::ready::ready;
use crate::stream_fd::StreamFd;

/// How long a wait for room stays on its own thread, which is enough for a reader that keeps up.
const SHORT_WAIT: Duration = Duration::from_millis(2);

pub struct Fifo {
    fd: StreamFd,
    /// Set while the shim has a read end of its own. Without any reader, poll would report an error
    /// at once, rather than wait for one to return.
    has_own_reader: Flag,
    /// Set while nothing more can be done until a reader reads.
    is_awaited: Flag,
    written: AtomicU64,
    /// How many of those had been read when that was last measured.
    delivered: AtomicU64,
    has_had_reader: AtomicBool,
}

// These take the FIFO's lock, which its reader can hold.
impl Fifo {
    pub fn new(fd: StreamFd) -> io::Result<Self> {
        // This also clears O_APPEND, which splice(2) refuses.
        rustix::fs::fcntl_setfl(&fd, OFlags::NONBLOCK)?;
        let fifo = Self {
            fd,
            has_own_reader: Flag::default(),
            is_awaited: Flag::default(),
            written: AtomicU64::default(),
            delivered: AtomicU64::default(),
            has_had_reader: AtomicBool::default(),
        };
        fifo.has_reader();
        Ok(fifo)
    }

    pub fn duplicate(&self) -> io::Result<Self> {
        Self::new(self.fd.try_clone()?)
    }

    /// Opens a new read end.
    pub fn reader(&self) -> Result<StreamFd, Errno> {
        open_reader(Path::new(&format!("/proc/self/fd/{}", self.fd.as_fd().as_raw_fd())))
    }

    /// Writes some of `bytes`, and returns how many. `None` if the FIFO is full.
    pub fn write(&self, bytes: &[u8]) -> io::Result<Option<usize>> {
        self.write_with(|fd| rustix::io::write(fd, bytes))
    }

    /// Runs a write. If it fails for lack of a reader, retries with a temporary read end: the data
    /// stays in the FIFO for as long as the write end is open.
    pub fn write_with(
        &self,
        mut attempt: impl FnMut(BorrowedFd<'_>) -> Result<usize, Errno>,
    ) -> io::Result<Option<usize>> {
        let mut result = attempt(self.fd.as_fd());
        if result == Err(Errno::PIPE) {
            let _own = self.has_own_reader.set();
            result = self.reader().and_then(|_reader| attempt(self.fd.as_fd()));
        }
        match result {
            Ok(count) => _ = self.written.fetch_add(count as u64, SeqCst),
            Err(Errno::AGAIN) => {}
            Err(errno) => return Err(errno.into()),
        }
        Ok(result.ok())
    }

    /// Waits until the FIFO has room. `had_reader` is the state that the caller acted on. If it is
    /// true, the wait also ends when the reader leaves. If not, it lasts until a new reader has
    /// made room.
    pub async fn wait_writable(&self, had_reader: bool) -> io::Result<()> {
        let _awaited = self.is_awaited.set();
        if had_reader && wait_for(&self.fd, PollFlags::OUT, Instant::now() + SHORT_WAIT)? {
            return Ok(());
        }
        self.unread();
        let _own = (!had_reader).then(|| self.has_own_reader.set());
        let _reader = (!had_reader).then(|| self.reader()).transpose()?;
        ready(&self.fd, Interest::WRITABLE).await
    }

    /// Waits until the FIFO can safely be closed: it has had a reader, and is empty. The kernel
    /// discards unread data when the last end closes, and a container manager that had not yet
    /// opened the FIFO would block forever waiting for a writer.
    ///
    /// This polls, because the kernel signals that a FIFO is no longer full, but not that it is
    /// empty.
    pub async fn wait_until_read(&self) {
        let _awaited = self.is_awaited.set();
        let was_opened = || {
            self.has_reader() || self.has_had_reader.load(SeqCst) || self.written.load(SeqCst) > 0
        };
        let mut pause = Duration::from_millis(1);
        while !was_opened() || self.unread() > 0 {
            tokio::time::sleep(pause).await;
            let longest = Duration::from_millis(if self.has_reader() { 50 } else { 500 });
            pause = longest.min(pause * 2);
        }
    }

    /// Returns whether it has room for `bytes` now.
    pub fn enlarge(&self, bytes: usize) -> bool {
        fcntl_setpipe_size(&self.fd, bytes).is_ok()
    }

    /// Bytes that have been written and not yet read.
    pub fn unread(&self) -> u64 {
        let written = self.written.load(SeqCst);
        if !self.may_have_unread_data() {
            return 0;
        }
        let unread = rustix::io::ioctl_fionread(&self.fd).unwrap_or(0);
        // Others may have written to it too.
        self.delivered.store(written.saturating_sub(unread), SeqCst);
        unread
    }
}

// These take no lock, so the event loop can call them.
impl Fifo {
    pub fn has_room(&self) -> bool {
        self.state().contains(PollFlags::OUT)
    }

    /// Only for the stream's own task, which knows that it has no read end open.
    pub fn has_reader(&self) -> bool {
        let has_reader = !self.state().contains(PollFlags::ERR);
        self.has_had_reader.fetch_or(has_reader, SeqCst);
        has_reader
    }

    /// The opposite of [`has_reader`](Self::has_reader), for any task.
    pub fn is_reader_absent(&self) -> bool {
        self.has_own_reader.is_set()
            || self.state().contains(PollFlags::ERR)
            || self.has_own_reader.is_set()
    }

    /// Whether its stream waits for a reader to read.
    pub fn is_awaited(&self) -> bool {
        self.is_awaited.is_set()
    }

    /// False if [`unread`](Self::unread) has found it empty since the last write.
    pub fn may_have_unread_data(&self) -> bool {
        self.written.load(SeqCst) != self.delivered.load(SeqCst)
    }

    /// Whether [`unread`](Self::unread) has ever found that a reader has taken something.
    pub fn has_been_read(&self) -> bool {
        self.delivered.load(SeqCst) > 0
    }

    /// A number that changes whenever bytes are written, or are found to have been read.
    pub fn activity(&self) -> u64 {
        self.written.load(SeqCst).wrapping_add(self.delivered.load(SeqCst))
    }

    fn state(&self) -> PollFlags {
        peek(&self.fd, PollFlags::OUT).unwrap_or(PollFlags::empty())
    }
}

pub fn open_reader(path: &Path) -> Result<StreamFd, Errno> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    rustix::fs::open(path, flags, Mode::empty()).map(StreamFd::from)
}
