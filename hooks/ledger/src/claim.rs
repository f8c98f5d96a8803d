//! What the ledger records of one container. docs/ledger.md describes the format.

use std::path::PathBuf;
use std::time::Duration;

use berth_cgroups::{Cgroup, Driver, Layout, Part};
use berth_config::request::Resize;
use berth_config::{CgroupPath, CpuSet};
use berth_placement::huge_pages::HugePages;
use berth_placement::{Class, PlacedContainer, Placement};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::hold_name::{HoldName, HoldTerms};
use crate::pod;
use crate::process_id::ProcessId;
use crate::title::title;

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
    /// The name by which users knew the container at its create.
    #[serde(default, rename = "name", skip_serializing_if = "is_default")]
    pub user_name: Option<String>,
    /// Where the events of a reservation go: `logs.dir`, as it was at the create.
    #[serde(default, skip_serializing_if = "is_default")]
    pub log_dir: Option<PathBuf>,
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
    /// Whether interrupts and the kernel's own work are kept off them too.
    #[serde(skip_serializing_if = "is_default")]
    pub quiet: bool,
    /// `berth.balance=off`.
    #[serde(skip_serializing_if = "is_default")]
    pub unbalanced: bool,
    /// `berth.wake-latency`, in microseconds.
    #[serde(skip_serializing_if = "is_default")]
    pub wake_latency: Option<u32>,
    /// The NUMA nodes of `berth.near`. The device may since have moved into the container.
    #[serde(skip_serializing_if = "is_default")]
    pub near: CpuSet,
    /// Its limits on huge pages, if its memory is bound.
    #[serde(skip_serializing_if = "is_default")]
    pub huge_pages: HugePages,
    /// Set if its cgroup is split, under `berth.exec-cpus=shared`.
    #[serde(skip_serializing_if = "is_default")]
    pub execs: Option<Execs>,
    /// Set on the claim that such a container's execs have in the pool.
    #[serde(skip_serializing_if = "is_default")]
    pub of_execs: bool,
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
    /// The file of the device plugin's grant for which it has its CPUs.
    #[serde(skip_serializing_if = "is_default")]
    pub grant: Option<PathBuf>,
    /// Set if Nomad writes its cpuset too. The value is the cpuset of its spec, or empty.
    #[serde(skip_serializing_if = "is_default")]
    pub managed: Option<CpuSet>,
    /// Set until a runtime has created the container.
    #[serde(skip_serializing_if = "is_default")]
    pub lease: Option<Lease>,
    /// `berth.hold`.
    #[serde(skip_serializing_if = "is_default")]
    pub hold: Option<HoldTerms>,
    /// Why it has no reservation, though it asked for one.
    #[serde(skip_serializing_if = "is_default")]
    pub unmet: Option<String>,
    /// The keys that `berth resize` has given it.
    #[serde(skip_serializing_if = "is_default")]
    pub resized: Resize,
    /// Set on the temporary claim that has a container's old and new CPUs while it moves.
    #[serde(skip_serializing_if = "is_default")]
    pub moving: Option<Moving>,
}

/// What the claim of a container's execs is made from.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Execs {
    /// The CPUs that they would have if nothing were reserved.
    pub cpus: CpuSet,
    /// The shim, which keeps that claim alive between two execs.
    pub shim: ProcessId,
}

/// Who moves which container.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Moving {
    /// The container's claim before the move.
    pub from: Box<Claim>,
    /// The process that keeps the temporary claim alive.
    pub by: ProcessId,
}

