//! What the limits of cgroup v1 and v2 have in common.

use oci_spec::runtime::{LinuxMemory, LinuxResources};

use super::writer::Writer;
use crate::error::Error;

/// In a spec, a limit of 0 is a limit that was not set: it is what Go writes for an absent number.
pub fn given<T: Default + PartialEq>(value: Option<T>) -> Option<T> {
    value.filter(|value| *value != T::default())
}

/// A limit in the spelling that both versions' `pids` and v2's other files share.
pub fn or_max(limit: i64) -> String {
    if limit < 0 { "max".to_owned() } else { limit.to_string() }
}

/// Checks every name in `resources` that becomes part of a file's name or of a line.
pub fn check_names(resources: &LinuxResources) -> Result<(), Error> {
    let sizes = resources.hugepage_limits().iter().flatten();
    let sizes = sizes.map(|limit| ("huge page size", limit.page_size()));
    let devices = resources.rdma().iter().flatten().map(|(name, _)| ("rdma device", name));
    let priorities = resources.network().iter().flat_map(|it| it.priorities()).flatten();
    let interfaces = priorities.map(|entry| ("network interface", entry.name()));
    let keys = resources.unified().iter().flatten();
    let keys = keys.map(|(key, _)| ("linux.resources.unified key", key));
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    let mut names = sizes.chain(devices).chain(interfaces).chain(keys);
    match names.find(|(_, text)| text.is_empty() || !text.chars().all(is_plain)) {
        Some((field, text)) => Err(Error::InvalidResources(format!(
            "{field} {} is not valid",
            berth_config::Quoted::new(text)
        ))),
        None => Ok(()),
    }
}

/// Whether `resources` have a leaf weight, which Linux 5.0 removed.
pub fn has_leaf_weight(resources: &LinuxResources) -> bool {
    resources.block_io().iter().any(|io| {
        let devices = io.weight_device().iter().flatten().map(|device| device.leaf_weight());
        devices.chain([io.leaf_weight()]).any(|weight| weight > Some(0))
    })
}

/// Honours `checkBeforeUpdate`.
pub fn check_usage(memory: &LinuxMemory, usage: impl FnOnce() -> Option<u64>) -> Result<(), Error> {
    if memory.check_before_update() == Some(true)
        && let Some(limit @ 1..) = memory.limit()
        && let Some(usage) = usage().filter(|&usage| usage >= limit as u64)
    {
        return Err(Error::LimitBelowUsage { limit, usage });
    }
    Ok(())
}

/// Both versions have the same `rdma.max`.
pub fn apply_rdma(writer: &Writer<'_>, resources: &LinuxResources) -> Result<(), Error> {
    for (device, limits) in resources.rdma().iter().flatten() {
        let mut line = device.clone();
        line.extend(limits.hca_handles().map(|count| format!(" hca_handle={count}")));
        line.extend(limits.hca_objects().map(|count| format!(" hca_object={count}")));
        writer.write("rdma.max", line)?;
    }
    Ok(())
}
