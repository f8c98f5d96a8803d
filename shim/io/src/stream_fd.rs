//! A descriptor whose close may block.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use crate::blocking;

/// An end of a pipe, a FIFO or a terminal that other processes have open too. Closing it takes the
/// lock that they can hold, so it is closed on the [`blocking`] pool.
#[derive(Debug)]
pub struct StreamFd(Option<OwnedFd>);

impl StreamFd {
    pub(crate) fn try_clone(&self) -> io::Result<Self> {
        self.as_fd().try_clone_to_owned().map(Self::from)
    }
}

impl From<OwnedFd> for StreamFd {
    fn from(fd: OwnedFd) -> Self {
        Self(Some(fd))
    }
}

impl AsFd for StreamFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_ref().expect("it is taken only by drop").as_fd()
    }
}

impl Drop for StreamFd {
    fn drop(&mut self) {
        blocking::discard(self.0.take());
    }
}
