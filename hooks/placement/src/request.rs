//! What a container asks for.

use berth_config::CpuSet;
use berth_config::request::{CoreType, Numa, Reservation, Smt};
use serde::{Deserialize, Serialize};

/// The CPUs that a container asks for.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CpuRequest {
    /// The CPUs that it wants to reserve, if any.
    pub reservation: Option<Reservation>,
    /// The cpuset in its spec, which also limits the CPUs of a reservation.
    pub pinned: Option<CpuSet>,
    /// The CPUs of its parent cgroup.
    pub within: CpuSet,
}

/// The other inputs to placing a container.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Constraints {
    /// `berth.smt`.
    pub smt: Smt,
    /// `berth.numa`.
    pub numa: Numa,
    /// The NUMA nodes of `berth.near`. Empty if there is no preference.
    pub near: CpuSet,
    /// `berth.core-type`.
    pub core_type: Option<CoreType>,
    /// Whether its isolation is `quiet`.
    pub is_quiet: bool,
    /// Whether it has `berth.balance=off`.
    pub is_unbalanced: bool,
    /// The NUMA nodes that have too few free huge pages for its limits.
    pub without_huge_pages: CpuSet,
    /// The NUMA nodes whose memory the container may use; `None` for all.
    pub mems: Option<CpuSet>,
    /// In a pod, the CPUs that the container requests, which is the most that it may reserve.
    pub requested: Option<usize>,
    /// The CPUs that its whole pod requests, less those that the pod's other containers have reserved.
    pub left_in_pod: Option<usize>,
    /// How many of the free CPUs the device plugin has granted to other containers.
    #[serde(skip)]
    pub granted: usize,
    /// The CPUs of the `kubepods` cgroup. A grant can be met only from these.
    #[serde(skip)]
    pub of_pods: CpuSet,
    /// kubelet or Nomad has chosen the CPUs. berth then ignores its own limits, the `system` CPUs
    /// and the unreserved containers; only another reservation is in the way.
    pub is_adopted: bool,
    /// Whether to place a shared container even if the whole pool is reserved.
    pub may_fall_back: bool,
    /// CPUs that are kept for others. They count as reserved, except for an adopted reservation.
    #[serde(skip)]
    pub held: Vec<Held>,
    /// The CPUs on which the container runs or has run. A reservation has as many of them as it can.
    #[serde(skip)]
    pub keep: CpuSet,
}

/// CPUs on which the pool runs, and that are kept for a container that is yet to come.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Held {
    /// What follows "is held for" in a message.
    pub name: String,
    /// The CPUs, idle siblings included.
    pub cpus: CpuSet,
}

impl Held {
    /// `cpus`, held for `name`.
    pub fn new(name: String, cpus: CpuSet) -> Self {
        Self { name, cpus }
    }
}
