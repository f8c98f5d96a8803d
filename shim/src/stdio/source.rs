//! The reading end of a stream: a pipe, a FIFO or a terminal's master.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::buffer::spare_capacity;
use rustix::event::PollFlags;
use rustix::fs::FileType;
use rustix::io::Errno;
use tokio::io::Interest;

use crate::ready::{peek, ready};

/// The most that is read at once.
pub const CHUNK_BYTES: usize = 64 << 10;

pub struct Source {
    fd: OwnedFd,
    pub is_pipe: bool,
}

/// What came of asking a source for bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Got {
    Bytes(usize),
    Nothing,
    End,
}

impl Source {
    pub fn new(fd: OwnedFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&fd, true)?;
        Ok(Self { is_pipe: is_fifo(&fd)?, fd })
    }

    /// Replaces the content of `chunk`, which has no memory while there is nothing to read.
    pub fn read(&self, chunk: &mut Vec<u8>) -> io::Result<Got> {
        chunk.clear();
        chunk.reserve_exact(CHUNK_BYTES);
        let got = match rustix::io::read(&self.fd, spare_capacity(chunk)) {
            // A master reads EIO once nobody has the terminal open.
            Ok(0) | Err(Errno::IO) => Got::End,
            Ok(count) => return Ok(Got::Bytes(count)),
            Err(Errno::AGAIN) => Got::Nothing,
            Err(errno) => return Err(errno.into()),
        };
        *chunk = Vec::new();
        Ok(got)
    }

    /// Closes the descriptor. From then on it reads as ended.
    pub fn close(&mut self) {
        if let Ok((ended, _)) = io::pipe() {
            self.fd = ended.into();
        }
    }

    pub async fn readable(&self) -> io::Result<()> {
        ready(&self.fd, Interest::READABLE).await
    }

    /// Whether it is empty and every writer has closed.
    pub fn has_ended(&self) -> bool {
        peek(&self.fd, PollFlags::IN).is_ok_and(|now| now == PollFlags::HUP)
    }

    /// The bytes that wait in it. A terminal holds more than it admits to.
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
