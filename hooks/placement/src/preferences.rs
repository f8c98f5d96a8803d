//! The CPUs that a reservation is tried on first, when it could have others too.

use berth_config::CpuSet;
use berth_config::request::{CoreType, Numa};

use crate::core_map::CoreMap;
use crate::locality::Locality;
use crate::request::Constraints;
use crate::topology::Topology;

/// The parts of `free` to choose from, the best first. The last is all of it.
pub fn in_order(
    topology: &Topology,
    locality: &Locality,
    core_map: &CoreMap,
    constraints: &Constraints,
    count: usize,
    free: &CpuSet,
) -> Vec<CpuSet> {
    let nohz_full =
        if constraints.is_quiet { locality.nohz_full.clone() } else { CpuSet::default() };
    // The scheduler balances no load across the CPUs of `isolcpus`, so they are a last resort
    // (Documentation/admin-guide/kernel-parameters.txt), unless there is no load to balance.
    let avoided = match count == 1 || constraints.is_unbalanced {
        true => &topology.isolated - &nohz_full,
        false => topology.isolated.clone(),
    };
    let kinds =
        if constraints.core_type == Some(CoreType::Any) { &[] } else { &locality.kinds[..] };
    let mixed_kinds = (2..kinds.len()).map(|fastest| kinds[..fastest].iter().sum());
    // The most important first. Each is given up only after all that follow it have been.
    let preferences = [
        vec![free - &avoided],
        vec![free - &locality.cpus_of_nodes(&constraints.without_huge_pages)],
        vec![locality.cpus_of_nodes(&constraints.near)],
        vec![nohz_full],
        kinds.iter().cloned().chain(mixed_kinds).collect(),
    ];
    let nodes = |cpus: &CpuSet| CpuSet::from_iter(core_map.cores_of(cpus).map(|core| core.node));
    let mut parts = vec![free.clone()];
    for (rank, choices) in preferences.iter().enumerate() {
        let divide = |whole: &CpuSet| {
            let mut parts = Vec::from_iter(choices.iter().map(|choice| choice & whole));
            parts.retain(|part| part.len() >= count && part != whole);
            // A spread leaves out a node only to avoid `isolcpus`.
            parts.retain(|part| {
                constraints.numa != Numa::Spread || rank == 0 || nodes(part) == nodes(whole)
            });
            parts.into_iter().chain([whole.clone()])
        };
        parts = parts.iter().flat_map(divide).collect();
    }
    parts
}
