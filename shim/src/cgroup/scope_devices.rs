//! Keeping a container's device rules under systemd on cgroup v1.
//!
//! Whenever systemd is told anything of a scope, it writes the devices controller anew from its own
//! properties: it denies everything, and then allows one rule after another.

use anyhow::Result;
use berth_hooks::cgroup::systemd::{Property, Value};
use berth_hooks::cgroup::{Cgroup, Version};
use berth_hooks::files::{self, unless_gone};

use super::devices::Rule;
use super::{Controls, DevicePolicy};

/// Without these, systemd would allow every device. What it cannot express is left out, so that a
/// reload can only take access away.
pub(super) fn properties(policy: &DevicePolicy) -> Vec<Property> {
    let allowed = match (policy.allow_by_default, policy.exceptions.is_empty()) {
        (true, true) => return Vec::new(),
        (true, false) => DevicePolicy::new(&[]).unwrap_or_default().exceptions,
        (false, _) => policy.exceptions.clone(),
    };
    let allowed = Value::Pairs(allowed.iter().filter_map(entry).collect());
    vec![("DevicePolicy", Value::Text("strict".to_owned())), ("DeviceAllow", allowed)]
}

/// Has `tell` speak to systemd such that no process sees other rules than `policy`, then or later.
pub(super) fn keep_during(
    controls: &impl Controls,
    policy: &DevicePolicy,
    tell: impl FnOnce() -> Result<()>,
) -> Result<()> {
    if properties(policy).is_empty() {
        return tell();
    }
    let was_frozen = controls.is_frozen().unwrap_or(false);
    let frozen = if was_frozen { Ok(()) } else { controls.set_frozen(true) };
    let (told, thaws) = (tell(), !was_frozen && frozen.is_ok());
    let is_whole =
        !policy.allow_by_default && policy.exceptions.iter().all(|it| entry(it).is_some());
    let restored = match frozen {
        Err(error) if is_whole => {
            log::warn!("{error:#}");
            Ok(())
        }
        _ if is_whole => Ok(()),
        // Writing the rules can open more than they do, for a moment.
        frozen => frozen.and_then(|()| controls.restrict_devices(policy)),
    };
    told.and(restored).and(if thaws { controls.set_frozen(false) } else { Ok(()) })
}

/// Puts a container that a runtime has made back under its rules. runc opens a scope without any,
/// and when they follow, systemd moves the processes up into the slice, where all is allowed.
pub fn recapture(cgroup: &Cgroup) -> Result<()> {
    let applies = cgroup.scope().is_some() && cgroup.layout().version() == Version::V1;
    let Some(dir) = cgroup.dir("devices").filter(|_| applies) else { return Ok(()) };
    for pid in cgroup.processes()? {
        unless_gone(files::write(&dir.join("cgroup.procs"), pid))?;
    }
    Ok(())
}

fn entry(rule: &Rule) -> Option<(String, String)> {
    let kind = if rule.block { "block" } else { "char" };
    let devices = match (rule.major, rule.minor) {
        (Some(major), Some(minor)) => format!("/dev/{kind}/{major}:{minor}"),
        (Some(major), None) => format!("{kind}-{major}"),
        (None, None) => format!("{kind}-*"),
        (None, Some(_)) => return None,
    };
    Some((devices, rule.letters()))
}
