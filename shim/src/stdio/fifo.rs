//! The writing end of the engine's FIFO, or of a logger's pipe, whose reader comes and goes.
//!
//! The server holds no lasting read end, so a reader that is absent can be told from a slow one.

use std::cell::{Cell, RefCell};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::pipe::{SpliceFlags, fcntl_setpipe_size, splice};
use tokio::io::Interest;

use super::source::Source;
use crate::ready::{peek, ready};

pub struct Fifo {
    fd: OwnedFd,
    /// A read end of our own, held only while we wait for a reader to return.
    stand_in: RefCell<Option<OwnedFd>>,
    written: Cell<u64>,
    has_met_reader: Cell<bool>,
}

impl Fifo {
    pub fn new(fd: OwnedFd) -> io::Result<Self> {
        // splice refuses a descriptor that appends.
        rustix::fs::fcntl_setfl(&fd, OFlags::NONBLOCK)?;
        let (stand_in, written, has_met_reader) = Default::default();
        let fifo = Self { fd, stand_in, written, has_met_reader };
        fifo.has_reader();
        Ok(fifo)
    }

    pub fn duplicate(&self) -> io::Result<Self> {
        Self::new(self.fd.try_clone()?)
    }

    /// A new read end.
    pub fn reader(&self) -> Result<OwnedFd, Errno> {
        open_reader(Path::new(&format!("/proc/self/fd/{}", self.fd.as_raw_fd())))
    }

    /// Writes some of `bytes`. `None` if it is full.
    pub fn write(&self, bytes: &[u8]) -> io::Result<Option<usize>> {
        self.fill(|| rustix::io::write(&self.fd, bytes))
    }

    /// Moves up to `most` bytes from a pipe. `None` if that is empty or this is full.
    pub fn splice(&self, pipe: &Source, most: usize) -> io::Result<Option<usize>> {
        self.fill(|| splice(pipe, None, &self.fd, None, most, SpliceFlags::NONBLOCK))
    }

    /// What is written without a reader stays for as long as we hold our end.
    fn fill(&self, attempt: impl Fn() -> Result<usize, Errno>) -> io::Result<Option<usize>> {
        self.stand_in.take();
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

    /// Returns when it has room. `had_reader` is what the caller has acted on: if so, the reader's
    /// leaving ends the wait too, and if not, the first read of the next one does.
    pub async fn changed(&self, had_reader: bool) -> io::Result<()> {
        if !had_reader {
            self.stand_in.replace(Some(self.reader()?));
        }
        ready(&self.fd, Interest::WRITABLE).await?;
        self.stand_in.take();
        Ok(())
    }

    pub fn has_room(&self) -> bool {
        self.state().contains(PollFlags::OUT)
    }

    pub fn has_reader(&self) -> bool {
        self.stand_in.take();
        let has_reader = !self.state().contains(PollFlags::ERR);
        self.has_met_reader.set(self.has_met_reader.get() || has_reader);
        has_reader
    }

    /// Returns when it may be closed. Its content would go with its last writer and reader, and an
    /// engine that has yet to open it would wait for a writer for good.
    ///
    /// It takes a timer: the kernel signals that a FIFO is no longer full, but not that it is empty.
    pub async fn spent(&self) {
        let has_been_read =
            || self.has_reader() || self.has_met_reader.get() || self.written.get() > 0;
        let mut pause = Duration::from_millis(1);
        while !has_been_read() || self.unread() > 0 {
            tokio::time::sleep(pause).await;
            let longest = Duration::from_millis(if self.has_reader() { 50 } else { 500 });
            pause = longest.min(pause * 2);
        }
    }

    /// [`has_reader`](Self::has_reader), for whoever must not disturb a wait.
    pub fn is_deserted(&self) -> bool {
        self.stand_in.borrow().is_some() || self.state().contains(PollFlags::ERR)
    }

    pub fn enlarge(&self, bytes: usize) {
        // It works at any size.
        let _ = fcntl_setpipe_size(&self.fd, bytes);
    }

    /// Bytes that we have written and the reader has not yet taken.
    pub fn unread(&self) -> u64 {
        rustix::io::ioctl_fionread(&self.fd).unwrap_or(0)
    }

    /// Bytes that have reached the other side.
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
