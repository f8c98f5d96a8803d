//! Why a demand cannot be met, in words that tell the operator what can.

use std::fmt;

use berth_config::{CpuSet, Numa, Smt};

use super::{Class, Tenant};

const MAX_HOLDERS_SHOWN: usize = 16;

/// A refused demand, with what is free and who holds the rest.
#[derive(Debug, PartialEq, Eq)]
pub struct Refusal {
    /// The rule that refused it.
    pub reason: Reason,
    survey: String,
}

/// The rule that refused a demand.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Reason {
    #[error("cannot reserve {wanted} CPUs: too few are free")]
    TooFew { wanted: usize },
    #[error("cannot reserve CPUs {cpus}: they are not free")]
    NotFree { cpus: CpuSet },
    #[error("CPUs {cpus} are offline or outside the container's cpuset, which is {usable}")]
    Unusable { cpus: CpuSet, usable: CpuSet },
    #[error("the reservation would leave container {name} without a CPU")]
    WouldStarve { name: String },
    #[error("no CPU is left to run on: the container may use {}", or_none(.of))]
    NothingLeft { of: CpuSet },
    #[error("cannot reserve {wanted} CPUs: cores.max_per_container is {max}")]
    AboveContainerLimit { wanted: usize, max: usize },
    #[error("cannot reserve {wanted} CPUs: {taken} are reserved and cores.max_reserved is {max}")]
    AboveNodeLimit { wanted: usize, taken: usize, max: usize },
    #[error("cannot reserve {wanted} CPUs: the container's CPU request in its pod is {requested}")]
    AboveRequest { wanted: usize, requested: usize },
    #[error("cannot reserve {wanted} CPUs: the engine has chosen {own} for the container")]
    AboveAdoption { wanted: usize, own: CpuSet },
    #[error("cannot move to CPUs {to}: the container has reserved {own}")]
    Immovable { own: CpuSet, to: CpuSet },
    #[error("cannot move memory to nodes {to}: berth.numa has bound it to node {node}")]
    MemoryIsBound { node: u32, to: CpuSet },
    #[error("cannot reserve {wanted} CPUs{}: too few are free", shape(*.smt, *.numa))]
    NoSuchShape { wanted: usize, smt: Smt, numa: Numa },
    #[error("berth.smt=off takes one thread of a core, but CPUs {cpus} are siblings")]
    Siblings { cpus: CpuSet },
    #[error("berth.smt={smt} needs the sibling CPUs {cpus} too: they are not free")]
    SiblingsNotFree { cpus: CpuSet, smt: Smt },
    #[error("CPUs {cpus} are on NUMA nodes {nodes}, which berth.numa does not allow")]
    WrongNodes { cpus: CpuSet, nodes: CpuSet },
    #[error("CPUs {cpus} are not even across the NUMA nodes, as berth.numa=spread demands")]
    Uneven { cpus: CpuSet },
    #[error("NUMA node {node} has no CPUs; those that do are {nodes}")]
    NoSuchNode { node: u32, nodes: CpuSet },
    #[error("NUMA node {node} has no memory that the container may use")]
    NoMemory { node: u32 },
    #[error(
        "gave up looking for {wanted} CPUs that leave one to every pinned container; name them in berth.cpuset"
    )]
    TooEntangled { wanted: usize },
}

impl Refusal {
    pub(super) fn new(
        reason: Reason,
        free: &CpuSet,
        system: &CpuSet,
        tenants: &[Tenant],
        online: &CpuSet,
    ) -> Self {
        let mut survey = format!(" (free: {}; system: {}", or_none(free), or_none(system));
        let mut owners = tenants.iter().filter(|tenant| tenant.placement.class == Class::Reserved);
        for owner in owners.by_ref().take(MAX_HOLDERS_SHOWN) {
            survey += &format!("; {} holds {}", owner.name, owner.placement.cpus);
            if !owner.placement.cpus.is_subset(online) {
                survey += &format!(", with {} offline", &owner.placement.cpus - online);
            }
        }
        match owners.count() {
            0 => survey.push(')'),
            more => survey += &format!("; {more} more containers hold the rest)"),
        }
        Self { reason, survey }
    }
}

impl From<Reason> for Refusal {
    fn from(reason: Reason) -> Self {
        Self { reason, survey: String::new() }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.reason, self.survey)
    }
}

impl std::error::Error for Refusal {}

fn or_none(cpus: &CpuSet) -> String {
    if cpus.is_empty() { "none".to_owned() } else { cpus.to_string() }
}

fn shape(smt: Smt, numa: Numa) -> String {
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
