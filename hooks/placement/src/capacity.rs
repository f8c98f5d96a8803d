//! Which of a host's CPUs can be reserved, and how many.

use berth_config::CpuSet;
use berth_config::settings::Cores;

use crate::topology::Topology;

/// The CPUs that berth never chooses for a reservation.
pub fn system_cpus(topology: &Topology, settings: &Cores) -> CpuSet {
    settings.system.clone().unwrap_or_else(|| topology.default_system())
}

/// How many more CPUs can be reserved while `taken` are reserved or held, so that the shared
/// containers keep one.
pub fn count_reservable(topology: &Topology, settings: &Cores, taken: &CpuSet) -> usize {
    let (system, untaken) = (system_cpus(topology, settings), &topology.online - taken);
    let (free, pool) = (&untaken - &system, &untaken - &topology.isolated);
    let pool_needs_one =
        pool.intersects(&free) && !(settings.share_system && pool.intersects(&system));
    let allowed = settings.max_reserved.map_or(usize::MAX, |max| max.saturating_sub(taken.len()));
    (free.len() - usize::from(pool_needs_one)).min(allowed)
}
