//! The crate's error.

use std::fmt::Display;
use std::io;

use rustix::io::Errno;

pub type Result<T> = std::result::Result<T, Error>;

/// Why streams or log files could not be set up. [`berth_sys::describe`] prints it with its cause.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Error(Kind);

#[derive(Debug, thiserror::Error)]
enum Kind {
    #[error("{0}")]
    InvalidArgument(String),
    #[error("{action}")]
    Action { action: String, source: io::Error },
    /// Not a `source`, which would be printed twice. So the errno is put in Go's spelling here.
    #[error("{}", berth_sys::describe(.0))]
    System(io::Error),
    #[error("{0}")]
    Other(String),
}

impl Error {
    /// Whether the request itself is malformed or unsupported, so that a retry cannot succeed.
    pub fn is_invalid_argument(&self) -> bool {
        matches!(self.0, Kind::InvalidArgument(_))
    }

    pub(crate) fn invalid_argument(message: impl Display) -> Self {
        Self(Kind::InvalidArgument(message.to_string()))
    }

    /// Refuses something valid that berth does not implement.
    pub(crate) fn unsupported(what: impl Display) -> Self {
        Self::invalid_argument(format_args!("this version of berth does not support {what}"))
    }

    pub(crate) fn other(message: impl Display) -> Self {
        Self(Kind::Other(message.to_string()))
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self(Kind::System(error))
    }
}

impl From<Errno> for Error {
    fn from(errno: Errno) -> Self {
        io::Error::from(errno).into()
    }
}

/// Adds the attempted action to a system error.
pub trait Context<T> {
    fn with_context(self, action: impl FnOnce() -> String) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for std::result::Result<T, E> {
    fn with_context(self, action: impl FnOnce() -> String) -> Result<T> {
        self.map_err(|error| Error(Kind::Action { action: action(), source: error.into() }))
    }
}

#[cfg(test)]
mod tests {
    use berth_sys::describe;

    use super::*;

    #[test]
    fn an_errno_is_printed_once_in_gos_spelling_with_or_without_an_action() {
        assert_eq!(describe(&Error::from(Errno::ACCESS)), "permission denied");
        let error = Err::<(), _>(Errno::NOENT).with_context(|| "open".to_owned()).unwrap_err();
        assert_eq!(describe(&error), "open: no such file or directory");
        assert!(!error.is_invalid_argument());
        assert!(Error::unsupported("this").is_invalid_argument());
    }
}
