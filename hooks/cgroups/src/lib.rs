//! A container's cgroup on v1, hybrid and v2 hosts, under the cgroupfs or the systemd driver.
//!
//! A [`Layout`] describes the host's hierarchies, and a [`Cgroup`] is one path in all of them. Its
//! methods cover its directories and processes, its cpuset, its limits and devices, the freezer,
//! signals, OOM kills and [`stats`]. Everything here blocks.

mod cgroup;
mod cpuset;
mod devices;
mod error;
mod freezer;
mod layout;
mod limits;
mod membership;
mod oom;
mod placeholder;
mod runtime_cgroup;
mod signal;
mod split;
pub mod stats;
mod systemd;
mod tree;
mod unit_properties;

pub use cgroup::{Cgroup, Driver};
pub use cpuset::ManagersCpus;
pub use devices::DevicePolicy;
pub use error::Error;
pub use layout::{Hierarchy, Layout, Version};
pub use limits::oom_group;
pub use membership::CgroupFds;
pub use oom::{KernelLog, OomNotifier};
pub use placeholder::Placeholder;
pub use runtime_cgroup::RuntimeCgroup;
pub use split::Part;
pub use systemd::{ScopeStart, Systemd, SystemdError};

/// A scope's properties in systemd's own terms, which `berth_hooks::compat` has to offer.
#[doc(hidden)]
pub mod unit {
    pub use crate::systemd::{Property, Scope, Value};
}
