//! A failed request, as it passes from a worker to the server and on to containerd. This is the one
//! place where the crates' errors get their status codes.

use std::error::Error;
use std::fmt::Display;

use berth_placement::Reason;
use serde::{Deserialize, Serialize};

/// The gRPC status codes that berth uses.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Code {
    InvalidArgument,
    NotFound,
    AlreadyExists,
    FailedPrecondition,
    ResourceExhausted,
    Unavailable,
    Cancelled,
    Unimplemented,
    Unknown,
}

/// An error with its code. Inside an `anyhow` chain, it gives its code to the whole chain.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Status {
    pub code: Code,
    pub message: String,
}

impl Status {
    pub fn new(code: Code, message: impl Display) -> Self {
        Self { code, message: message.to_string() }
    }
}

impl From<anyhow::Error> for Status {
    fn from(error: anyhow::Error) -> Self {
        let code = error.chain().find_map(code_of).unwrap_or(Code::Unknown);
        Self { code, message: berth_sys::describe(error.as_ref()) }
    }
}

fn code_of(cause: &(dyn Error + 'static)) -> Option<Code> {
    if let Some(status) = cause.downcast_ref::<Status>() {
        Some(status.code)
    } else if let Some(error) = cause.downcast_ref() {
        of_engine(error)
    } else if let Some(error) = cause.downcast_ref() {
        of_ledger(error)
    } else if let Some(error) = cause.downcast_ref() {
        of_cgroups(error)
    } else if let Some(error) = cause.downcast_ref::<berth_io::Error>() {
        error.is_invalid_argument().then_some(Code::InvalidArgument)
    } else {
        cause.is::<berth_config::settings::SettingsError>().then_some(Code::InvalidArgument)
    }
}

fn of_engine(error: &berth_engine::Error) -> Option<Code> {
    use berth_engine::ErrorKind;
    match error.kind() {
        ErrorKind::InvalidArgument => Some(Code::InvalidArgument),
        ErrorKind::NotFound => Some(Code::NotFound),
        ErrorKind::FailedPrecondition => Some(Code::FailedPrecondition),
        ErrorKind::Unimplemented => Some(Code::Unimplemented),
        // The error that it displays may be another crate's, and is not among its sources.
        _ => code_of(error.get_ref()),
    }
}

fn of_ledger(error: &berth_ledger::Error) -> Option<Code> {
    use berth_ledger::Error as E;
    match error {
        _ if error.is_unavailable() => Some(Code::Unavailable),
        E::Request(_) | E::Parent(_) | E::HostIsolationForbidden => Some(Code::InvalidArgument),
        E::Forbidden(_) | E::Contradiction(_) | E::Near { .. } => Some(Code::InvalidArgument),
        E::NoCpusForExecs(_) | E::HostValue { .. } => Some(Code::FailedPrecondition),
        E::Spec(_) | E::SpecSyntax(_) | E::SpecCpuList { .. } => Some(Code::InvalidArgument),
        E::CgroupInUse(_) | E::NotRecorded(_) => Some(Code::FailedPrecondition),
        E::AboveGrant { .. } => Some(Code::InvalidArgument),
        E::CorruptRecord { .. } | E::GrantLost(_) => Some(Code::FailedPrecondition),
        E::Refused(refusal) => Some(of_refusal(&refusal.reason)),
        E::WaitTimedOut { .. } => Some(Code::ResourceExhausted),
        E::HoldInUse { .. } | E::NotResizable(_) => Some(Code::FailedPrecondition),
        E::Cgroup(error) => of_cgroups(error),
        _ => None,
    }
}

/// A request is invalid if this host would refuse it even with no other container.
fn of_refusal(reason: &Reason) -> Code {
    match reason {
        _ if reason.is_shortage() => Code::ResourceExhausted,
        Reason::Immovable { .. } | Reason::MemoryIsBound { .. } => Code::FailedPrecondition,
        _ => Code::InvalidArgument,
    }
}

fn of_cgroups(error: &berth_cgroups::Error) -> Option<Code> {
    use berth_cgroups::{Error as E, SystemdError};
    match error {
        E::InvalidResources(_) => Some(Code::InvalidArgument),
        E::Systemd(error) if error.is_unavailable() => Some(Code::Unavailable),
        E::Systemd(SystemdError::Connect(_))
        | E::NoPartition(_)
        | E::PartitionRefused(_)
        | E::NoController { .. }
        | E::NoCpuset(_)
        | E::LimitBelowUsage { .. }
        | E::Frozen(_) => Some(Code::FailedPrecondition),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use anyhow::Context;

    use super::*;

    #[test]
    fn context_keeps_the_status_and_the_cause() {
        let error =
            Err::<(), _>(Status::new(Code::NotFound, "no task")).context("kill").unwrap_err();
        assert_eq!(Status::from(error), Status::new(Code::NotFound, "kill: no task"));
    }

    #[test]
    fn an_error_keeps_its_code_inside_that_of_another_crate() {
        let refused = || berth_cgroups::Error::NoPartition("v1".into());
        let wrapped: [anyhow::Error; 2] = [
            berth_engine::Error::from(refused()).into(),
            berth_ledger::Error::from(refused()).into(),
        ];
        for error in wrapped {
            assert_eq!(Status::from(error), Status::new(Code::FailedPrecondition, refused()));
        }
    }
}
