//! A process's standard input.

use std::io;
use std::os::fd::OwnedFd;

use anyhow::Result;
use rustix::event::PollFlags;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use tokio::io::Interest;

use super::source::{Got, Source, is_fifo};
use crate::ready::{peek, ready};

/// The engine's stdin FIFO. Holding a writer of our own keeps a restart of the engine from being
/// taken for the end of input.
pub struct EngineInput {
    pub reader: Source,
    pub writer: OwnedFd,
}

impl EngineInput {
    pub fn open(path: &str) -> Result<Self> {
        let open = |access| {
            rustix::fs::open(path, access | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())
        };
        let reader = open(OFlags::RDONLY)?;
        anyhow::ensure!(is_fifo(&reader)?, "it is not a FIFO");
        Ok(Self { reader: Source::new(reader)?, writer: open(OFlags::WRONLY)? })
    }
}

/// Copies until the input ends, or the process closes its side. `process` is a pipe or a master.
pub async fn feed(source: Source, process: OwnedFd) -> io::Result<()> {
    rustix::io::ioctl_fionbio(&process, true)?;
    let mut chunk = Vec::new();
    loop {
        match source.read(&mut chunk)? {
            Got::Bytes(_) => write_all(&process, &chunk).await?,
            Got::Nothing => source.readable().await?,
            Got::End => return Ok(()),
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
                // A terminal that nobody has open stays full, and says so without pause.
                if peek(process, PollFlags::OUT)? == PollFlags::HUP {
                    return Err(Errno::PIPE.into());
                }
            }
            Err(errno) => return Err(errno.into()),
        }
    }
    Ok(())
}
