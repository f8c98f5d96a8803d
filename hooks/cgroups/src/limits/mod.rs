//! A spec's `linux.resources` as a cgroup's limits. `v1` and `v2` each translate them to files.

mod common;
mod v1;
mod v2;
mod writer;

use oci_spec::runtime::LinuxResources;

use self::writer::Writer;
use crate::cgroup::Cgroup;
use crate::devices::{self, DevicePolicy};
use crate::error::Error;
use crate::layout::Version;
use crate::systemd::Systemd;

impl Cgroup {
    /// Refuses `resources` that are known to be wrong, and warns of those that this cgroup version
    /// cannot express and runc ignores. It changes nothing.
    pub fn check_limits(&self, resources: &LinuxResources) -> Result<(), Error> {
        match self.version() {
            Version::V1 => v1::check(resources),
            Version::V2 => v2::check(resources),
        }
    }

    /// Sets the limits that checked `resources` name, and leaves the others. It does not set
    /// `cpu.cpus`, and keeps the container's `devices` as they are. A limit that this host cannot
    /// enforce is an error.
    pub fn set_limits(
        &self,
        resources: &LinuxResources,
        devices: &DevicePolicy,
    ) -> Result<(), Error> {
        let writer = Writer::new(self);
        write(&writer, resources).and(update_scope(&writer, devices))
    }

    /// [`set_limits`](Self::set_limits) for a running container. After a failure its limits are as
    /// they were, except those that are set per device.
    pub fn update_limits(
        &self,
        resources: &LinuxResources,
        devices: &DevicePolicy,
    ) -> Result<(), Error> {
        let writer = Writer::new(self);
        writer.all_or_nothing(|| {
            write(&writer, resources).and_then(|()| update_scope(&writer, devices))
        })
    }

    /// The length of a CFS bandwidth period, in microseconds.
    pub fn cpu_period(&self) -> Option<u64> {
        Writer::new(self).bandwidth().map(|(_, period)| period)
    }

    /// How many CPUs' time its CFS quota allows, if it has one.
    pub fn cpu_limit(&self) -> Option<f64> {
        let (quota, period) = Writer::new(self).bandwidth()?;
        (quota > 0).then(|| quota as f64 / period as f64)
    }

    /// Its `cpu.shares` on v1, or its `cpu.weight` on v2.
    pub fn cpu_weight(&self) -> Option<u64> {
        Writer::new(self).number(match self.version() {
            Version::V1 => "cpu.shares",
            Version::V2 => "cpu.weight",
        })
    }
}

/// What `resources` say of `memory.oom.group`.
pub fn oom_group(resources: &LinuxResources) -> Option<bool> {
    Some(resources.unified().as_ref()?.get("memory.oom.group")?.trim() == "1")
}

fn write(writer: &Writer<'_>, resources: &LinuxResources) -> Result<(), Error> {
    match writer.cgroup.version() {
        Version::V1 => v1::apply(writer, resources),
        Version::V2 => v2::apply(writer, resources),
    }
}

/// Under the systemd driver, sets the properties that match what has been written.
fn update_scope(writer: &Writer<'_>, devices: &DevicePolicy) -> Result<(), Error> {
    let cgroup = writer.cgroup;
    let properties = if cgroup.is_scope() { writer.properties() } else { Vec::new() };
    if properties.is_empty() {
        return Ok(());
    }
    let set = || cgroup.set_properties(&mut Systemd::default(), &properties);
    devices::scope::preserve_rules(cgroup, devices, set)
}
