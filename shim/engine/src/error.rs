//! Why an engine refused something, or failed at it.

use std::fmt::{self, Display};

/// What a caller can act on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The spec or an option is wrong, or no engine supports it.
    InvalidArgument,
    /// The container has been deleted.
    NotFound,
    /// The container's init has exited.
    FailedPrecondition,
    /// The operation needs an OCI runtime that cannot be used.
    Unimplemented,
    /// Anything else; the causes say what.
    Other,
}

/// An engine's error, with its chain of causes.
#[derive(Debug)]
pub struct Error {
    kind: ErrorKind,
    inner: anyhow::Error,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self { kind, inner: anyhow::Error::msg(message.to_string()) }
    }

    pub(crate) fn invalid(message: impl Display) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    /// Says that `cause` is the fault of the spec or of an option.
    pub(crate) fn invalid_because(cause: anyhow::Error) -> Self {
        Self { kind: ErrorKind::InvalidArgument, inner: cause }
    }

    /// What a caller can act on.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The error that this one displays. As with [`std::io::Error::get_ref`], it is not among the
    /// sources.
    pub fn get_ref(&self) -> &(dyn std::error::Error + 'static) {
        self.inner.as_ref()
    }
}

/// Context that is added to an engine's error keeps its kind.
impl From<anyhow::Error> for Error {
    fn from(inner: anyhow::Error) -> Self {
        let first = inner.chain().find_map(|cause| cause.downcast_ref::<Self>());
        Self { kind: first.map_or(ErrorKind::Other, Self::kind), inner }
    }
}

impl From<berth_cgroups::Error> for Error {
    fn from(error: berth_cgroups::Error) -> Self {
        anyhow::Error::from(error).into()
    }
}

impl From<berth_sys::files::FileError> for Error {
    fn from(error: berth_sys::files::FileError) -> Self {
        anyhow::Error::from(error).into()
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&berth_sys::describe_one(self.get_ref()))
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.get_ref().source()
    }
}

#[cfg(test)]
mod tests {
    use anyhow::Context;

    use super::*;

    #[test]
    fn context_keeps_the_kind_and_the_causes() {
        let cause = std::fs::read("/no/such/file").context("open").unwrap_err();
        let error = Error::from(anyhow::Error::from(Error::invalid_because(cause)).context("exec"));
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
        assert_eq!(berth_sys::describe(&error), "exec: open: no such file or directory");
    }
}
