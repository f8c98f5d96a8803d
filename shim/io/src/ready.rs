//! Waiting for a descriptor in the event loop.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// Returns once `fd` is ready for `interest`, has failed or has hung up.
///
/// The descriptor is registered only during the wait. tokio never clears a hang-up on a
/// registration, whereas a FIFO recovers from one whenever its reader returns.
pub async fn ready(fd: impl AsFd, interest: Interest) -> io::Result<()> {
    let registered = register(fd.as_fd(), interest)?;
    registered.ready(interest | Interest::ERROR).await.map(drop)
}

/// Registers `fd` with the event loop until the result is dropped.
fn register(fd: BorrowedFd<'_>, interest: Interest) -> io::Result<AsyncFd<BorrowedFd<'_>>> {
    // SAFETY: the result holds the borrow, so the descriptor stays open and refers to the same file
    // for as long as it is registered.
    Ok(unsafe { AsyncFd::register_with_interest(fd, interest) }?)
}
