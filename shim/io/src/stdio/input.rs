//! A process's standard input.

use std::io;

use berth_sys::poll::peek;
use rustix::event::PollFlags;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use tokio::io::Interest;

use super::source::{ReadOutcome, Source, is_fifo};
use super::terminal;
use crate::ready::ready;
use crate::stream_fd::StreamFd;

/// The container manager's stdin FIFO. The shim holds a write end too, so that a restart of the
/// manager does not look like the end of input.
pub struct StdinFifo {
    pub reader: Source,
    pub writer: StreamFd,
}

impl StdinFifo {
    pub fn open(path: &str) -> io::Result<Self> {
        let open = |access| {
            let flags = access | OFlags::NONBLOCK | OFlags::CLOEXEC;
            rustix::fs::open(path, flags, Mode::empty()).map(StreamFd::from)
        };
        let reader = open(OFlags::RDONLY)?;
        if !is_fifo(&reader)? {
            return Err(io::Error::other("it is not a FIFO"));
        }
        Ok(Self { reader: Source::new(reader)?, writer: open(OFlags::WRONLY)? })
    }
}

/// Copies until the input ends or the process closes its side. `process` is a pipe or a terminal's
/// master.
pub async fn feed(mut source: Source, process: StreamFd) -> io::Result<()> {
    rustix::io::ioctl_fionbio(&process, true)?;
    let mut chunk = Vec::new();
    loop {
        match source.read(&mut chunk)? {
            ReadOutcome::Bytes(_) => write_all(&process, &chunk).await?,
            ReadOutcome::WouldBlock => source.readable().await?,
            ReadOutcome::Eof => return Ok(()),
        }
        // So that it can be cancelled.
        tokio::task::yield_now().await;
    }
}

async fn write_all(process: &StreamFd, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match rustix::io::write(process, bytes) {
            Ok(count) => bytes = &bytes[count..],
            Err(Errno::AGAIN) => {
                match is_fifo(process)? {
                    true => ready(process, Interest::WRITABLE).await?,
                    false => terminal::ready(process, PollFlags::OUT).await?,
                }
                // A full terminal whose slave is closed never drains, and poll reports a hang-up at
                // once. Retrying would spin.
                if peek(process, PollFlags::OUT)? == PollFlags::HUP {
                    return Err(Errno::PIPE.into());
                }
            }
            Err(errno) => return Err(errno.into()),
        }
    }
    Ok(())
}
