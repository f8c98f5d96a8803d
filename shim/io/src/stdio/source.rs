//! The read end of a stream: a pipe, a FIFO or a terminal's master.

use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::{AsFd, BorrowedFd};

use berth_sys::poll::peek;
use rustix::buffer::spare_capacity;
use rustix::event::PollFlags;
use rustix::fs::FileType;
use rustix::io::Errno;
use rustix::pipe::{SpliceFlags, fcntl_setpipe_size, splice};
use tokio::io::Interest;

use super::terminal;
use crate::ready::ready;
use crate::stream_fd::StreamFd;

/// The size of the largest single read.
pub const CHUNK_BYTES: usize = 64 << 10;

/// Every method can block while another process holds the pipe's lock. None takes that lock while
/// the pipe is empty, which is when it is usually held.
pub struct Source {
    fd: StreamFd,
    pub is_pipe: bool,
    /// Present only during a flood.
    splice_pipe: Option<SplicePipe>,
}

/// A pipe that only the shim has, between the process's and the FIFO. A splice from one of those to
/// the other would hold one's lock while it waits for the other's (`pipe_double_lock` in fs/pipe.c),
/// so a container could block the container manager.
struct SplicePipe {
    reader: PipeReader,
    writer: PipeWriter,
    length: usize,
}

/// The result of a non-blocking read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ReadOutcome {
    Bytes(usize),
    WouldBlock,
    Eof,
}

impl Source {
    pub fn new(fd: StreamFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&fd, true)?;
        Ok(Self { is_pipe: is_fifo(&fd)?, fd, splice_pipe: None })
    }

    /// Replaces the content of `chunk`. Frees its buffer if there is nothing to read.
    pub fn read(&mut self, chunk: &mut Vec<u8>) -> io::Result<ReadOutcome> {
        chunk.clear();
        let mut read = |fd: BorrowedFd<'_>| {
            chunk.reserve_exact(CHUNK_BYTES);
            rustix::io::read(fd, spare_capacity(chunk))
        };
        let result = match self.splice_pipe.as_mut().filter(|pipe| pipe.length > 0) {
            Some(pipe) => read(pipe.reader.as_fd()).inspect(|count| pipe.length -= count),
            None => take_unless_empty(&self.fd, self.is_pipe, read),
        };
        if chunk.is_empty() {
            *chunk = Vec::new();
        }
        outcome(result)
    }

    /// Lets [`prepare_splice`](Self::prepare_splice) take `capacity` bytes at a time, until
    /// [`disable_splice`](Self::disable_splice). Without descriptors for that, reads go on.
    pub fn enable_splice(&mut self, capacity: usize) {
        if self.splice_pipe.is_none()
            && let Ok((reader, writer)) = io::pipe()
        {
            let _ = fcntl_setpipe_size(&writer, capacity);
            self.splice_pipe = Some(SplicePipe { reader, writer, length: 0 });
        }
    }

    /// Does nothing while bytes are prepared.
    pub fn disable_splice(&mut self) {
        self.splice_pipe.take_if(|pipe| pipe.length == 0);
    }

    /// Takes bytes for [`splice_to`](Self::splice_to), unless some are left, and says how many there
    /// are. A read returns them too. `None` if splicing is not enabled.
    pub fn prepare_splice(&mut self) -> io::Result<Option<ReadOutcome>> {
        let Some(pipe) = &mut self.splice_pipe else { return Ok(None) };
        let result = match pipe.length {
            0 => take_unless_empty(&self.fd, true, |fd| splice_all(fd, pipe.writer.as_fd())),
            length => Ok(length),
        };
        pipe.length = result.unwrap_or(0);
        outcome(result).map(Some)
    }

    /// Moves some of the prepared bytes to another pipe, and returns how many.
    pub fn splice_to(&mut self, to: BorrowedFd<'_>) -> Result<usize, Errno> {
        let pipe = self.splice_pipe.as_mut().ok_or(Errno::AGAIN)?;
        splice_all(pipe.reader.as_fd(), to).inspect(|count| pipe.length -= count)
    }

    /// Returns the pipe's new capacity.
    pub fn enlarge(&self, bytes: usize) -> Option<usize> {
        fcntl_setpipe_size(&self.fd, bytes).ok()
    }

    /// Closes the descriptor. Later reads return end of file.
    pub fn close(&mut self) {
        if let Ok((at_eof, _)) = rustix::pipe::pipe_with(rustix::pipe::PipeFlags::CLOEXEC) {
            self.fd = at_eof.into();
        }
    }

    /// Another descriptor of the same pipe.
    pub fn try_clone(&self) -> io::Result<Self> {
        self.fd.try_clone().and_then(Self::new)
    }

    pub async fn readable(&self) -> io::Result<()> {
        match self.is_pipe {
            true => ready(&self.fd, Interest::READABLE).await,
            false => terminal::ready(&self.fd, PollFlags::IN).await,
        }
    }

    /// Whether it is empty and every writer has closed.
    pub fn has_ended(&self) -> bool {
        self.prepared() == 0 && state(&self.fd).is_ok_and(|now| now == PollFlags::HUP)
    }

    /// The bytes available to read. A terminal may buffer more than FIONREAD reports.
    pub fn backlog(&self) -> usize {
        let count = |fd: BorrowedFd<'_>| rustix::io::ioctl_fionread(fd).map(|it| it as usize);
        self.prepared() + take_unless_empty(&self.fd, self.is_pipe, count).unwrap_or(0)
    }

    fn prepared(&self) -> usize {
        self.splice_pipe.as_ref().map_or(0, |pipe| pipe.length)
    }
}

/// `pipe_poll` in fs/pipe.c looks at the content before the writers. The last one can write and close
/// in between, so only a second poll shows that a pipe has ended.
fn state(fd: &StreamFd) -> io::Result<PollFlags> {
    match peek(fd, PollFlags::IN)? {
        PollFlags::HUP => peek(fd, PollFlags::IN),
        state => Ok(state),
    }
}

/// Calls `take`, unless poll(2), which takes no lock on a pipe, shows what that would return.
fn take_unless_empty(
    fd: &StreamFd,
    is_pipe: bool,
    take: impl FnOnce(BorrowedFd<'_>) -> Result<usize, Errno>,
) -> Result<usize, Errno> {
    match is_pipe.then(|| state(fd)) {
        Some(Ok(PollFlags::HUP)) => Ok(0),
        Some(Ok(now)) if now.is_empty() => Err(Errno::AGAIN),
        _ => take(fd.as_fd()),
    }
}

fn splice_all(from: BorrowedFd<'_>, to: BorrowedFd<'_>) -> Result<usize, Errno> {
    splice(from, None, to, None, usize::MAX >> 1, SpliceFlags::NONBLOCK)
}

fn outcome(result: Result<usize, Errno>) -> io::Result<ReadOutcome> {
    match result {
        // A terminal's master returns EIO once no process has the slave open.
        Ok(0) | Err(Errno::IO) => Ok(ReadOutcome::Eof),
        Ok(count) => Ok(ReadOutcome::Bytes(count)),
        Err(Errno::AGAIN) => Ok(ReadOutcome::WouldBlock),
        Err(errno) => Err(errno.into()),
    }
}

pub fn is_fifo(fd: impl AsFd) -> Result<bool, Errno> {
    Ok(FileType::from_raw_mode(rustix::fs::fstat(fd)?.st_mode) == FileType::Fifo)
}
