//! Moving bytes from one descriptor to another: by `splice` between pipes, and otherwise through
//! one buffer that exists only while there is something in it.

use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::pipe::{SpliceFlags, splice};
use tokio::io::Interest;

use super::sink::{Nature, Sink, is_fifo};
use crate::ready::{peek, ready};

const BUFFER_BYTES: usize = 32 << 10;
const SPLICE_BYTES: usize = 1 << 20;
/// After this many moves in a row, the other streams and the RPCs get their turn.
const MOVES_PER_TURN: u32 = 16;
/// A disk gives no sign when it has room again.
const FILE_RETRY: Duration = Duration::from_secs(1);

/// The sending end of a stream: a pipe, a FIFO or a terminal's master.
pub struct Source {
    fd: OwnedFd,
    is_pipe: bool,
}

impl Source {
    pub fn new(fd: OwnedFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&fd, true)?;
        Ok(Self { is_pipe: is_fifo(&fd)?, fd })
    }
}

/// When to stop copying.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Until {
    /// Every writer has closed.
    End,
    /// What the source holds now has been moved, whatever is written behind it.
    CaughtUp,
}

enum Step {
    Moved(usize),
    SourceEmpty,
    SinkFull,
    End,
}

/// One direction of one stream. Cancelling a [`copy`](Self::copy) loses nothing.
pub struct Copier {
    source: Source,
    sink: Rc<Sink>,
    /// Read from the source and not yet written.
    pending: Vec<u8>,
    is_failing: bool,
}

impl Copier {
    pub fn new(source: Source, sink: Rc<Sink>) -> Self {
        Self { source, sink, pending: Vec::new(), is_failing: false }
    }

    pub async fn copy(&mut self, until: Until) -> io::Result<()> {
        let mut budget = match until {
            Until::End => usize::MAX,
            // A terminal holds more than it admits to.
            Until::CaughtUp => self.backlog() + if self.source.is_pipe { 0 } else { SPLICE_BYTES },
        };
        let mut moves = 0;
        while budget > 0 {
            match self.step() {
                Ok(Step::Moved(bytes)) => {
                    self.sink.count(bytes);
                    self.sink.stand_down();
                    self.is_failing = false;
                    if until == Until::CaughtUp {
                        budget = budget.saturating_sub(bytes);
                    }
                    moves = (moves + 1) % MOVES_PER_TURN;
                    if moves == 0 {
                        tokio::task::yield_now().await;
                    }
                }
                Ok(Step::SourceEmpty) if until == Until::End => {
                    self.sink.stand_down();
                    self.pending = Vec::new();
                    ready(&self.source.fd, Interest::READABLE).await?;
                }
                Ok(Step::SourceEmpty | Step::End) => break,
                Ok(Step::SinkFull) => self.wait_for_room().await?,
                Err(error) => self.recover(error).await?,
            }
        }
        self.sink.stand_down();
        Ok(())
    }

    /// Bytes that have been written to the source and not yet to the sink.
    pub fn backlog(&self) -> usize {
        self.pending.len() + rustix::io::ioctl_fionread(&self.source.fd).unwrap_or(0) as usize
    }

    fn step(&mut self) -> io::Result<Step> {
        if self.source.is_pipe && self.sink.is_pipe {
            let flags = SpliceFlags::NONBLOCK;
            return match splice(&self.source.fd, None, &*self.sink, None, SPLICE_BYTES, flags) {
                Ok(0) => Ok(Step::End),
                Ok(bytes) => Ok(Step::Moved(bytes)),
                // Either side may be the cause. Waiting on one that has become ready since returns
                // at once.
                Err(Errno::AGAIN) if peek(&self.source.fd, PollFlags::IN)?.is_empty() => {
                    Ok(Step::SourceEmpty)
                }
                Err(Errno::AGAIN) => Ok(Step::SinkFull),
                Err(errno) => Err(errno.into()),
            };
        }
        if self.pending.is_empty() {
            self.pending.reserve_exact(BUFFER_BYTES);
            match rustix::io::read(&self.source.fd, spare_capacity(&mut self.pending)) {
                // A master reads EIO once nobody has the terminal open.
                Ok(0) | Err(Errno::IO) => return Ok(Step::End),
                Ok(_) => {}
                Err(Errno::AGAIN) => return Ok(Step::SourceEmpty),
                Err(errno) => return Err(errno.into()),
            }
        }
        match rustix::io::write(&*self.sink, &self.pending) {
            Ok(bytes) => Ok(Step::Moved(self.pending.drain(..bytes).len())),
            Err(Errno::AGAIN) => Ok(Step::SinkFull),
            Err(errno) => Err(errno.into()),
        }
    }

    async fn wait_for_room(&self) -> io::Result<()> {
        ready(&*self.sink, Interest::WRITABLE).await?;
        // A terminal that nobody has open stays full, and says so without pause.
        if peek(&*self.sink, PollFlags::OUT)? == PollFlags::HUP {
            return Err(Errno::PIPE.into());
        }
        Ok(())
    }

    /// Output is never dropped: while its sink fails, it waits in the pipe.
    async fn recover(&mut self, error: io::Error) -> io::Result<()> {
        let error = match (self.sink.nature, error.kind()) {
            (Nature::Process, _) => return Err(error),
            (Nature::Fifo, io::ErrorKind::BrokenPipe) => match self.sink.stand_in_for_reader() {
                Ok(()) => return Ok(()),
                Err(errno) => errno.into(),
            },
            _ => error,
        };
        if !std::mem::replace(&mut self.is_failing, true) {
            log::warn!("output is held until it can be written: {error}");
        }
        tokio::time::sleep(FILE_RETRY).await;
        Ok(())
    }
}
