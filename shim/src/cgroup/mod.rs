//! Limits, freezing, signals and statistics of a container's cgroup, the same on v1 and v2.
//! Its directories and its cpuset are the business of `berth_hooks::cgroup`.

mod devices;
mod figures;
mod kernel_log;
mod placeholder;
pub mod scope_devices;
mod signal;
mod systemd;
mod v1;
mod v2;

use std::fs::File;
use std::time::Duration;

use anyhow::Result;
use berth_hooks::cgroup::{Cgroup, Version};
use containerd_shim_protos::protobuf::well_known_types::any::Any;
use oci_spec::runtime::{LinuxMemory, LinuxResources};
use tokio::io::Interest;

pub use self::devices::DevicePolicy;
pub use self::figures::{Files, field};
pub use self::kernel_log::KernelLog;
pub use self::placeholder::Placeholder;
pub use self::signal::{empty, kill_session, signal_all};
use crate::fault::{Fault, Kind};

/// How long the processes of a cgroup may take to stop.
const FREEZE_TIMEOUT: Duration = Duration::from_secs(10);

/// What each cgroup version does in its own way.
pub trait Controls {
    /// Refuses what is known to be wrong before anything has been changed, and warns of what this
    /// cgroup version cannot express and runc ignores.
    fn check(&self, resources: &LinuxResources) -> Result<(), Fault>;

    /// Sets the limits that checked `resources` name, and leaves the others. `cpu.cpus` is not its
    /// to set, and the `devices` stay as they are. A limit that this host cannot enforce is an error.
    fn apply(&self, resources: &LinuxResources, devices: &DevicePolicy) -> Result<()>;

    /// [`apply`](Self::apply) to a running container. After a failure its limits are as they were,
    /// but for those that are set for one device.
    fn update(&self, resources: &LinuxResources, devices: &DevicePolicy) -> Result<()>;

    /// The length of a CFS bandwidth period, in microseconds.
    fn cpu_period(&self) -> Option<u64>;

    /// Restricts a new cgroup's devices.
    fn restrict_devices(&self, policy: &DevicePolicy) -> Result<()>;

    /// Returns when every process has stopped or has been let go. Blocks.
    fn set_frozen(&self, frozen: bool) -> Result<()>;

    /// Whether it has been told to freeze.
    fn is_frozen(&self) -> Result<bool>;

    /// The metrics message that engines expect from this cgroup version.
    fn stats(&self) -> Result<Any>;

    /// How many of its processes the OOM killer has taken, if the kernel counts them.
    fn oom_kills(&self) -> Option<u64>;

    /// A file that becomes ready when [`oom_kills`](Self::oom_kills) may be about to grow.
    fn oom_alarm(&self) -> Result<Alarm>;
}

/// The controls of `cgroup` on this host.
pub fn controls(cgroup: &Cgroup) -> Box<dyn Controls> {
    let journal = systemd::Journal::new(cgroup);
    match (cgroup.layout().version(), cgroup.unified_dir()) {
        (Version::V2, Some(dir)) => Box::new(v2::V2 { dir, journal }),
        _ => Box::new(v1::V1 { cgroup: cgroup.clone(), journal }),
    }
}

/// An eventfd on v1, and `memory.events` itself on v2. Neither takes an inotify instance.
pub struct Alarm {
    file: File,
    interest: Interest,
}

impl Alarm {
    /// Returns when the alarm has gone off, and rearms it.
    pub async fn rung(&self) -> std::io::Result<()> {
        crate::ready::ready(&self.file, self.interest).await?;
        let mut buffer = [0; 256];
        if self.interest == Interest::PRIORITY {
            rustix::io::pread(&self.file, &mut buffer, 0)?;
        } else {
            rustix::io::read(&self.file, &mut buffer)?;
        }
        Ok(())
    }
}

/// What `resources` say of `memory.oom.group`.
pub fn kills_as_group(resources: &LinuxResources) -> Option<bool> {
    Some(resources.unified().as_ref()?.get("memory.oom.group")?.trim() == "1")
}

/// In a spec, as in the engines that write one, a limit of 0 is a limit that was not set.
fn given<T: Default + PartialEq>(value: Option<T>) -> Option<T> {
    value.filter(|value| *value != T::default())
}

/// A limit in the spelling that both versions' `pids` and v2's other files share.
fn or_max(limit: i64) -> String {
    if limit < 0 { "max".to_owned() } else { limit.to_string() }
}

/// Checks all that both versions make part of a file's name or of a line.
fn check_names(resources: &LinuxResources) -> Result<(), Fault> {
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
        Some((field, text)) => Err(Kind::InvalidArgument
            .because(format_args!("{field} {} is not valid", berth_config::Quoted::new(text)))),
        None => Ok(()),
    }
}

/// Whether `resources` have a leaf weight, which Linux 5.0 removed.
fn has_leaf_weight(resources: &LinuxResources) -> bool {
    resources.block_io().iter().any(|io| {
        let devices = io.weight_device().iter().flatten().map(|device| device.leaf_weight());
        devices.chain([io.leaf_weight()]).any(|weight| weight > Some(0))
    })
}

/// Honours `checkBeforeUpdate`.
fn check_usage(memory: &LinuxMemory, usage: impl FnOnce() -> Option<u64>) -> Result<()> {
    if memory.check_before_update() == Some(true)
        && let Some(limit @ 1..) = memory.limit()
        && let Some(usage) = usage()
    {
        anyhow::ensure!(usage < limit as u64, "memory limit {limit} is below the usage, {usage}");
    }
    Ok(())
}

/// Both versions have the same `rdma.max`.
fn apply_rdma(resources: &LinuxResources, write: impl Fn(String) -> Result<()>) -> Result<()> {
    for (device, limits) in resources.rdma().iter().flatten() {
        let mut line = device.clone();
        line.extend(limits.hca_handles().map(|count| format!(" hca_handle={count}")));
        line.extend(limits.hca_objects().map(|count| format!(" hca_object={count}")));
        write(line)?;
    }
    Ok(())
}
