//! An OCI spec in, confined processes out.
//!
//! An [`Engine`] creates a container's init and its execs, once the container has its CPUs and its
//! root filesystem. The native engine does that itself, and the delegate runs runc or crun.
//! [`select`] chooses one for a [`spec`], and the [`Record`] in the [`Bundle`] keeps the choice.
//!
//! Everything here blocks, and much of it forks or changes the calling process. Call it only from a
//! process that has one thread and exists for one job.

mod bundle;
mod container;
mod delegate;
mod error;
mod exec_affinity;
mod hooks;
mod idmap;
mod ids;
mod interface;
mod native;
mod options;
mod record;
mod runtime_binary;
mod select;
pub mod snapshot;
pub mod spec;
mod validate;

pub use bundle::Bundle;
pub use container::Container;
pub use error::{Error, ErrorKind};
pub use ids::chown_pipes;
pub use interface::{CreatedProcess, Engine, InitProcess, ReconcileCpuset, StdioFds};
pub use native::kernel_is_too_old;
pub use options::{Checkpoint, RuncOptions};
pub use record::{MemoryLimits, Record};
pub use runtime_binary::installed_runtime;
pub use select::{features, of, select};
