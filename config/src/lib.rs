//! Text in, checked values out: berth's settings, a container's request, and the
//! CPU lists, sizes and cgroup paths that both are written in.

mod cgroup_path;
mod cpus;
#[cfg(test)]
mod fuzz;
mod kernel_list;
mod logs;
mod meta;
mod request;
mod settings;
mod shape;
mod size;
mod text;

pub use cgroup_path::{CgroupPath, CgroupPathError};
pub use cpus::{CpuListError, CpuSet};
pub use logs::{LogFormat, LogTo, Logs, WhenFull};
pub use request::{ExecCpus, ExecOom, Request, RequestError, Reservation, Scope};
pub use settings::{Cgroups, Cores, Engine, Settings, SettingsError, Source};
pub use shape::{Isolation, Numa, Smt};
pub use size::{Size, SizeError};
pub use text::{Quoted, is_unprintable, plain};
