//! Why a demand cannot be met, in words that tell the operator what can.

use std::fmt;

use berth_config::CpuSet;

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
    #[error("cannot move to CPUs {to}: the container has reserved {own}")]
    Immovable { own: CpuSet, to: CpuSet },
}

impl Refusal {
    pub(super) fn new(reason: Reason, free: &CpuSet, system: &CpuSet, tenants: &[Tenant]) -> Self {
        let mut survey = format!(" (free: {}; system: {}", or_none(free), or_none(system));
        let mut owners = tenants.iter().filter(|tenant| tenant.placement.class == Class::Reserved);
        for owner in owners.by_ref().take(MAX_HOLDERS_SHOWN) {
            survey += &format!("; {} holds {}", owner.name, owner.placement.cpus);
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
