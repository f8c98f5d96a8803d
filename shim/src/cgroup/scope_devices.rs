//! Keeping a container's device rules under systemd on cgroup v1.
//!
//! Whenever systemd is told anything of a scope, it writes the devices controller anew from its own
//! properties: it denies everything, and then allows one rule after another.

use anyhow::Result;
use berth_hooks::cgroup::systemd::{Property, Value};
use berth_hooks::cgroup::{Cgroup, Version};
use berth_hooks::files::{self, unless_gone};

use super::devices::Rule;
use super::{DevicePolicy, controls};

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

/// Makes a `change` of limits such that no process sees other rules than `policy`, then or later.
pub fn keep_during(
    cgroup: &Cgroup,
    policy: &DevicePolicy,
    change: impl FnOnce() -> Result<()>,
) -> Result<()> {
    if !applies(cgroup) || properties(policy).is_empty() {
        return change();
    }
    let controls = controls(cgroup);
    let froze = !controls.is_frozen().unwrap_or(false)
        && controls.set_frozen(true).inspect_err(|error| log::warn!("{error:#}")).is_ok();
    let changed = change();
    let is_whole =
        !policy.allow_by_default && policy.exceptions.iter().all(|it| entry(it).is_some());
    let restored = if is_whole { Ok(()) } else { controls.restrict_devices(policy) };
    changed.and(restored).and(if froze { controls.set_frozen(false) } else { Ok(()) })
}

/// Puts a container that a runtime has made back under its rules. runc opens a scope without any,
/// and when they follow, systemd moves the processes up into the slice, where all is allowed.
pub fn recapture(cgroup: &Cgroup) -> Result<()> {
    let Some(dir) = cgroup.dir("devices").filter(|_| applies(cgroup)) else { return Ok(()) };
    for pid in cgroup.processes()? {
        unless_gone(files::write(&dir.join("cgroup.procs"), pid))?;
    }
    Ok(())
}

fn applies(cgroup: &Cgroup) -> bool {
    cgroup.scope().is_some() && cgroup.layout().version() == Version::V1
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
