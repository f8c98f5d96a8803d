//! How a reservation is to lie on the machine.

use crate::text::{nearest, one_of, words};

/// Linux has at most this many NUMA nodes.
const MAX_NODES: u32 = 1024;

/// `berth.smt`: what a reservation does with the threads of a physical core.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Smt {
    /// It fills cores first, and may share one.
    #[default]
    Pack,
    /// It holds whole cores. A thread beyond its count stays idle.
    Whole,
    /// It runs on one thread of each core. The others stay idle.
    Off,
}

/// `berth.numa`: which nodes a reservation lies on.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Numa {
    /// As few as possible. Memory is not bound.
    #[default]
    Prefer,
    /// One, to which its memory is bound.
    Require,
    /// All of them, evenly. Memory is not bound.
    Spread,
    /// This one, to which its memory is bound.
    Node(u32),
}

/// `berth.isolation`: who is kept off a reservation's CPUs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Isolation {
    /// berth's other containers and its own processes.
    #[default]
    Containers,
    /// Every process on the host.
    Host,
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

words!(Smt { "pack" => Pack, "whole" => Whole, "off" => Off });
words!(Isolation { "containers" => Containers, "host" => Host });

impl Numa {
    const WORDS: [(&str, Self); 3] =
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
            _ => one_of(text, &Self::WORDS).map_err(|_| {
                let word = nearest(text, Self::WORDS.map(|(word, _)| word));
                format!("the nearest valid value is {word}; a node's number is valid too")
            }),
        }
    }
}
