//! Options for choosing and isolating a reservation's CPUs.

use serde::{Deserialize, Serialize};

use crate::keyword::{impl_keywords, nearest, parse_keyword};

/// Linux has at most this many NUMA nodes.
const MAX_NODES: u32 = 1024;

/// `berth.smt`: how a reservation uses the hardware threads of a physical core.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Smt {
    /// Fill whole cores first. A core may be shared with other containers.
    #[default]
    Pack,
    /// Reserve whole cores. Threads beyond the requested count stay idle.
    Whole,
    /// Run on one thread of each core. Its siblings stay idle.
    Off,
}

/// `berth.numa`: which NUMA nodes a reservation's CPUs come from.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Numa {
    /// As few nodes as possible. Memory is not bound.
    #[default]
    Prefer,
    /// A single node, to which memory is bound.
    Require,
    /// All nodes, evenly. Memory is not bound.
    Spread,
    /// This node, to which memory is bound.
    Node(u32),
}

/// `berth.isolation`: which processes are kept off a reservation's CPUs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Isolation {
    /// berth's other containers and its own processes.
    #[default]
    Containers,
    /// Every process on the host.
    Host,
    /// Also the interrupts, workqueues and kernel threads that can be moved.
    Quiet,
}

/// `berth.balance`: whether the kernel moves threads among the CPUs of a partition.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Balance {
    /// It does.
    #[default]
    On,
    /// A thread stays where it is until the application pins it elsewhere.
    Off,
}

/// `berth.core-type`: which cores of a hybrid CPU a reservation may have.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum CoreType {
    /// All but those of the slowest kind.
    Performance,
    /// Those of the slowest kind.
    Efficiency,
    /// Any, without a preference.
    Any,
}

/// `berth.cores-full`: what becomes of a container for which too few CPUs are free.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum CoresFull {
    /// Its create fails.
    #[default]
    Fail,
    /// Its create waits for them, up to the setting `cores.wait`.
    Wait,
    /// It starts without a reservation.
    Share,
}

impl std::fmt::Display for Numa {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Prefer => f.write_str("prefer"),
            Self::Require => f.write_str("require"),
            Self::Spread => f.write_str("spread"),
            Self::Node(node) => node.fmt(f),
        }
    }
}

impl_keywords!(Smt { "pack" => Pack, "whole" => Whole, "off" => Off });
impl_keywords!(CoresFull { "fail" => Fail, "wait" => Wait, "share" => Share });
impl_keywords!(Isolation { "containers" => Containers, "host" => Host, "quiet" => Quiet });
impl_keywords!(Balance { "on" => On, "off" => Off });
impl_keywords!(CoreType { "performance" => Performance, "efficiency" => Efficiency, "any" => Any });

impl Numa {
    const KEYWORDS: [(&str, Self); 3] =
        [("prefer", Self::Prefer), ("require", Self::Require), ("spread", Self::Spread)];

    /// Whether the container's memory is confined to the node of its CPUs.
    pub fn binds_memory(self) -> bool {
        matches!(self, Self::Require | Self::Node(_))
    }

    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        match text.parse() {
            Ok(node @ ..MAX_NODES) => Ok(Self::Node(node)),
            _ if text.contains(|c: char| c.is_ascii_digit()) => {
                Err(format!("give the number of one node, from 0 to {}", MAX_NODES - 1))
            }
            _ => parse_keyword(text, &Self::KEYWORDS).map_err(|_| {
                let keyword = nearest(text, Self::KEYWORDS.map(|(keyword, _)| keyword));
                format!("the nearest valid value is {keyword}; a node's number is valid too")
            }),
        }
    }
}
