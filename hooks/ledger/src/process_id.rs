//! A process, identified well enough to survive pid reuse.

use std::cell::Cell;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use berth_sys::files::FileError;
use berth_sys::start_time;
use serde::{Deserialize, Serialize};

/// A pid, with what distinguishes its process from a later one that has the same.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessId {
    pid: u32,
    /// In clock ticks since boot.
    start_time: u64,
    /// The inode of the PID namespace in which `pid` means this process.
    pid_namespace: u64,
}

impl ProcessId {
    /// No process: the creator of a claim that has a lease.
    pub const NONE: Self = Self { pid: 0, start_time: 0, pid_namespace: 0 };

    /// The calling process.
    pub fn current() -> Result<Self, FileError> {
        Self::of(std::process::id())
    }

    /// A process in the caller's PID namespace.
    pub fn of(pid: u32) -> Result<Self, FileError> {
        let start_time = start_time(pid)?.unwrap_or_default();
        Ok(Self { pid, start_time, pid_namespace: pid_namespace()? })
    }

    pub(crate) fn pid(&self) -> u32 {
        self.pid
    }

    /// Whether it still runs; `None` if it is in another PID namespace.
    pub fn is_alive(&self) -> Result<Option<bool>, FileError> {
        if self.pid_namespace != pid_namespace()? {
            return Ok(None);
        }
        Ok(Some(start_time(self.pid)? == Some(self.start_time)))
    }
}

fn pid_namespace() -> Result<u64, FileError> {
    // Cached by pid, since a forked child can be in another PID namespace.
    thread_local!(static KNOWN: Cell<(u32, u64)> = const { Cell::new((0, 0)) });
    let (pid, path) = (std::process::id(), Path::new("/proc/self/ns/pid"));
    if KNOWN.get().0 != pid {
        KNOWN.set((pid, path.metadata().map_err(FileError::at("inspect", path))?.ino()));
    }
    Ok(KNOWN.get().1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reused_pid_is_another_process() {
        let me = ProcessId::current().unwrap();
        assert_eq!(me.is_alive().unwrap(), Some(true));
        let earlier = ProcessId { start_time: me.start_time - 1, ..me.clone() };
        assert_eq!(earlier.is_alive().unwrap(), Some(false));
        assert_eq!(ProcessId { pid_namespace: 1, ..me }.is_alive().unwrap(), None);
    }
}
