//! Applying a device policy to a cgroup.

use std::fs::File;
use std::os::fd::AsFd;

use berth_sys::bpf::attach_device_filter;
use berth_sys::files::{self, FileError};

use super::bpf;
use super::policy::DevicePolicy;
use crate::cgroup::Cgroup;
use crate::error::Error;
use crate::layout::Version;

impl Cgroup {
    /// Restricts a new cgroup's devices.
    pub fn restrict_devices(&self, policy: &DevicePolicy) -> Result<(), Error> {
        match self.version() {
            Version::V1 => write_rules(self, policy),
            Version::V2 if policy.allow_by_default && policy.exceptions.is_empty() => Ok(()),
            Version::V2 => Ok(attach_filter(self, policy)?),
        }
    }
}

/// See Documentation/admin-guide/cgroup-v1/devices.rst.
fn write_rules(cgroup: &Cgroup, policy: &DevicePolicy) -> Result<(), Error> {
    let (default, exceptions) = match policy.allow_by_default {
        true => ("devices.allow", "devices.deny"),
        false => ("devices.deny", "devices.allow"),
    };
    files::write(&cgroup.file(default)?, "a")?;
    Ok(files::write_each(&cgroup.file(exceptions)?, &policy.exceptions)?)
}

fn attach_filter(cgroup: &Cgroup, policy: &DevicePolicy) -> Result<(), FileError> {
    let path = cgroup.cpuset_dir();
    let dir = File::open(&path).map_err(FileError::at("open", &path))?;
    attach_device_filter(dir.as_fd(), &bpf::compile(policy))
        .map_err(FileError::at("attach the device filter to", &path))
}
