//! Starting a systemd scope for a container that has no process yet.

use berth_sys::Channel;
use berth_sys::process::{self, Fork, SIGKILL};
use rustix::process::{Pid, WaitOptions};

use crate::cgroup::Cgroup;
use crate::devices::{self, DevicePolicy};
use crate::error::Error;
use crate::layout::Version;
use crate::systemd::{ScopeStart, Value};

/// An idle process with which a scope is started before init exists. Dropping it kills the process.
/// The caller does not join the scope itself, or its hooks and its memory would be charged to the
/// container.
#[derive(Debug)]
pub struct Placeholder {
    start: ScopeStart,
    /// The process exits when this closes, so it does not outlive the caller.
    _channel: Channel,
}

impl Placeholder {
    /// Forks the process for the scope `cgroup`. With `stops_at_oom`, systemd stops the scope after an
    /// OOM kill in it or in any cgroup below it.
    pub fn fork(
        cgroup: &Cgroup,
        stops_at_oom: bool,
        devices: &DevicePolicy,
    ) -> Result<Self, Error> {
        let mut properties = Vec::new();
        if stops_at_oom {
            // It can be set only at the start, and systemd would otherwise reset `memory.oom.group`.
            properties.push(("OOMPolicy", Value::Text("kill".to_owned())));
        }
        if cgroup.version() == Version::V1 {
            // systemd removes the scope's directory from each hierarchy that no property needs.
            let accounting =
                ["BlockIOAccounting", "CPUAccounting", "MemoryAccounting", "TasksAccounting"];
            properties.extend(accounting.map(|name| (name, Value::Bool(true))));
            properties.extend(devices::scope::properties(devices));
        }
        let failed = || Error::os("fork the scope's first process");
        let (ours, theirs) = Channel::pair().map_err(failed())?;
        let Fork::Parent { child } = process::fork().map_err(failed())? else {
            drop(ours);
            let _ = theirs.wait_for_sync();
            process::exit_now(0)
        };
        Ok(Self { start: ScopeStart::new(child, properties), _channel: ours })
    }

    /// What [`Cgroup::create`] starts the scope with.
    pub fn scope_start(&self) -> &ScopeStart {
        &self.start
    }
}

impl Drop for Placeholder {
    fn drop(&mut self) {
        let _ = process::kill(self.start.pid, SIGKILL);
        let _ =
            rustix::process::waitpid(Pid::from_raw(self.start.pid as i32), WaitOptions::empty());
    }
}