/// A time that runs out: for a claim to get its container, or of a hold or a wait. It is in milliseconds since boot.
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
        Self {
            version,
            namespace,
            id,
            bundle,
            cgroup,
            driver,
            placement,
            creator,
            terms,
            user_name: None,
            log_dir: None,
        }
    }

    /// The name of its hold.
    pub fn hold(&self) -> Option<&HoldName> {
        self.terms.hold.as_ref().map(|hold| &hold.name)
    }

    /// Whether it is the temporary claim for a move of `other`.
    pub(crate) fn moves(&self, other: &Self) -> bool {
        self.terms.moving.as_ref().is_some_and(|moving| moving.from.cgroup == other.cgroup)
    }

    /// Whether both are reservations of different containers, with some CPU in common.
    pub fn shares_cpus_with(&self, other: &Self) -> bool {
        let is_same = self.cgroup == other.cgroup || self.moves(other) || other.moves(self);
        let are_reserved = self.is_reserved() && other.is_reserved();
        are_reserved && !is_same && self.placement.cpus.intersects(&other.placement.cpus)
    }

    /// Whether one kubelet, or one Nomad client, has chosen the CPUs of both.
    pub fn has_same_allocator(&self, other: &Self) -> bool {
        other.is_adopted_from(&self.namespace, self.terms.in_pod) && self.terms.adopted.is_some()
    }

    /// Whether both are containers of one pod.
    pub fn has_same_pod(&self, other: &Self) -> bool {
        other.terms.in_pod && self.is_beside_in_pod(&other.cgroup)
    }

    /// Whether it is of a container in the pod that has `cgroup`.
    pub(crate) fn is_beside_in_pod(&self, cgroup: &CgroupPath) -> bool {
        let pod = cgroup.parent().filter(pod::is_one_pods);
        self.terms.in_pod && pod.is_some() && self.cgroup.parent() == pod
    }

    pub(crate) fn is_adopted_from(&self, namespace: &str, in_pod: bool) -> bool {
        self.terms.adopted.is_some() && (&*self.namespace, self.terms.in_pod) == (namespace, in_pod)
    }

    /// Whether its CPUs are its own.
    pub fn is_reserved(&self) -> bool {
        self.placement.class == Class::Reserved
    }

    /// The CPUs that it has reserved, idle siblings included.
    pub fn reserved_cpus(&self) -> CpuSet {
        if self.is_reserved() { self.placement.cpus.clone() } else { CpuSet::default() }
    }

    /// The CPUs that a reserved container runs on.
    pub fn own_cpus(&self) -> CpuSet {
        &self.placement.cpus - &self.terms.idle
    }

    /// Its cgroup on this host.
    pub fn cgroup_in(&self, layout: &Layout) -> Cgroup {
        Cgroup::new(layout, self.cgroup.clone(), self.driver)
    }

    /// The cgroup that has its cpuset and its partition: its own, or init's part of that.
    pub fn cpuset_cgroup(&self) -> CgroupPath {
        self.terms.cpuset_cgroup(&self.cgroup)
    }

    /// The claim of its execs, if they run in the pool. It is a record of its own, so that a shim
    /// of any release moves them.
    pub fn execs_claim(&self) -> Option<Self> {
        let Execs { cpus, shim } = self.terms.execs.clone()?;
        Some(Self {
            cgroup: Part::Execs.of(&self.cgroup),
            driver: Driver::Cgroupfs,
            placement: Placement { class: Class::Shared, cpus },
            creator: shim,
            terms: Terms { of_execs: true, ..Terms::default() },
            log_dir: None,
            ..self.clone()
        })
    }

    /// What to call it in a message.
    pub fn name(&self) -> String {
        let title = match &self.user_name {
            Some(name) => title(&self.namespace, &self.id, Some(name)),
            None => format!("{}/{}", self.namespace, self.id),
        };
        format!("{}{}", title.escape_debug(), if self.terms.of_execs { "'s execs" } else { "" })
    }

    /// The container as placement sees it.
    pub fn placed(&self) -> PlacedContainer {
        PlacedContainer { name: self.name(), placement: self.placement.clone() }
    }
}

impl Terms {
    pub(crate) fn has_host_values(&self) -> bool {
        self.quiet || self.wake_latency.is_some()
    }

    pub(crate) fn cpuset_cgroup(&self, container: &CgroupPath) -> CgroupPath {
        if self.execs.is_some() { Part::Init.of(container) } else { container.clone() }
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

    /// How long it still runs.
    pub(crate) fn remaining(self) -> Duration {
        Duration::from_millis(if self.is_running() { self.until.saturating_sub(now()) } else { 0 })
    }
}

/// A name for a new file that sorts after those made before it, whatever the wall clock does.
pub(crate) fn sequential_file_name() -> String {
    let time = clock_gettime(ClockId::Boottime);
    format!("{:012}{:09}.{}.json", time.tv_sec, time.tv_nsec, std::process::id())
}

fn now() -> u64 {
    let time = clock_gettime(ClockId::Boottime);
    time.tv_sec as u64 * 1000 + time.tv_nsec as u64 / 1_000_000
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
