//! Where a container lives: its cgroup and its CPUs.
//!
//! [`admit`] is the whole path, from an OCI spec to an injected spec and an empty cgroup that
//! already has its cpuset. [`placement`] decides, [`Node`] acts, and the [`ledger`] remembers.

mod admission;
pub mod cgroup;
mod creator;
mod error;
pub mod files;
pub mod ledger;
mod node;
mod parent;
pub mod placement;
mod spec;
mod topology;

pub use admission::{Admitted, Applicant, Plan, admit, plan, repin};
pub use creator::start_time;
pub use error::Error;
pub use node::Node;
pub use parent::{Location, ParentError};
pub use spec::{RawSpec, export_cpus, quota_is_redundant};
pub use topology::Topology;
