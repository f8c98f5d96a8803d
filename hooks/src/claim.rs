//! What the ledger says of a container: its record, and the terms that only some have.

use std::ops::Deref;
use std::path::PathBuf;
use std::time::Duration;

use berth_config::{CgroupPath, CpuSet};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::cgroup::{Cgroup, Driver, Layout};
use crate::creator::Creator;
use crate::placement::{Placement, Tenant};

/// One container. Readers pass over fields that they do not know.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    /// Raised only for a change that an older reader would misread.
    pub version: u32,
    /// The engine's namespace.
    pub namespace: String,
    /// The container's id.
    pub id: String,
    /// Its bundle, which tells it from a later container in the same cgroup.
    pub bundle: PathBuf,
    /// Its cgroup, which is the record's key.
    pub cgroup: CgroupPath,
    /// Who keeps that.
    #[serde(default)]
    pub driver: Driver,
    /// Its claim.
    #[serde(flatten)]
    pub placement: Placement,
    /// Who made the claim.
    pub creator: Creator,
}

impl Record {
    /// Its cgroup on this host.
    pub fn cgroup_in(&self, layout: &Layout) -> Cgroup {
        layout.cgroup(self.cgroup.clone()).with_driver(self.driver)
    }

    /// The container as placement sees it.
    pub fn tenant(&self) -> Tenant {
        let name = format!("{}/{}", self.namespace, self.id).escape_debug().to_string();
        Tenant { name, placement: self.placement.clone() }
    }
}

/// All that the ledger says of a container.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Claim {
    /// What every release reads. That alone keeps it from booking a CPU twice.
    #[serde(flatten)]
    pub record: Record,
    /// The rest.
    #[serde(default, skip_serializing_if = "is_default")]
    pub terms: Terms,
}

/// What sets a claim apart from a plain one.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Terms {
    /// The CPUs that it holds in order that nothing runs on them.
    #[serde(skip_serializing_if = "is_default")]
    pub idle: CpuSet,
    /// The NUMA node to which its memory is bound.
    #[serde(skip_serializing_if = "is_default")]
    pub node: Option<u32>,
    /// Whether a cpuset partition keeps the whole host off its CPUs.
    #[serde(skip_serializing_if = "is_default")]
    pub partition: bool,
    /// Set if the engine chose its CPUs: the `system` CPUs, for the containers that it displaces.
    #[serde(skip_serializing_if = "is_default")]
    pub adopted: Option<CpuSet>,
    /// The cpuset of its spec, which an update may repeat.
    #[serde(skip_serializing_if = "is_default")]
    pub bound: CpuSet,
    /// Whether it is in a pod, to whose containers kubelet sends every change of its own pool.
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
    /// The CPUs that a reserved container runs on.
    pub fn own_cpus(&self) -> CpuSet {
        &self.placement.cpus - &self.terms.idle
    }
}

impl From<Record> for Claim {
    fn from(record: Record) -> Self {
        Self { record, terms: Terms::default() }
    }
}

impl Deref for Claim {
    type Target = Record;

    fn deref(&self) -> &Record {
        &self.record
    }
}

impl Lease {
    pub(crate) fn starting_now(length: Duration, has_cgroup: bool) -> Self {
        let (from, length) = (now(), length.as_millis().try_into().unwrap_or(u64::MAX));
        Self { from, until: from.saturating_add(length), has_cgroup }
    }

    /// One that begins in the future is of an earlier boot.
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
