//! Opening a scope of systemd's for a container that does not exist yet.

use anyhow::Result;
use berth_hooks::cgroup::systemd::{Opening, Value};
use berth_hooks::cgroup::{Cgroup, Version};
use oci_spec::runtime::LinuxResources;
use rustix::process::{Pid, WaitOptions};

use super::{DevicePolicy, kills_as_group, scope_devices};
use crate::channel::Channel;
use crate::sys::{self, Side};

/// A process that does nothing, with which a scope is opened before init exists. It is not the
/// worker, whose hooks and memory would then count against the container.
pub struct Placeholder {
    pub opening: Opening,
    _lifeline: Channel,
}

impl Placeholder {
    pub fn fork(
        cgroup: &Cgroup,
        resources: Option<&LinuxResources>,
        devices: &DevicePolicy,
    ) -> Result<Self> {
        let mut properties = Vec::new();
        if resources.and_then(kills_as_group) == Some(true) {
            // It can be set only now, and systemd would otherwise reset the file.
            properties.push(("OOMPolicy", Value::Text("kill".to_owned())));
        }
        if cgroup.layout().version() == Version::V1 {
            // systemd removes the scope's directory from each hierarchy in which it has no business.
            let accounts =
                ["BlockIOAccounting", "CPUAccounting", "MemoryAccounting", "TasksAccounting"];
            properties.extend(accounts.map(|name| (name, Value::Bool(true))));
            properties.extend(scope_devices::properties(devices));
        }
        let (lifeline, theirs) = Channel::pair()?;
        let Side::Parent { child } = sys::fork()? else {
            drop(lifeline);
            let _ = theirs.await_go();
            sys::exit_now(0)
        };
        Ok(Self { opening: Opening { pid: child, properties }, _lifeline: lifeline })
    }
}

impl Drop for Placeholder {
    fn drop(&mut self) {
        let _ = sys::kill(self.opening.pid, sys::SIGKILL);
        let _ =
            rustix::process::waitpid(Pid::from_raw(self.opening.pid as i32), WaitOptions::empty());
    }
}
