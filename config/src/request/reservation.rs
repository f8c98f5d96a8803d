//! The values of `berth.cores` and `berth.cpuset`.

use std::num::NonZeroU32;

use serde::{Deserialize, Serialize};

use crate::cpu_set::CpuSet;

/// The CPUs that a container requests for its exclusive use.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Reservation {
    /// This many, chosen by berth.
    Count(NonZeroU32),
    /// Exactly these.
    Exact(CpuSet),
}

impl Reservation {
    /// A request for `count` CPUs, unless that is 0.
    pub fn of(count: usize) -> Option<Self> {
        NonZeroU32::new(count.try_into().unwrap_or(u32::MAX)).map(Self::Count)
    }

    /// The number of CPUs requested.
    pub fn count(&self) -> usize {
        match self {
            Self::Count(count) => count.get() as usize,
            Self::Exact(cpus) => cpus.len(),
        }
    }
}

/// Parses the value of `berth.cores`.
pub(super) fn parse_cores(text: &str) -> Result<Reservation, String> {
    match text.parse::<NonZeroU32>() {
        Ok(count) if count.get() <= CpuSet::LIMIT => Ok(Reservation::Count(count)),
        _ if text.parse::<CpuSet>().is_ok_and(|cpus| cpus.len() > 1) => {
            Err("give a number of CPUs; a list belongs in berth.cpuset".to_owned())
        }
        _ => Err(format!("give a whole number of CPUs from 1 to {}", CpuSet::LIMIT)),
    }
}

/// Parses the value of `berth.cpuset`.
pub(super) fn parse_cpuset(text: &str) -> Result<Reservation, String> {
    match text.parse::<CpuSet>() {
        Ok(cpus) if cpus.is_empty() => Err("give a list of CPUs, such as 2-3,8".to_owned()),
        Ok(cpus) => Ok(Reservation::Exact(cpus)),
        Err(error) => Err(error.to_string()),
    }
}
