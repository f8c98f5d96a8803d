//! The frozen forms of `berth_placement`'s `Refusal` and `Reason`.

use std::fmt;

use berth_config::CpuSet;
use berth_config::request::{Numa, Smt};
use berth_placement::Reason as Current;

/// Defines [`Reason`] and its conversions from a list of `Frozen => Current { fields }`.
macro_rules! frozen_reasons {
    ($($frozen:ident => $current:ident { $($field:ident: $type:ty),* },)*) => {
        #[deprecated(note = "use berth_placement::Reason")]
        #[derive(Debug, PartialEq, Eq)]
        pub enum Reason {
            $($frozen { $($field: $type),* },)*
        }

        impl Reason {
            fn from_current(current: Current) -> Option<Self> {
                match current {
                    $(Current::$current { $($field),* } => Some(Self::$frozen { $($field),* }),)*
                    _ => None,
                }
            }

            fn to_current(&self) -> Current {
                match self {
                    $(Self::$frozen { $($field),* } => Current::$current { $($field: $field.clone()),* },)*
                }
            }
        }
    };
}

frozen_reasons! {
    TooFew => TooFew { wanted: usize },
    NotFree => NotFree { cpus: CpuSet },
    Unusable => Unusable { cpus: CpuSet, usable: CpuSet },
    WouldStarve => TakesLastCpu { name: String },
    NothingLeft => NothingLeft { of: CpuSet },
    AboveContainerLimit => AboveContainerLimit { wanted: usize, max: usize },
    AboveNodeLimit => AboveHostLimit { wanted: usize, taken: usize, max: usize },
    AboveRequest => AboveRequest { wanted: usize, requested: usize },
    AboveAdoption => AboveAdoption { wanted: usize, own: CpuSet },
    Immovable => Immovable { own: CpuSet, to: CpuSet },
    MemoryIsBound => MemoryIsBound { node: u32, to: CpuSet },
    NoSuchShape => TooFewMatching { wanted: usize, smt: Smt, numa: Numa },
    Siblings => Siblings { cpus: CpuSet },
    SiblingsNotFree => SiblingsNotFree { cpus: CpuSet, smt: Smt },
    WrongNodes => WrongNodes { cpus: CpuSet, nodes: CpuSet },
    Uneven => Uneven { cpus: CpuSet },
    NoSuchNode => NoSuchNode { node: u32, nodes: CpuSet },
    NoMemory => NoMemory { node: u32 },
    TooEntangled => SearchLimitReached { wanted: usize },
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_current().fmt(f)
    }
}

impl std::error::Error for Reason {}

/// A refusal for a reason that [`Reason`] lacks is `NotFree` with no CPUs. Its message is that of
/// the true reason.
#[deprecated(note = "use berth_placement::Refusal")]
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub reason: Reason,
    message: String,
}

impl Refusal {
    pub(super) fn from_current(current: berth_placement::Refusal) -> Self {
        let message = current.to_string();
        let reason = Reason::from_current(current.reason);
        Self { reason: reason.unwrap_or(Reason::NotFree { cpus: CpuSet::default() }), message }
    }
}

impl From<Reason> for Refusal {
    fn from(reason: Reason) -> Self {
        Self { message: reason.to_string(), reason }
    }
}
