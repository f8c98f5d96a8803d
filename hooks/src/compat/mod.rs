//! The API of commit 4b80264, which the crate root re-exports. berth itself does not use it.
//!
//! Items that have the same shape today are re-exported under their old names. One that needs
//! another field or variant must first be frozen here. The deprecated types are frozen: they never
//! change, and they work by calling their counterparts in `berth-ledger`, `berth-cgroups` and
//! `berth-placement`.
//!
//! An error that has no variant in a frozen type becomes the most general one, and keeps its
//! message: see [`Error`], [`placement::Refusal`] and [`cgroup::systemd::BusError`].

#![allow(deprecated)]
#![allow(missing_docs, reason = "documented on the current items, which the deprecations name")]

mod admission;
pub mod cgroup;
mod error;
pub mod ledger;
mod node;
pub mod placement;
mod record;
mod refusal;
mod spec;

pub use berth_ledger::{export_cpus, parse_cpuset, quota_is_redundant};
pub use berth_placement::{Locality, Topology};
pub use berth_sys::{ProcStat as Stat, start_time};

pub use self::admission::{Admitted, admit, reassign, repin, takes_mems};
pub use self::error::{Error, ParentError};
pub use self::node::{Node, Survey};
pub use self::spec::{Applicant, Location, Plan, RawSpec, plan};
pub use crate::program::main as hook_main;

/// The CPU affinity of threads.
pub mod affinity {
    pub use berth_sys::affinity::{expect, get, reset, set, set_all};
}

/// Small files of the kernel and of berth, with errors that name them.
pub mod files {
    pub use berth_sys::files::{
        FileError, lock, parse, private_dir, read, read_bounded, remove, replace, unless_gone,
        write,
    };
}

/// Messages on standard error.
pub mod messages {
    pub use berth_sys::logger::init_for_command as to_stderr;

    pub use super::error::chain;
}
