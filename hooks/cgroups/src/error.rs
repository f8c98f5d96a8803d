//! Why an operation on a cgroup failed.

use std::io;
use std::time::Duration;

use berth_config::CgroupPath;
use berth_sys::files::FileError;

use crate::systemd::SystemdError;

/// Why an operation on a cgroup failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Error {
    #[error(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    Systemd(#[from] SystemdError),
    #[error("{action}")]
    Os { action: String, source: io::Error },
    /// The spec's `linux.resources` are refused, before anything has been changed.
    #[error("{0}")]
    InvalidResources(String),
    #[error("set {file}: the host has no {controller} cgroup")]
    NoController { file: String, controller: String },
    #[error("the cpuset controller is not available in cgroup {0}")]
    NoCpuset(CgroupPath),
    #[error("cannot take the CPUs from the host for berth.isolation=host: {0}")]
    NoPartition(String),
    #[error("cannot take the CPUs from the host for berth.isolation=host")]
    PartitionRefused(#[source] FileError),
    #[error("memory limit {limit} is below the usage, {usage}")]
    LimitBelowUsage { limit: i64, usage: u64 },
    #[error("cgroup {0} does not exist")]
    NotFound(CgroupPath),
    #[error("cgroup {0} is frozen")]
    Frozen(CgroupPath),
    #[error("init has left the container's cgroup")]
    InitLeft,
    #[error("cgroup {cgroup} did not freeze within {timeout:?}")]
    FreezeTimeout { cgroup: CgroupPath, timeout: Duration },
    #[error("process {pid} in {cgroup} outlives SIGKILL")]
    SurvivedKill { cgroup: CgroupPath, pid: u32 },
    #[error("cgroup {0} stays populated after SIGKILL")]
    StillPopulated(CgroupPath),
}

impl Error {
    /// For `map_err`: says that `action` failed.
    pub(crate) fn os<E: Into<io::Error>>(action: impl Into<String>) -> impl FnOnce(E) -> Self {
        move |error| Self::Os { action: action.into(), source: error.into() }
    }
}
