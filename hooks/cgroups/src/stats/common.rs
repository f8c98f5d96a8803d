//! The statistics that have the same files on cgroup v1 and v2.

use super::files::{Files, field};

/// The pids controller.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Pids {
    /// `pids.current`.
    pub current: Option<u64>,
    /// `pids.max`; the largest number for no limit.
    pub max: Option<u64>,
}

/// The rdma controller.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Rdma {
    /// `rdma.current`.
    pub current: Vec<RdmaDevice>,
    /// `rdma.max`; the largest number for no limit.
    pub max: Vec<RdmaDevice>,
}

/// One line of an rdma file.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct RdmaDevice {
    /// The device.
    pub name: String,
    /// `hca_handle`.
    pub handles: u32,
    /// `hca_object`.
    pub objects: u32,
}

pub fn pids(files: &Files) -> Pids {
    Pids { current: files.number("pids.current"), max: files.number("pids.max") }
}

pub fn rdma(files: &Files) -> Rdma {
    let devices =
        |file| files.text(file).unwrap_or_default().lines().filter_map(rdma_device).collect();
    Rdma { current: devices("rdma.current"), max: devices("rdma.max") }
}

fn rdma_device(line: &str) -> Option<RdmaDevice> {
    let count = |name| match field::<String>(line, name)?.as_str() {
        "max" => Some(u32::MAX),
        text => text.parse().ok(),
    };
    let name = line.split(' ').next()?.to_owned();
    Some(RdmaDevice { name, handles: count("hca_handle")?, objects: count("hca_object")? })
}
