//! The CPUs that a container has been given.

use berth_config::CpuSet;
use serde::{Deserialize, Serialize};

/// How a container relates to the CPUs it runs on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Class {
    /// No other container runs on them.
    Reserved,
    /// Its spec names them. It loses those that another container reserves.
    Pinned,
    /// They are the shared pool: those that no container has reserved.
    Shared,
}

/// A container's class and CPUs. It stays the same while other containers come and go.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    /// Its class.
    pub class: Class,
    /// The CPUs that it has reserved, idle siblings included. For a pinned or shared container,
    /// those that it would have if none were reserved.
    pub cpus: CpuSet,
}

impl Placement {
    /// The CPUs that the container has while `reserved` are the reserved CPUs of the host.
    pub fn current(&self, reserved: &CpuSet) -> CpuSet {
        match self.class {
            Class::Reserved => self.cpus.clone(),
            Class::Pinned | Class::Shared => &self.cpus - reserved,
        }
    }
}

/// A container that is already placed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PlacedContainer {
    /// What to call it in a message.
    pub name: String,
    /// Its class and its CPUs.
    pub placement: Placement,
}

/// The result of placing a container.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Allocation {
    /// Its class and its CPUs.
    pub placement: Placement,
    /// The CPUs of a reservation on which nothing runs.
    pub idle: CpuSet,
    /// The NUMA node to which its memory is bound.
    pub node: Option<u32>,
}

/// Every CPU that one of `containers` has reserved.
pub fn reserved_cpus(containers: &[PlacedContainer]) -> CpuSet {
    let placements = containers.iter().map(|container| &container.placement);
    placements.filter(|it| it.class == Class::Reserved).map(|it| &it.cpus).sum()
}
