//! Waiting on a descriptor, in the server's event loop or in a worker.

use std::io;
use std::os::fd::AsFd;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::io::Interest;

/// Returns once `fd` is ready for `interest`, has failed or has hung up.
///
/// The descriptor is registered only for the wait. A lasting registration remembers a hang-up for
/// good, whereas a FIFO recovers from one whenever its reader returns.
pub async fn ready(fd: impl AsFd, interest: Interest) -> io::Result<()> {
    let registered = crate::sys::register(fd.as_fd(), interest)?;
    registered.ready(interest | Interest::ERROR).await.map(drop)
}

/// Blocks until `fd` reports `events`. Returns false if `deadline` comes first.
pub fn block_on(fd: impl AsFd, events: PollFlags, deadline: Instant) -> io::Result<bool> {
    let count = rustix::io::retry_on_intr(|| {
        let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now())).ok();
        poll(&mut [PollFd::new(&fd, events)], left.as_ref())
    })?;
    Ok(count > 0)
}

/// Which of `events`, errors and hang-ups `fd` reports at this moment.
pub fn peek(fd: impl AsFd, events: PollFlags) -> io::Result<PollFlags> {
    let mut watched = [PollFd::new(&fd, events)];
    poll(&mut watched, Some(&Timespec::default()))?;
    Ok(watched[0].revents())
}
