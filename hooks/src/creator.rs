//! The process that made a claim, identified well enough to survive pid reuse.

use std::cell::Cell;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::Stat;
use crate::files::FileError;

/// Keeps a record alive between the claim and the first process in its cgroup.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Creator {
    pid: u32,
    /// In clock ticks since boot.
    start_time: u64,
    /// The inode of the PID namespace in which `pid` means this process.
    pid_namespace: u64,
}

impl Creator {
    /// Stands for a process that no reader can see. A release that knows nothing of expiry keeps
    /// such a record for as long as its cgroup exists.
    pub(crate) const UNSEEN: Self = Self { pid: 0, start_time: 0, pid_namespace: 0 };

    /// The calling process.
    pub fn current() -> Result<Self, FileError> {
        Self::of(std::process::id())
    }

    /// A process in the caller's PID namespace.
    pub(crate) fn of(pid: u32) -> Result<Self, FileError> {
        let start_time = start_time(pid)?.unwrap_or_default();
        Ok(Self { pid, start_time, pid_namespace: pid_namespace()? })
    }

    pub(crate) fn pid(&self) -> u32 {
        self.pid
    }

    /// Whether it still runs; `None` when it is in another PID namespace, out of sight.
    pub fn is_alive(&self) -> Result<Option<bool>, FileError> {
        if self.pid_namespace != pid_namespace()? {
            return Ok(None);
        }
        Ok(Some(start_time(self.pid)? == Some(self.start_time)))
    }
}

fn pid_namespace() -> Result<u64, FileError> {
    // A fork can be in another, and has another pid there.
    thread_local!(static KNOWN: Cell<(u32, u64)> = const { Cell::new((0, 0)) });
    let (pid, path) = (std::process::id(), Path::new("/proc/self/ns/pid"));
    if KNOWN.get().0 != pid {
        KNOWN.set((pid, path.metadata().map_err(FileError::at("inspect", path))?.ino()));
    }
    Ok(KNOWN.get().1)
}

/// When a process started, in clock ticks since boot. `None` if it is gone or a zombie.
pub fn start_time(pid: u32) -> Result<Option<u64>, FileError> {
    Ok(Stat::read(pid)?.filter(|stat| !stat.is_dead()).and_then(|stat| stat.number(22)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reused_pid_is_not_the_creator() {
        let me = Creator::current().unwrap();
        assert_eq!(me.is_alive().unwrap(), Some(true));
        let earlier = Creator { start_time: me.start_time - 1, ..me.clone() };
        assert_eq!(earlier.is_alive().unwrap(), Some(false));
        assert_eq!(Creator { pid_namespace: 1, ..me }.is_alive().unwrap(), None);
    }
}
