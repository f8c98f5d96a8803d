//! The receiving end of a stream.

use std::cell::{Cell, RefCell};
use std::ffi::OsString;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use rustix::event::PollFlags;
use rustix::fs::{FileType, Mode, OFlags};
use rustix::io::Errno;

use crate::fault::{Kind, unsupported};
use crate::ready;

/// What a sink is, which decides what its errors mean.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Nature {
    /// The engine's FIFO, whose reader comes and goes.
    Fifo,
    /// A file, whose disk may have room again later.
    File,
    /// A process's input, which is closed for good once it is closed.
    Process,
}

pub struct Sink {
    fd: OwnedFd,
    pub nature: Nature,
    pub is_pipe: bool,
    /// Our own read end of a FIFO, held only while we fill one that has no reader.
    stand_in: RefCell<Option<OwnedFd>>,
    written: Cell<u64>,
}

enum Target<'a> {
    Path(&'a str),
    /// A `file://` URI.
    LogFile(PathBuf),
}

impl Sink {
    pub fn check(target: &str) -> Result<()> {
        Target::parse(target).map(drop)
    }

    /// Opens an output as an engine names it.
    pub fn open(target: &str) -> Result<Self> {
        let flags =
            OFlags::WRONLY | OFlags::APPEND | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let open = |target| match target {
            Target::LogFile(path) => {
                path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
                anyhow::Ok(rustix::fs::open(path, flags | OFlags::CREATE, Mode::from(0o644))?)
            }
            Target::Path(path) => {
                // A FIFO opens for writing only while it has a reader.
                let _reader = open_reader(path)?;
                Ok(rustix::fs::open(path, flags, Mode::empty())?)
            }
        };
        let fd = open(Target::parse(target)?).with_context(|| format!("open output {target:?}"))?;
        if !is_fifo(&fd)? {
            return Self::new(fd, Nature::File);
        }
        // splice refuses a descriptor that appends.
        rustix::fs::fcntl_setfl(&fd, OFlags::NONBLOCK)?;
        Self::new(fd, Nature::Fifo)
    }

    /// Our end of a process's input: a pipe, or a terminal's master.
    pub fn process(fd: OwnedFd) -> Result<Self> {
        rustix::io::ioctl_fionbio(&fd, true)?;
        Self::new(fd, Nature::Process)
    }

    fn new(fd: OwnedFd, nature: Nature) -> Result<Self> {
        Ok(Self {
            is_pipe: is_fifo(&fd)?,
            fd,
            nature,
            stand_in: RefCell::default(),
            written: Cell::new(0),
        })
    }

    /// Lets writes go on while the FIFO has no reader. What is written stays in it for as long as
    /// we hold our writer, and once it is full, the returning reader's first read wakes us.
    pub fn stand_in_for_reader(&self) -> Result<(), Errno> {
        let reader = open_reader(&format!("/proc/self/fd/{}", self.fd.as_raw_fd()))?;
        self.stand_in.replace(Some(reader));
        Ok(())
    }

    /// Lets go of the read end, so that the next write tells again whether a reader is there.
    pub fn stand_down(&self) {
        self.stand_in.take();
    }

    pub fn count(&self, bytes: usize) {
        self.written.set(self.written.get() + bytes as u64);
    }

    /// Bytes that we have written and the reader has not yet taken.
    pub fn unread(&self) -> u64 {
        if self.is_pipe { rustix::io::ioctl_fionread(&self.fd).unwrap_or(0) } else { 0 }
    }

    /// Bytes that have reached the other side.
    pub fn delivered(&self) -> u64 {
        self.written.get().wrapping_sub(self.unread())
    }

    pub fn is_deserted(&self) -> bool {
        let has_error =
            || ready::peek(&self.fd, PollFlags::OUT).is_ok_and(|now| now.contains(PollFlags::ERR));
        self.nature == Nature::Fifo && (self.stand_in.borrow().is_some() || has_error())
    }
}

impl AsFd for Sink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl<'a> Target<'a> {
    fn parse(target: &'a str) -> Result<Self> {
        match target.split_once("://").filter(|_| !target.starts_with('/')) {
            None => Ok(Self::Path(target)),
            Some(("file", rest)) => {
                let path = rest.split(['?', '#']).next().filter(|path| path.starts_with('/'));
                let invalid = || {
                    Kind::InvalidArgument.because(format_args!("{target:?} is not a file:///PATH"))
                };
                Ok(Self::LogFile(path.and_then(percent_decode).ok_or_else(invalid)?))
            }
            Some((scheme, _)) => Err(unsupported(format_args!("output to {scheme:?} URIs")).into()),
        }
    }
}

fn percent_decode(text: &str) -> Option<PathBuf> {
    let mut pieces = text.split('%');
    let mut bytes = pieces.next()?.as_bytes().to_vec();
    for piece in pieces {
        let (hex, rest) = piece.split_at_checked(2).filter(|(hex, _)| !hex.starts_with('+'))?;
        bytes.push(u8::from_str_radix(hex, 16).ok()?);
        bytes.extend(rest.as_bytes());
    }
    Some(OsString::from_vec(bytes).into())
}

fn open_reader(path: &str) -> Result<OwnedFd, Errno> {
    rustix::fs::open(
        path,
        OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC,
        Mode::empty(),
    )
}

pub fn is_fifo(fd: &OwnedFd) -> Result<bool, Errno> {
    Ok(FileType::from_raw_mode(rustix::fs::fstat(fd)?.st_mode) == FileType::Fifo)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_uri_is_decoded_and_other_schemes_are_named() {
        let path = |target| match Target::parse(target) {
            Ok(Target::LogFile(path)) => path.display().to_string(),
            Ok(Target::Path(path)) => format!("path {path}"),
            Err(error) => error.to_string(),
        };
        assert_eq!(path("file:///var/a%20b%2525.log?x=1"), "/var/a b%25.log");
        assert_eq!(path("/run/odd://name"), "path /run/odd://name");
        assert!(path("file://relative").contains("is not a file:///PATH"));
        assert!(path("file:///cut%2").contains("is not a file:///PATH"));
        assert!(path("binary:///bin/logger").contains("\"binary\" URIs"));
    }
}
