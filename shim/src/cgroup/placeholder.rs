//! Opening a scope of systemd's for a container that does not exist yet.

use anyhow::Result;
use berth_hooks::cgroup::systemd::{Opening, Property, Value};
use berth_hooks::cgroup::{Cgroup, Version};
use oci_spec::runtime::LinuxResources;
use rustix::process::{Pid, WaitOptions};

use super::DevicePolicy;
use super::devices::Rule;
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
        let unified = resources.and_then(|resources| resources.unified().as_ref());
        if unified
            .and_then(|keys| keys.get("memory.oom.group"))
            .is_some_and(|value| value.trim() == "1")
        {
            // It can be set only now, and systemd would otherwise reset the file.
            properties.push(("OOMPolicy", Value::Text("kill".to_owned())));
        }
        if cgroup.layout().version() == Version::V1 {
            // systemd removes the scope's directory from each hierarchy in which it has no business.
            let accounts =
                ["BlockIOAccounting", "CPUAccounting", "MemoryAccounting", "TasksAccounting"];
            properties.extend(accounts.map(|name| (name, Value::Bool(true))));
            properties.extend(device_properties(devices));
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

/// On v1 a reload would otherwise allow every device. What systemd cannot express is left out, so
/// that a reload can only take access away.
fn device_properties(policy: &DevicePolicy) -> Vec<Property> {
    let entry = |rule: &Rule| {
        let kind = if rule.block { "block" } else { "char" };
        let devices = match (rule.major, rule.minor) {
            (Some(major), Some(minor)) => format!("/dev/{kind}/{major}:{minor}"),
            (Some(major), None) => format!("{kind}-{major}"),
            (None, None) => format!("{kind}-*"),
            (None, Some(_)) => return None,
        };
        Some((devices, rule.letters()))
    };
    let allowed = match (policy.allow_by_default, policy.exceptions.is_empty()) {
        (true, true) => return Vec::new(),
        (true, false) => DevicePolicy::new(&[]).unwrap_or_default().exceptions,
        (false, _) => policy.exceptions.clone(),
    };
    let allowed = Value::Pairs(allowed.iter().filter_map(entry).collect());
    vec![("DevicePolicy", Value::Text("strict".to_owned())), ("DeviceAllow", allowed)]
}
