//! The frozen errors, and the conversions to them.

use std::io;
use std::path::{Path, PathBuf};

use berth_cgroups::SystemdError;
use berth_config::{CgroupPath, CgroupPathError, Quoted, RequestError};
use berth_sys::files::FileError;

use super::refusal::Refusal;

/// An error that has no variant here is a `File` error, and the [`io::Error`] in that wraps it.
#[deprecated(note = "use berth_ledger::Error or berth_cgroups::Error")]
#[derive(Debug, thiserror::Error)]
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
    Systemd(#[from] BusError),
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

#[deprecated(note = "use berth_ledger::ParentError")]
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ParentError {
    #[error(transparent)]
    Path(#[from] CgroupPathError),
    #[error("annotation berth.cgroup-parent = \"{0}\" is not under any of cgroups.allowed_parents")]
    NotAllowed(CgroupPath),
    #[error("annotation berth.cgroup-parent would take {0} out of its limits")]
    WouldEscape(&'static str),
    #[error("the container's cgroup cannot be the root of the hierarchy")]
    Root,
    #[error("{0} is not a valid name for a systemd {1}")]
    UnitName(Quoted, &'static str),
}

/// An error that has no variant here is an `Io` error that wraps it.
#[deprecated(note = "use berth_cgroups::SystemdError")]
#[derive(Debug, thiserror::Error)]
pub enum BusError {
    #[error("the cgroupsPath is for the systemd driver: connect to /run/systemd/private")]
    Connect(#[source] io::Error),
    #[error("talk to systemd")]
    Io(#[from] io::Error),
    #[error("systemd refused {method}: {reason}")]
    Refused { method: &'static str, name: String, reason: String },
    #[error("systemd's job for {method} ended as {result:?}")]
    Job { method: &'static str, result: String },
}

/// An error with all of its causes.
#[deprecated(note = "use berth_sys::describe, which spells a system error as Go does")]
pub fn chain(error: &(dyn std::error::Error + 'static)) -> String {
    Vec::from_iter(anyhow::Chain::new(error).map(ToString::to_string)).join(": ")
}

impl Error {
    fn unknown(crate_name: &str, error: impl std::error::Error + Send + Sync + 'static) -> Self {
        Self::File(FileError::at("call", Path::new(crate_name))(io::Error::other(error)))
    }
}

impl From<berth_ledger::Error> for Error {
    fn from(current: berth_ledger::Error) -> Self {
        use berth_ledger::{Error as Current, ParentError as Parent};
        match current {
            Current::Request(error) => Self::Request(error.into()),
            Current::Parent(Parent::Path(error)) => ParentError::Path(error).into(),
            Current::Parent(Parent::NotAllowed(path)) => ParentError::NotAllowed(path).into(),
            Current::Parent(Parent::WouldEscape(what)) => ParentError::WouldEscape(what).into(),
            Current::Parent(Parent::Root) => ParentError::Root.into(),
            Current::Parent(Parent::UnitName(name, kind)) => {
                ParentError::UnitName(name, kind).into()
            }
            Current::Refused(refusal) => Self::Refused(Refusal::from_current(refusal)),
            Current::File(error) => Self::File(error),
            Current::Cgroup(error) => error.into(),
            Current::SpecSyntax(error) => Self::Spec(error.to_string()),
            Current::SpecCpuList { field, source } => {
                Self::Spec(format!("linux.resources.cpu.{field}: {source}"))
            }
            Current::Spec(problem) => Self::Spec(problem),
            Current::CgroupInUse(cgroup) => Self::CgroupInUse(cgroup),
            Current::NotRecorded(cgroup) => Self::NotRecorded(cgroup),
            Current::CorruptRecord { path, problem } => Self::CorruptRecord { path, problem },
            Current::HostIsolationForbidden => Self::HostIsolationForbidden,
            other => Self::unknown("berth-ledger", other),
        }
    }
}

impl From<berth_cgroups::Error> for Error {
    fn from(current: berth_cgroups::Error) -> Self {
        use berth_cgroups::Error as Current;
        match current {
            Current::File(error) => Self::File(error),
            Current::Systemd(error) => Self::Systemd(BusError::from_current(error)),
            Current::NoCpuset(cgroup) => Self::NoCpuset(cgroup),
            Current::NoPartition(problem) => Self::NoPartition(problem),
            Current::PartitionRefused(error) => Self::NoPartition(chain(&error)),
            other => Self::unknown("berth-cgroups", other),
        }
    }
}

impl BusError {
    pub(super) fn from_current(current: SystemdError) -> Self {
        match current {
            SystemdError::Connect(error) => Self::Connect(error),
            SystemdError::Io(error) => Self::Io(error),
            SystemdError::Refused { method, name, reason } => {
                Self::Refused { method, name, reason }
            }
            SystemdError::Job { method, result } => Self::Job { method, result },
            other => Self::Io(io::Error::other(other)),
        }
    }
}
