//! What a container asks for.

use berth_config::CpuSet;
use berth_config::request::{Numa, Reservation, Smt};

/// The CPUs that a container asks for.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CpuRequest {
    /// The CPUs that it wants to reserve, if any.
    pub reservation: Option<Reservation>,
    /// The cpuset in its spec, which also limits the CPUs of a reservation.
    pub pinned: Option<CpuSet>,
    /// The CPUs of its parent cgroup.
    pub within: CpuSet,
}

/// The other inputs to placing a container.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Constraints {
    /// `berth.smt`.
    pub smt: Smt,
    /// `berth.numa`.
    pub numa: Numa,
    /// The NUMA nodes whose memory the container may use; `None` for all.
    pub mems: Option<CpuSet>,
    /// In a pod, the CPUs that the container requests, which is the most that it may reserve.
    pub requested: Option<usize>,
    /// kubelet or Nomad has chosen the CPUs. berth then ignores its own limits, the `system` CPUs
    /// and the unreserved containers; only another reservation is in the way.
    pub is_adopted: bool,
    /// Whether to place a shared container even if the whole pool is reserved.
    pub may_fall_back: bool,
}
