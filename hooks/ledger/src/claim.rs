//! What the ledger records of one container. docs/ledger.md describes the format.

use std::path::PathBuf;
use std::time::Duration;

use berth_cgroups::{Cgroup, Driver, Layout};
use berth_config::{CgroupPath, CpuSet};
use berth_placement::{Class, PlacedContainer, Placement};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::process_id::ProcessId;

/// One container's record. Readers ignore fields that they do not know.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Claim {
    /// Raised only for a change that an older reader would misread.
    pub version: u32,
    /// The containerd namespace, or `podman` or `oci` for a container that a hook placed.
    pub namespace: String,
    /// The container's id.
    pub id: String,
    /// Its bundle, which distinguishes it from a later container in the same cgroup.
    pub bundle: PathBuf,
    /// Its cgroup, which is the record's key.
    pub cgroup: CgroupPath,
    /// Who manages that cgroup.
    #[serde(default)]
    pub driver: Driver,
    /// Its class and its CPUs. A reader that knows only these still reserves no CPU twice.
    #[serde(flatten)]
    pub placement: Placement,
    /// The process that keeps the claim alive until the cgroup has a process.
    pub creator: ProcessId,
    /// What only some claims have.
    #[serde(default, skip_serializing_if = "is_default")]
    pub terms: Terms,
}

/// The optional parts of a claim.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Terms {
    /// The reserved sibling CPUs on which nothing is to run.
    #[serde(skip_serializing_if = "is_default")]
    pub idle: CpuSet,
    /// The NUMA node to which its memory is bound.
    #[serde(skip_serializing_if = "is_default")]
    pub node: Option<u32>,
    /// Whether a cpuset partition keeps the whole host off its CPUs.
    #[serde(skip_serializing_if = "is_default")]
    pub partition: bool,
    /// Set if kubelet or Nomad chose its CPUs. The value is the `system` CPUs, to which a container
    /// falls back that the reservation leaves with none.
    #[serde(skip_serializing_if = "is_default")]
    pub adopted: Option<CpuSet>,
    /// The cpuset of its spec, which an update may repeat.
    #[serde(skip_serializing_if = "is_default")]
    pub bound: CpuSet,
    /// Whether it is in a pod. kubelet sends a pod's containers its whole shared pool in updates.
    #[serde(skip_serializing_if = "is_default")]
    pub in_pod: bool,
    /// Set until a runtime has created the container.
    #[serde(skip_serializing_if = "is_default")]
    pub lease: Option<Lease>,
}

/// The time for which a claim waits for its container, in milliseconds since boot.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lease {
    from: u64,
    until: u64,
    /// Whether berth has made the cgroup, rather than left that to the runtime.
    pub(crate) has_cgroup: bool,
}

impl Claim {
    /// The format that this release writes.
    pub const VERSION: u32 = 1;

    /// A claim without terms.
    pub fn new(
        namespace: String,
        id: String,
        bundle: PathBuf,
        cgroup: CgroupPath,
        driver: Driver,
        placement: Placement,
        creator: ProcessId,
    ) -> Self {
        let (version, terms) = (Self::VERSION, Terms::default());
        Self { version, namespace, id, bundle, cgroup, driver, placement, creator, terms }
    }

    /// Whether its CPUs are its own.
    pub fn is_reserved(&self) -> bool {
        self.placement.class == Class::Reserved
    }

    /// The CPUs that a reserved container runs on.
    pub fn own_cpus(&self) -> CpuSet {
        &self.placement.cpus - &self.terms.idle
    }

    /// Its cgroup on this host.
    pub fn cgroup_in(&self, layout: &Layout) -> Cgroup {
        Cgroup::new(layout, self.cgroup.clone(), self.driver)
    }

    /// What to call it in a message.
    pub fn name(&self) -> String {
        format!("{}/{}", self.namespace, self.id).escape_debug().to_string()
    }

    /// The container as placement sees it.
    pub fn placed(&self) -> PlacedContainer {
        PlacedContainer { name: self.name(), placement: self.placement.clone() }
    }
}

impl Lease {
    /// A lease for `length`. `has_cgroup` says that berth creates the cgroup.
    pub fn starting_now(length: Duration, has_cgroup: bool) -> Self {
        let (from, length) = (now(), length.as_millis().try_into().unwrap_or(u64::MAX));
        Self { from, until: from.saturating_add(length), has_cgroup }
    }

    /// A lease that begins in the future was written before the last boot.
    pub(crate) fn is_running(self) -> bool {
        (self.from..self.until).contains(&now())
    }
}

fn now() -> u64 {
    let time = clock_gettime(ClockId::Boottime);
    time.tv_sec as u64 * 1000 + time.tv_nsec as u64 / 1_000_000
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
