//! The read end of a stream: a pipe, a FIFO or a terminal's master.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use berth_sys::poll::peek;
use rustix::buffer::spare_capacity;
use rustix::event::PollFlags;
use rustix::fs::FileType;
use rustix::io::Errno;
use tokio::io::Interest;

use crate::ready::ready;

/// The size of the largest single read.
pub const CHUNK_BYTES: usize = 64 << 10;

pub struct Source {
    fd: OwnedFd,
    pub is_pipe: bool,
}

/// The result of a non-blocking read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ReadOutcome {
    Bytes(usize),
    WouldBlock,
    Eof,
}

impl Source {
    pub fn new(fd: OwnedFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&fd, true)?;
        Ok(Self { is_pipe: is_fifo(&fd)?, fd })
    }

    /// Replaces the content of `chunk`. Frees its buffer if there is nothing to read.
    pub fn read(&self, chunk: &mut Vec<u8>) -> io::Result<ReadOutcome> {
        chunk.clear();
        chunk.reserve_exact(CHUNK_BYTES);
        let outcome = match rustix::io::read(&self.fd, spare_capacity(chunk)) {
            // A terminal's master returns EIO once no process has the slave open.
            Ok(0) | Err(Errno::IO) => ReadOutcome::Eof,
            Ok(count) => return Ok(ReadOutcome::Bytes(count)),
            Err(Errno::AGAIN) => ReadOutcome::WouldBlock,
            Err(errno) => return Err(errno.into()),
        };
        *chunk = Vec::new();
        Ok(outcome)
    }

    /// Closes the descriptor. Later reads return end of file.
    pub fn close(&mut self) {
        if let Ok((at_eof, _)) = io::pipe() {
            self.fd = at_eof.into();
        }
    }

    pub async fn readable(&self) -> io::Result<()> {
        ready(&self.fd, Interest::READABLE).await
    }

    /// Whether it is empty and every writer has closed.
    pub fn has_ended(&self) -> bool {
        peek(&self.fd, PollFlags::IN).is_ok_and(|now| now == PollFlags::HUP)
    }

    /// The bytes available to read. A terminal may buffer more than FIONREAD reports.
    pub fn backlog(&self) -> usize {
        rustix::io::ioctl_fionread(&self.fd).unwrap_or(0) as usize
    }
}

impl AsFd for Source {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

pub fn is_fifo(fd: impl AsFd) -> Result<bool, Errno> {
    Ok(FileType::from_raw_mode(rustix::fs::fstat(fd)?.st_mode) == FileType::Fifo)
}
