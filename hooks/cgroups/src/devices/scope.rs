//! Keeping a container's device rules under systemd on cgroup v1.
//!
//! Whenever any property of a scope is set, systemd rewrites the devices controller from its own
//! properties: it denies everything, and then allows one rule after another.

use berth_sys::describe;
use berth_sys::files::{self, unless_gone};

use super::policy::{DevicePolicy, Rule};
use crate::cgroup::Cgroup;
use crate::error::Error;
use crate::layout::Version;
use crate::systemd::{Property, Value};

/// Without these, systemd would allow every device. What it cannot express is left out, so that a
/// reload can only take access away.
pub fn properties(policy: &DevicePolicy) -> Vec<Property> {
    let allowed = match (policy.allow_by_default, policy.exceptions.is_empty()) {
        (true, true) => return Vec::new(),
        (true, false) => DevicePolicy::new(&[]).unwrap_or_default().exceptions,
        (false, _) => policy.exceptions.clone(),
    };
    let allowed = Value::Pairs(allowed.iter().filter_map(device_allow).collect());
    vec![("DevicePolicy", Value::Text("strict".to_owned())), ("DeviceAllow", allowed)]
}

/// Runs `set_properties` with the container frozen, and restores `policy` afterwards, so that no
/// process sees other rules than those.
pub fn preserve_rules(
    cgroup: &Cgroup,
    policy: &DevicePolicy,
    set_properties: impl FnOnce() -> Result<(), Error>,
) -> Result<(), Error> {
    if cgroup.version() == Version::V2 || properties(policy).is_empty() {
        return set_properties();
    }
    let was_frozen = cgroup.is_frozen();
    let frozen = if was_frozen { Ok(()) } else { cgroup.freeze() };
    let must_thaw = !was_frozen && frozen.is_ok();
    let set = set_properties();
    let systemd_has_all_rules =
        !policy.allow_by_default && policy.exceptions.iter().all(|it| device_allow(it).is_some());
    let restored = match frozen {
        Err(error) if systemd_has_all_rules => {
            log::warn!("{}", describe(&error));
            Ok(())
        }
        _ if systemd_has_all_rules => Ok(()),
        // While the rules are being written, they can allow more than they do in the end.
        frozen => frozen.and_then(|()| cgroup.restrict_devices(policy)),
    };
    set.and(restored).and(if must_thaw { cgroup.thaw() } else { Ok(()) })
}

impl Cgroup {
    /// Moves the processes of a scope that an OCI runtime has created back into its v1 devices
    /// cgroup. runc starts a scope without device rules. When it then sets them, systemd moves the
    /// processes up into the slice, where every device is allowed.
    pub fn rejoin_devices_cgroup(&self) -> Result<(), Error> {
        let applies = self.is_scope() && self.version() == Version::V1;
        let Some(dir) = self.dir("devices").filter(|_| applies) else { return Ok(()) };
        for pid in self.processes()? {
            unless_gone(files::write(&dir.join("cgroup.procs"), pid))?;
        }
        Ok(())
    }
}

/// A rule as an entry of `DeviceAllow`, if systemd can express it.
fn device_allow(rule: &Rule) -> Option<(String, String)> {
    let kind = if rule.block { "block" } else { "char" };
    let devices = match (rule.major, rule.minor) {
        (Some(major), Some(minor)) => format!("/dev/{kind}/{major}:{minor}"),
        (Some(major), None) => format!("{kind}-{major}"),
        (None, None) => format!("{kind}-*"),
        (None, Some(_)) => return None,
    };
    Some((devices, rule.letters()))
}
