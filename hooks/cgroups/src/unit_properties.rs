//! Setting a scope's properties without losing the limits that systemd has not been told of.

use berth_sys::files::{self, unless_gone};

use crate::cgroup::Cgroup;
use crate::error::Error;
use crate::systemd::{Property, Systemd};

/// The v2 files whose value systemd may not know, each with what it then writes. It has no property
/// for some, or only since version 252, and runc does not send the others.
const RESET_FILES: [(&str, &str); 6] = [
    ("memory.oom.group", "0"),
    ("memory.zswap.max", "max"),
    ("memory.zswap.writeback", "1"),
    ("cpu.idle", "0"),
    ("io.weight", "default 100"),
    ("io.bfq.weight", "default 100"),
];

impl Cgroup {
    /// Does nothing unless it is a scope. For any property, systemd rewrites the files of every
    /// controller (`cgroup_context_apply`), so those that it resets are written again.
    pub(crate) fn set_properties(
        &self,
        systemd: &mut Systemd,
        properties: &[Property],
    ) -> Result<(), Error> {
        let Some(scope) = self.scope() else { return Ok(()) };
        let first_line = |path: &_| Some(files::read(path).ok()?.lines().next()?.to_owned());
        let changed = Vec::from_iter(RESET_FILES.iter().filter_map(|&(file, reset)| {
            let path = self.unified_dir().filter(|_| self.cpuset_needs_systemd())?.join(file);
            first_line(&path).filter(|value| value != reset).map(|value| (path, value, reset))
        }));
        scope.set_with(systemd, properties)?;
        for (path, value, reset) in changed {
            if first_line(&path).is_some_and(|now| now == reset) {
                unless_gone(files::write(&path, value))?;
            }
        }
        Ok(())
    }
}
