//! The error for invalid annotations.

use crate::text::Quoted;

/// Why a container's annotations are invalid.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "each message documents its variant")]
#[non_exhaustive]
pub enum RequestError {
    #[error("unknown annotation {key} = {value}; the nearest valid key is {nearest}")]
    UnknownKey { key: Quoted, value: Quoted, nearest: &'static str },
    #[error("annotation {key} = {value}: {problem}")]
    BadValue { key: Quoted, value: Quoted, problem: String },
    #[error("annotations berth.cores and berth.cpuset are both set; give one of them")]
    BothReservations,
    #[error("annotation {0} applies to reserved CPUs; add berth.cores or berth.cpuset")]
    NoReservation(&'static str),
}

impl RequestError {
    pub(crate) fn bad_value(key: &str, value: &str, problem: String) -> Self {
        Self::BadValue { key: Quoted::new(key), value: Quoted::new(value), problem }
    }
}
