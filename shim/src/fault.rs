//! A failed request, as it crosses from a worker to the server and on to the engine.

use std::fmt::Display;

use serde::{Deserialize, Serialize};

/// The distinctions that engines act on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    InvalidArgument,
    NotFound,
    AlreadyExists,
    FailedPrecondition,
    ResourceExhausted,
    Cancelled,
    Unimplemented,
    Unknown,
}

/// An error with its status. Inside an `anyhow` chain, it gives its status to the whole chain.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Fault {
    pub kind: Kind,
    pub message: String,
}

impl Kind {
    pub fn because(self, message: impl Display) -> Fault {
        Fault { kind: self, message: message.to_string() }
    }
}

/// Refuses something valid that berth does not do.
pub fn unsupported(what: impl Display) -> Fault {
    Kind::InvalidArgument.because(format_args!("this version of berth does not support {what}"))
}

impl From<anyhow::Error> for Fault {
    fn from(error: anyhow::Error) -> Self {
        let kind = error.chain().find_map(kind_of).unwrap_or(Kind::Unknown);
        Self { kind, message: describe(&error) }
    }
}

fn kind_of(cause: &(dyn std::error::Error + 'static)) -> Option<Kind> {
    use berth_hooks::Error as Placement;
    if let Some(fault) = cause.downcast_ref::<Fault>() {
        return Some(fault.kind);
    }
    match cause.downcast_ref::<Placement>() {
        Some(Placement::Request(_) | Placement::Parent(_) | Placement::Spec(_)) => {
            Some(Kind::InvalidArgument)
        }
        Some(Placement::HostIsolationForbidden) => Some(Kind::InvalidArgument),
        Some(Placement::NoPartition(_)) => Some(Kind::FailedPrecondition),
        Some(Placement::Refused(_)) => Some(Kind::ResourceExhausted),
        _ => cause.is::<berth_config::SettingsError>().then_some(Kind::InvalidArgument),
    }
}

/// The whole chain on one line. System errors are spelled as Go spells them, because Docker picks
/// its exit codes 126 and 127 by looking for that spelling.
pub fn describe(error: &anyhow::Error) -> String {
    let causes = error.chain().map(|cause| {
        let errno = (cause.downcast_ref::<std::io::Error>().and_then(std::io::Error::raw_os_error))
            .or_else(|| cause.downcast_ref::<rustix::io::Errno>().map(|errno| errno.raw_os_error()))
            .or_else(|| cause.downcast_ref::<nix::Error>().map(|&errno| errno as i32));
        match errno {
            Some(errno) => nix::Error::from_raw(errno).desc().to_lowercase(),
            None => cause.to_string(),
        }
    });
    causes.collect::<Vec<_>>().join(": ")
}

#[cfg(test)]
mod tests {
    use anyhow::Context;

    use super::*;

    #[test]
    fn context_keeps_the_status_and_the_cause() {
        let error = Err::<(), _>(Kind::NotFound.because("no task")).context("kill").unwrap_err();
        assert_eq!(Fault::from(error), Kind::NotFound.because("kill: no task"));
    }

    #[test]
    fn system_errors_read_as_docker_expects() {
        let error = std::fs::read("/no/such/file").context("open").unwrap_err();
        assert_eq!(describe(&error), "open: no such file or directory");
        assert_eq!(describe(&rustix::io::Errno::ACCESS.into()), "permission denied");
    }
}
