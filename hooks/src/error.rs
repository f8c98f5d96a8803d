//! Why a container could not be placed.

use std::path::PathBuf;

use berth_config::{CgroupPath, RequestError};

use crate::files::FileError;
use crate::ledger::Corrupt;
use crate::parent::ParentError;
use crate::placement::Refusal;

/// Why a container could not be placed or released.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Error {
    #[error(transparent)]
    Request(#[from] RequestError),
    #[error(transparent)]
    Parent(#[from] ParentError),
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    Systemd(#[from] crate::cgroup::systemd::BusError),
    #[error("config.json: {0}")]
    Spec(String),
    #[error("cgroup {0} is in use by another container")]
    CgroupInUse(CgroupPath),
    #[error("the ledger has no record of cgroup {0}")]
    NotRecorded(CgroupPath),
    #[error("no CPUs can be reserved while ledger record {path:?} is unreadable: {problem}")]
    CorruptRecord { path: PathBuf, problem: String },
    #[error("the cpuset controller is not available in cgroup {0}")]
    NoCpuset(CgroupPath),
    #[error("annotation berth.isolation = \"host\" needs the setting cores.allow_host_isolation")]
    HostIsolationForbidden,
    #[error("cannot take the CPUs from the host for berth.isolation=host: {0}")]
    NoPartition(String),
}

impl From<Corrupt> for Error {
    fn from(Corrupt { path, problem }: Corrupt) -> Self {
        Self::CorruptRecord { path, problem }
    }
}
