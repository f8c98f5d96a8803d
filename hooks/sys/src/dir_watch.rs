//! Sleeping until the files in some directories change.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use crate::poll;

/// Used only where the host has run out of inotify instances or watches.
const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// An inotify instance. Closing one takes the kernel some milliseconds.
#[derive(Debug)]
pub struct DirWatch(Option<OwnedFd>);

impl Default for DirWatch {
    fn default() -> Self {
        let created = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK);
        Self(created.inspect_err(|&errno| warn_of_polling(errno)).ok())
    }
}

impl DirWatch {
    /// Watches for files that are removed from `dir`, or renamed into it. Doing so twice is harmless.
    pub fn add(&mut self, dir: &Path) {
        let changes = WatchFlags::DELETE | WatchFlags::MOVED_TO;
        self.0.take_if(|fd| {
            inotify::add_watch(fd, dir, changes).inspect_err(|&it| warn_of_polling(it)).is_err()
        });
    }

    /// Forgets the changes so far.
    pub fn clear(&self) {
        while self.0.as_ref().is_some_and(|fd| rustix::io::read(fd, &mut [0; 4096]).is_ok()) {}
    }

    /// Returns after a change or after `timeout`, and perhaps earlier.
    pub fn wait(&self, timeout: Duration) {
        let wait = |fd| poll::wait_for(fd, PollFlags::IN, Instant::now() + timeout).ok();
        if self.0.as_ref().and_then(wait).is_none() {
            std::thread::sleep(timeout.min(POLL_INTERVAL));
        }
    }
}

fn warn_of_polling(errno: rustix::io::Errno) {
    log::warn!("inotify: {errno}; looking for changes every {POLL_INTERVAL:?} instead");
}
