//! Counting the OOM killer's victims in a cgroup, and being notified of them.

mod kernel_log;

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use berth_sys::files::{self, FileError};
use rustix::event::{EventfdFlags, eventfd};

pub use self::kernel_log::KernelLog;
use crate::cgroup::Cgroup;
use crate::error::Error;
use crate::layout::Version;

/// A descriptor that becomes ready when [`Cgroup::oom_kills`] may be about to grow: an eventfd on
/// v1, and `memory.events` itself on v2. Neither takes an inotify instance.
#[derive(Debug)]
pub struct OomNotifier {
    file: File,
    version: Version,
}

impl Cgroup {
    /// How many of its processes the OOM killer has killed, if the kernel counts them.
    pub fn oom_kills(&self) -> Option<u64> {
        let text = files::read(&self.file(counter_file(self.version())).ok()?).ok()?;
        text.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
    }

    /// Registers for notifications of the OOM killer.
    pub fn oom_notifier(&self) -> Result<OomNotifier, Error> {
        let version = self.version();
        let path = self.file(counter_file(version))?;
        let counter = File::open(&path).map_err(FileError::at("open", &path))?;
        if version == Version::V2 {
            return Ok(OomNotifier { file: counter, version });
        }
        // See "OOM Control" in Documentation/admin-guide/cgroup-v1/memory.rst.
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(Error::os("create an eventfd"))?;
        let request = format!("{} {}", event.as_raw_fd(), counter.as_raw_fd());
        files::write(&path.with_file_name("cgroup.event_control"), request)?;
        Ok(OomNotifier { file: event.into(), version })
    }
}

impl OomNotifier {
    /// Whether it becomes ready with `POLLPRI`, rather than with `POLLIN`.
    pub fn uses_pollpri(&self) -> bool {
        self.version == Version::V2
    }

    /// Consumes a notification, so that the descriptor is not ready until the next.
    pub fn rearm(&self) -> io::Result<()> {
        let mut buffer = [0; 256];
        match self.version {
            Version::V1 => rustix::io::read(&self.file, &mut buffer)?,
            Version::V2 => rustix::io::pread(&self.file, &mut buffer, 0)?,
        };
        Ok(())
    }
}

impl AsFd for OomNotifier {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

fn counter_file(version: Version) -> &'static str {
    match version {
        Version::V1 => "memory.oom_control",
        Version::V2 => "memory.events",
    }
}
