//! `/proc/PID/stat`.

use std::path::PathBuf;

use crate::files::{FileError, read_bytes, unless_gone};

/// The line of a process or a thread.
#[derive(Debug)]
pub struct ProcStat(String);

impl ProcStat {
    /// `who` is a pid, or `PID/task/TID`. `None` if that is gone.
    pub fn read(who: impl std::fmt::Display) -> Result<Option<Self>, FileError> {
        let path = PathBuf::from(format!("/proc/{who}/stat"));
        let bytes = unless_gone(read_bytes(&path))?;
        Ok(bytes.map(|bytes| Self(String::from_utf8_lossy(&bytes).into_owned())))
    }

    /// Its name, which may hold spaces and parentheses.
    pub fn name(&self) -> &str {
        self.halves().0
    }

    /// Whether it has exited, and only waits to be reaped.
    pub fn is_dead(&self) -> bool {
        self.halves().1.starts_with(['Z', 'X'])
    }

    /// Whether a signal or a tracer has stopped it.
    pub fn is_stopped(&self) -> bool {
        self.halves().1.starts_with(['T', 't'])
    }

    /// Whether it is running or waits for a CPU.
    pub fn is_runnable(&self) -> bool {
        self.halves().1.starts_with('R')
    }

    /// Whether it has `PF_KTHREAD`.
    pub fn is_kernel_thread(&self) -> bool {
        self.number(9).is_some_and(|flags| flags & 0x0020_0000 != 0)
    }

    /// Whether it has `PF_NO_SETAFFINITY`, so that only the kernel can move it.
    pub fn has_fixed_affinity(&self) -> bool {
        self.number(9).is_some_and(|flags| flags & 0x0400_0000 != 0)
    }

    /// The number that proc_pid_stat(5) lists as `field`, from 4 on.
    pub fn number(&self, field: usize) -> Option<u64> {
        self.halves().1.split(' ').nth(field.checked_sub(3)?)?.parse().ok()
    }

    fn halves(&self) -> (&str, &str) {
        self.0.split_once('(').and_then(|(_, rest)| rest.rsplit_once(") ")).unwrap_or_default()
    }
}

/// False in a PID namespace, where process 2 is not `kthreadd`.
pub fn sees_kernel_threads() -> bool {
    ProcStat::read(2).ok().flatten().is_some_and(|stat| stat.is_kernel_thread())
}

/// When a process started, in clock ticks since boot. `None` if it is gone or a zombie.
pub fn start_time(pid: u32) -> Result<Option<u64>, FileError> {
    Ok(ProcStat::read(pid)?.filter(|stat| !stat.is_dead()).and_then(|stat| stat.number(22)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_no_name_changes_the_other_fields() {
        berth_fuzz::fuzz(&["sh", "a) Z 9 (b) "], |_, name| {
            let stat = ProcStat(format!("7 ({name}) S 1 22 3\n"));
            assert_eq!((stat.name(), stat.is_dead(), stat.number(5)), (name, false, Some(22)));
        });
    }
}
