//! Waiting on one descriptor with poll(2), outside an event loop.

use std::io;
use std::os::fd::AsFd;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// Blocks until `fd` reports `events`. Returns false if `deadline` comes first.
pub fn wait_for(fd: impl AsFd, events: PollFlags, deadline: Instant) -> io::Result<bool> {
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
