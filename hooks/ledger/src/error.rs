//! Why a container could not be placed or released.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use berth_config::request::RequestError;
use berth_config::{CgroupPath, CpuListError, CpuSet};
use berth_placement::Refusal;
use berth_sys::files::FileError;

use crate::cgroup_parent::ParentError;
use crate::store::CorruptRecord;

/// Why a container could not be placed or released.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Error {
    #[error(transparent)]
    Request(#[from] RequestError),
    #[error(transparent)]
    Parent(#[from] ParentError),
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// Of the ledger, of a cgroup or of the kernel.
    #[error(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    Cgroup(berth_cgroups::Error),
    #[error("config.json")]
    SpecSyntax(#[source] serde_json::Error),
    #[error("config.json: linux.resources.cpu.{field}")]
    SpecCpuList { field: &'static str, source: CpuListError },
    #[error("config.json: {0}")]
    Spec(String),
    #[error("cgroup {0} is in use by another container")]
    CgroupInUse(CgroupPath),
    #[error("the ledger has no record of cgroup {0}")]
    NotRecorded(CgroupPath),
    #[error("no CPUs can be reserved while ledger record {path:?} is unreadable: {problem}")]
    CorruptRecord { path: PathBuf, problem: String },
    #[error("annotation berth.isolation = \"host\" needs the setting cores.allow_host_isolation")]
    HostIsolationForbidden,
    #[error("annotation {0} needs the setting cores.allow_host_isolation")]
    Forbidden(&'static str),
    #[error("annotation {0}")]
    Contradiction(&'static str),
    #[error("annotation berth.near = {near:?}: {problem}")]
    Near { near: String, problem: &'static str },
    #[error(
        "annotation berth.exec-cpus = \"shared\": the parent cgroup has only the reserved CPUs {0}"
    )]
    NoCpusForExecs(CpuSet),
    #[error("cannot set {object}")]
    HostValue { object: String, source: FileError },
    #[error("waited {} for CPUs", humantime::format_duration(*.waited))]
    WaitTimedOut { waited: Duration, source: Refusal },
    #[error("berth.hold={name} is in use by {} and {}; one name is for one replica", users[0], users[1])]
    HoldInUse { name: String, users: [String; 2] },
    #[error("cannot reserve {wanted} CPUs: the container's berth.local/cores is {granted}")]
    AboveGrant { wanted: usize, granted: usize },
    #[error("the grant {0:?} has been lost; berth device-plugin restores it when it runs")]
    GrantLost(PathBuf),
    #[error("cannot grant {wanted} CPUs: others have been reserved meanwhile, and {left} are left")]
    NothingToGrant { wanted: usize, left: usize },
    #[error("cannot resize the container: {0}")]
    NotResizable(&'static str),
}

impl Error {
    /// Whether a well-formed request for CPUs has been refused.
    pub(crate) fn is_refusal(&self) -> bool {
        matches!(
            self,
            Self::Refused(_)
                | Self::WaitTimedOut { .. }
                | Self::HoldInUse { .. }
                | Self::CorruptRecord { .. }
                | Self::HostIsolationForbidden
                | Self::Forbidden(_)
                | Self::Near { .. }
                | Self::NoCpusForExecs(_)
                | Self::AboveGrant { .. }
                | Self::GrantLost(_)
        )
    }

    /// Whether a lock or systemd could not be had in time, so that a later attempt may succeed.
    pub fn is_unavailable(&self) -> bool {
        match self {
            Self::File(error) => error.kind() == ErrorKind::TimedOut,
            Self::Cgroup(berth_cgroups::Error::Systemd(error)) => error.is_unavailable(),
            _ => false,
        }
    }
}

/// See [`berth_sys::failpoint`].
pub(crate) fn failpoint(name: &'static str) -> Result<(), Error> {
    Ok(berth_sys::failpoint::reach(name).map_err(FileError::at("reach", Path::new(name)))?)
}

impl From<berth_cgroups::Error> for Error {
    fn from(error: berth_cgroups::Error) -> Self {
        match error {
            berth_cgroups::Error::File(error) => Self::File(error),
            other => Self::Cgroup(other),
        }
    }
}

impl From<CorruptRecord> for Error {
    fn from(CorruptRecord { path, problem }: CorruptRecord) -> Self {
        Self::CorruptRecord { path, problem }
    }
}
