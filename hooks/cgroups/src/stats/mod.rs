//! A cgroup's statistics as plain numbers. One that could not be read is `None`, never 0.
//!
//! [`Stats`] has all that containerd's metrics take, in the form of each cgroup version. [`Usage`]
//! has a few totals that mean the same on both.

mod common;
mod files;
mod usage;
pub mod v1;
pub mod v2;

pub use self::common::{Pids, Rdma, RdmaDevice};
pub use self::files::Table;
pub use self::usage::{Resource, Usage};
use crate::cgroup::Cgroup;
use crate::layout::Version;

/// The statistics of either cgroup version.
#[derive(Debug, Clone)]
#[allow(clippy::large_enum_variant, reason = "one exists at a time")]
pub enum Stats {
    /// Of a v1 or hybrid host.
    V1(v1::Stats),
    /// Of a v2 host.
    V2(v2::Stats),
}

impl Cgroup {
    /// Reads all of its statistics.
    pub fn stats(&self) -> Stats {
        match self.version() {
            Version::V1 => Stats::V1(v1::Stats::read(|controller| self.dir(controller))),
            Version::V2 => Stats::V2(v2::Stats::read(&self.cpuset_dir())),
        }
    }
}
