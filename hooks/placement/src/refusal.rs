//! Why a request for CPUs is refused.

use std::fmt;

use berth_config::CpuSet;
use berth_config::request::{CoreType, Numa, Smt};

use crate::placement::{Class, PlacedContainer};
use crate::request::Held;

const MAX_RESERVATIONS_SHOWN: usize = 16;

/// A refused request. Its message also says which CPUs are free, and who has reserved the others.
#[derive(Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Refusal {
    /// The rule that refused it.
    pub reason: Reason,
    /// What the message has after the reason.
    context: String,
}

/// The rule that refused a request.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Reason {
    #[error("cannot reserve {wanted} CPUs: too few are free")]
    TooFew { wanted: usize },
    #[error("cannot reserve CPUs {cpus}: they are not free")]
    NotFree { cpus: CpuSet },
    #[error("CPUs {cpus} are offline or outside the container's cpuset, which is {usable}")]
    Unusable { cpus: CpuSet, usable: CpuSet },
    #[error("the reservation would leave container {name} without a CPU")]
    TakesLastCpu { name: String },
    #[error("no CPU is left to run on: the container may use {}", or_none(.of))]
    NothingLeft { of: CpuSet },
    #[error("cannot reserve {wanted} CPUs: cores.max_per_container is {max}")]
    AboveContainerLimit { wanted: usize, max: usize },
    #[error("cannot reserve {wanted} CPUs: {taken} are reserved and cores.max_reserved is {max}")]
    AboveHostLimit { wanted: usize, taken: usize, max: usize },
    #[error("cannot reserve {wanted} CPUs: the container's CPU request in its pod is {requested}")]
    AboveRequest { wanted: usize, requested: usize },
    #[error("cannot reserve {wanted} CPUs: {left} are left of the CPU request of the whole pod")]
    AbovePodRequest { wanted: usize, left: usize },
    #[error("cannot reserve {wanted} CPUs: {granted} of the free ones are granted to pods")]
    Granted { wanted: usize, granted: usize },
    #[error("cannot reserve {wanted} CPUs: kubelet or Nomad has chosen {own} for the container")]
    AboveAdoption { wanted: usize, own: CpuSet },
    #[error("cannot move to CPUs {to}: the container has reserved {own}")]
    Immovable { own: CpuSet, to: CpuSet },
    #[error("cannot move memory to nodes {to}: berth.numa has bound it to node {node}")]
    MemoryIsBound { node: u32, to: CpuSet },
    #[error("cannot reserve {wanted} CPUs{}: too few are free", describe_options(*.smt, *.numa))]
    TooFewMatching { wanted: usize, smt: Smt, numa: Numa },
    #[error("berth.smt=off takes one thread of a core, but CPUs {cpus} are siblings")]
    Siblings { cpus: CpuSet },
    #[error("berth.smt={smt} needs the sibling CPUs {cpus} too: they are not free")]
    SiblingsNotFree { cpus: CpuSet, smt: Smt },
    #[error("CPUs {cpus} are on NUMA nodes {nodes}, which berth.numa does not allow")]
    WrongNodes { cpus: CpuSet, nodes: CpuSet },
    #[error("CPUs {cpus} are not even across the NUMA nodes, as berth.numa=spread requires")]
    Uneven { cpus: CpuSet },
    #[error("NUMA node {node} has no CPUs; those that do are {nodes}")]
    NoSuchNode { node: u32, nodes: CpuSet },
    #[error("NUMA node {node} has no memory that the container may use")]
    NoMemory { node: u32 },
    #[error("too few huge pages for the container's limit are free on NUMA node {nodes}")]
    NoHugePages { nodes: CpuSet },
    #[error("CPUs {cpus} are not on NUMA node {nodes}, as berth.near and berth.numa require")]
    NotNear { cpus: CpuSet, nodes: CpuSet },
    #[error(
        "cannot reserve {wanted} CPUs on NUMA node {nodes}, as berth.near and berth.numa require: too few are free"
    )]
    TooFewNear { wanted: usize, nodes: CpuSet },
    #[error("berth.core-type={kind} allows only this host's {kind} cores, which are {}", or_none(.cpus))]
    WrongCoreType { kind: CoreType, cpus: CpuSet },
    #[error("cannot reserve {wanted} CPUs of {kind} cores: too few are free")]
    TooFewOfType { wanted: usize, kind: CoreType },
    #[error(
        "the search for {wanted} CPUs that leave one to every pinned container took too long; list them in berth.cpuset"
    )]
    SearchLimitReached { wanted: usize },
}

impl Refusal {
    pub(crate) fn new(
        reason: Reason,
        free: &CpuSet,
        system: &CpuSet,
        containers: &[PlacedContainer],
        held: &[Held],
        online: &CpuSet,
    ) -> Self {
        let mut context = format!(" (free: {}; system: {}", or_none(free), or_none(system));
        let mut reservations = containers.iter().filter(|it| it.placement.class == Class::Reserved);
        for PlacedContainer { name, placement } in
            reservations.by_ref().take(MAX_RESERVATIONS_SHOWN)
        {
            let cpus = &placement.cpus;
            context += &match cpus.len() {
                1 => format!("; CPU {cpus} is reserved by {name}"),
                _ => format!("; CPUs {cpus} are reserved by {name}"),
            };
            if !cpus.is_subset(online) {
                context += &format!(", with {} offline", cpus - online);
            }
        }
        if let more @ 1.. = reservations.count() {
            context += &format!("; {more} more containers have reserved the rest");
        }
        for Held { name, cpus } in held.iter().take(MAX_RESERVATIONS_SHOWN) {
            context += &match cpus.len() {
                1 => format!("; CPU {cpus} is held for {name}"),
                _ => format!("; CPUs {cpus} are held for {name}"),
            };
        }
        if let more @ 1.. = held.len().saturating_sub(MAX_RESERVATIONS_SHOWN) {
            context += &format!("; {more} more holds have the rest");
        }
        Self { reason, context: context + ")" }
    }
}

impl Reason {
    /// Whether too few CPUs are free, rather than the request being wrong.
    pub fn is_shortage(&self) -> bool {
        matches!(
            self,
            Self::TooFew { .. }
                | Self::TooFewMatching { .. }
                | Self::TooFewNear { .. }
                | Self::TooFewOfType { .. }
                | Self::NoHugePages { .. }
                | Self::NotFree { .. }
                | Self::SiblingsNotFree { .. }
                | Self::TakesLastCpu { .. }
                | Self::NothingLeft { .. }
                | Self::AboveHostLimit { .. }
                | Self::Granted { .. }
                | Self::SearchLimitReached { .. }
        )
    }
}

impl From<Reason> for Refusal {
    fn from(reason: Reason) -> Self {
        Self { reason, context: String::new() }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.reason, self.context)
    }
}

impl std::error::Error for Refusal {}

fn or_none(cpus: &CpuSet) -> String {
    if cpus.is_empty() { "none".to_owned() } else { cpus.to_string() }
}

fn describe_options(smt: Smt, numa: Numa) -> String {
    let cores = match smt {
        Smt::Pack => "",
        Smt::Whole => " in whole cores",
        Smt::Off => " on a core each",
    };
    match numa {
        Numa::Prefer | Numa::Spread => cores.to_owned(),
        Numa::Require => format!("{cores} on one NUMA node with memory"),
        Numa::Node(node) => format!("{cores} on NUMA node {node}"),
    }
}
