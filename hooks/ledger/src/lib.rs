//! Which container has which CPUs, and keeping the host in line with that.
//!
//! [`Plan::new`] checks a container's request. [`Ledger::admit`] chooses its CPUs, records a
//! [`Claim`], clears those CPUs, creates its cgroup and writes both into its [`RawSpec`].
//! [`Ledger::release`] undoes that. A [`Snapshot`] reads the claims without the lock.
//!
//! Whatever a claim changes on the host is an effect, in `effects`.

mod admission;
mod cgroup_parent;
mod claim;
mod claims;
mod corrupt_records;
#[cfg(test)]
mod crash;
mod decision;
mod deferred;
mod discovery;
mod effects;
mod error;
mod host;
mod ledger;
mod locking;
mod plan;
mod pool;
mod process_id;
mod rebuild;
mod removal;
mod shims;
mod snapshot;
mod spec;
mod store;
#[cfg(test)]
mod tests;
mod update;

pub use cgroup_parent::{CgroupLocation, ParentError};
pub use claim::{Claim, Lease, Terms};
pub use error::Error;
pub use ledger::Ledger;
pub use plan::{ContainerRef, Plan};
pub use process_id::ProcessId;
pub use snapshot::Snapshot;
pub use spec::{RawSpec, export_cpus, parse_cpuset, quota_is_redundant};
pub use store::{CorruptRecord, Folder, Store};
