//! Where a container lives: its cgroup and its CPUs.
//!
//! [`admit`] is the whole path, from an OCI spec to an injected spec and an empty cgroup that
//! already has its cpuset. [`placement`] decides, [`Node`] acts, and the [`ledger`] remembers.
//! [`hook_main`] does the same for engines other than containerd.

mod admission;
#[allow(unsafe_code)]
pub mod affinity;
pub mod cgroup;
mod claim;
mod creator;
mod error;
pub mod files;
#[cfg(test)]
#[path = "../../config/src/fuzz.rs"]
mod fuzz;
mod hook;
pub mod ledger;
mod locality;
pub mod messages;
mod node;
mod parent;
pub mod placement;
mod spec;
mod stat;
mod termless;
mod topology;
mod update;

pub use admission::{Admitted, Applicant, Plan, admit, plan};
pub use creator::start_time;
pub use error::Error;
pub use hook::main as hook_main;
pub use locality::Locality;
pub use node::{Node, Survey};
pub use parent::{Location, ParentError};
pub use spec::{RawSpec, export_cpus, parse_cpuset, quota_is_redundant};
pub use stat::Stat;
pub use topology::Topology;
pub use update::{reassign, repin, takes_mems};
