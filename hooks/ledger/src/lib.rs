//! Which container has which CPUs, and keeping the host in line with that.
//!
//! [`Plan::new`] checks a container's request. [`Ledger::admit`] chooses its CPUs, records a
//! [`Claim`], clears those CPUs, creates its cgroup and writes both into its [`RawSpec`].
//! [`Ledger::release`] undoes that. A [`Snapshot`] reads the claims without the lock.
//!
//! Whatever a claim changes on the host is an effect, in `effects`. A [`Hold`], a [`Waiter`] and
//! the device plugin's [`grants`] change nothing on the host, and only affect decisions. [`events`] keeps the history.

mod admission;
mod cgroup_parent;
mod claim;
mod claims;
mod copied_claim;
mod corrupt_records;
#[cfg(test)]
mod crash;
mod decision;
mod deferred;
mod demand;
pub mod detached;
mod discovery;
pub mod docker;
mod dra;
mod effects;
mod error;
pub mod events;
pub mod grants;
mod hardware;
mod hold_changes;
mod hold_name;
mod holds;
mod host;
mod host_values;
mod ledger;
mod locking;
mod moving;
pub mod names;
mod plan;
mod pod;
mod pod_request;
mod pool;
mod process_id;
mod rebuild;
mod removal;
mod resize;
mod shims;
mod snapshot;
mod spec;
mod store;
#[cfg(test)]
mod tests;
mod title;
mod update;
mod waiters;
mod waiting;
mod watcher;

pub use cgroup_parent::{CgroupLocation, ParentError};
pub use claim::{Claim, Execs, Lease, Moving, Terms};
pub use error::Error;
pub use hold_name::{HoldName, HoldTerms};
pub use holds::Hold;
pub use ledger::Ledger;
pub use plan::{ContainerRef, Plan};
pub use process_id::ProcessId;
pub use snapshot::Snapshot;
pub use spec::{RawSpec, export_cpus, parse_cpuset, quota_is_redundant};
pub use store::{CorruptRecord, Folder, Store};
pub use waiters::Waiter;
pub use watcher::watch_host;
