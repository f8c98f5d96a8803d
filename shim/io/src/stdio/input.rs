//! A process's standard input.

use std::io;
use std::os::fd::OwnedFd;

use berth_sys::poll::peek;
use rustix::event::PollFlags;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use tokio::io::Interest;

use super::source::{ReadOutcome, Source, is_fifo};
use crate::ready::ready;

/// The container manager's stdin FIFO. The shim holds a write end too, so that a restart of the
/// manager does not look like the end of input.
pub struct StdinFifo {
    pub reader: Source,
    pub writer: OwnedFd,
}

impl StdinFifo {
    pub fn open(path: &str) -> io::Result<Self> {
        let open = |access| {
            rustix::fs::open(path, access | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())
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
pub async fn feed(source: Source, process: OwnedFd) -> io::Result<()> {
    rustix::io::ioctl_fionbio(&process, true)?;
    let mut chunk = Vec::new();
    loop {
        match source.read(&mut chunk)? {
            ReadOutcome::Bytes(_) => write_all(&process, &chunk).await?,
            ReadOutcome::WouldBlock => source.readable().await?,
            ReadOutcome::Eof => return Ok(()),
        }
        tokio::task::coop::consume_budget().await;
    }
}

async fn write_all(process: &OwnedFd, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match rustix::io::write(process, bytes) {
            Ok(count) => bytes = &bytes[count..],
            Err(Errno::AGAIN) => {
                ready(process, Interest::WRITABLE).await?;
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
