//! The write end of a container manager's FIFO or a logger's pipe, whose reader may come and go.
//!
//! The shim keeps no read end open, so that it can tell an absent reader from a slow one.

use std::cell::{Cell, RefCell};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use berth_sys::poll::peek;
use rustix::event::PollFlags;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::pipe::{SpliceFlags, fcntl_setpipe_size, splice};
use tokio::io::Interest;

use super::source::Source;
use crate::ready::ready;

pub struct Fifo {
    fd: OwnedFd,
    /// The shim's own read end, held only while it waits for a reader to return. Without any
    /// reader, poll would report an error at once.
    own_reader: RefCell<Option<OwnedFd>>,
    written: Cell<u64>,
    has_had_reader: Cell<bool>,
}

impl Fifo {
    pub fn new(fd: OwnedFd) -> io::Result<Self> {
        // This also clears O_APPEND, which splice(2) refuses.
        rustix::fs::fcntl_setfl(&fd, OFlags::NONBLOCK)?;
        let fifo = Self {
            fd,
            own_reader: RefCell::new(None),
            written: Cell::new(0),
            has_had_reader: Cell::new(false),
        };
        fifo.has_reader();
        Ok(fifo)
    }

    pub fn duplicate(&self) -> io::Result<Self> {
        Self::new(self.fd.try_clone()?)
    }

    /// Opens a new read end.
    pub fn reader(&self) -> Result<OwnedFd, Errno> {
        open_reader(Path::new(&format!("/proc/self/fd/{}", self.fd.as_raw_fd())))
    }

    /// Writes some of `bytes`, and returns how many. `None` if the FIFO is full.
    pub fn write(&self, bytes: &[u8]) -> io::Result<Option<usize>> {
        self.write_with(|| rustix::io::write(&self.fd, bytes))
    }

    /// Moves up to `most` bytes from `pipe`. `None` if the pipe is empty or the FIFO is full.
    pub fn splice(&self, pipe: &Source, most: usize) -> io::Result<Option<usize>> {
        self.write_with(|| splice(pipe, None, &self.fd, None, most, SpliceFlags::NONBLOCK))
    }

    /// Runs a write. If it fails for lack of a reader, retries with a temporary read end: the data
    /// stays in the FIFO for as long as the write end is open.
    fn write_with(&self, attempt: impl Fn() -> Result<usize, Errno>) -> io::Result<Option<usize>> {
        self.own_reader.take();
        let mut result = attempt();
        if result == Err(Errno::PIPE) {
            result = self.reader().and_then(|_reader| attempt());
        }
        match result {
            Ok(count) => self.written.set(self.written.get() + count as u64),
            Err(Errno::AGAIN) => {}
            Err(errno) => return Err(errno.into()),
        }
        Ok(result.ok())
    }

    /// Waits until the FIFO has room. `had_reader` is the state that the caller acted on. If it is
    /// true, the wait also ends when the reader leaves. If not, it lasts until a new reader has
    /// made room.
    pub async fn wait_writable(&self, had_reader: bool) -> io::Result<()> {
        if !had_reader {
            self.own_reader.replace(Some(self.reader()?));
        }
        ready(&self.fd, Interest::WRITABLE).await?;
        self.own_reader.take();
        Ok(())
    }

    pub fn has_room(&self) -> bool {
        self.state().contains(PollFlags::OUT)
    }

    pub fn has_reader(&self) -> bool {
        self.own_reader.take();
        let has_reader = !self.state().contains(PollFlags::ERR);
        self.has_had_reader.set(self.has_had_reader.get() || has_reader);
        has_reader
    }

    /// Waits until the FIFO can safely be closed: it has had a reader, and is empty. The kernel
    /// discards unread data when the last end closes, and a container manager that had not yet
    /// opened the FIFO would block forever waiting for a writer.
    ///
    /// This polls, because the kernel signals that a FIFO is no longer full, but not that it is
    /// empty.
    pub async fn wait_until_read(&self) {
        let has_been_read =
            || self.has_reader() || self.has_had_reader.get() || self.written.get() > 0;
        let mut pause = Duration::from_millis(1);
        while !has_been_read() || self.unread() > 0 {
            tokio::time::sleep(pause).await;
            let longest = Duration::from_millis(if self.has_reader() { 50 } else { 500 });
            pause = longest.min(pause * 2);
        }
    }

    /// The opposite of [`has_reader`](Self::has_reader), but safe to call during another task's
    /// [`wait_writable`](Self::wait_writable), whose read end it leaves open.
    pub fn is_reader_absent(&self) -> bool {
        self.own_reader.borrow().is_some() || self.state().contains(PollFlags::ERR)
    }

    pub fn enlarge(&self, bytes: usize) {
        // Only an optimization, so a failure is ignored.
        let _ = fcntl_setpipe_size(&self.fd, bytes);
    }

    /// Bytes that have been written and not yet read.
    pub fn unread(&self) -> u64 {
        rustix::io::ioctl_fionread(&self.fd).unwrap_or(0)
    }

    /// Bytes that a reader has read.
    pub fn delivered(&self) -> u64 {
        self.written.get().wrapping_sub(self.unread())
    }

    fn state(&self) -> PollFlags {
        peek(&self.fd, PollFlags::OUT).unwrap_or(PollFlags::empty())
    }
}

pub fn open_reader(path: &Path) -> Result<OwnedFd, Errno> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    rustix::fs::open(path, flags, Mode::empty())
}
