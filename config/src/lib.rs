//! Parses and validates berth's configuration.
//!
//! - [`settings`]: the operator's TOML file, which applies to the whole host.
//! - [`request`]: the `berth.*` annotations of one container.
//! - At the root, the values that both use: [`CpuSet`], [`Size`] and [`CgroupPath`].
//!
//! [`compat`] keeps programs written against commit 4b80264 working.

mod cgroup_path;
pub mod compat;
mod cpu_set;
mod deserialize;
mod kernel_list;
mod keyword;
mod logs;
pub mod names;
mod placement_options;
pub mod request;
pub mod settings;
mod size;
mod text;

pub use cgroup_path::{CgroupPath, CgroupPathError};
#[doc(no_inline)]
pub use compat::*;
pub use cpu_set::{CpuListError, CpuSet};
pub use size::{Size, SizeError};
pub use text::{Quoted, is_unprintable, plain};

/// The size of the largest `config.json` that berth reads.
pub const MAX_SPEC_BYTES: u64 = 16 << 20;
