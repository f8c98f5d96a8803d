//! Why a reservation has the CPUs that it has, in sentences for `berth plan`.

use berth_config::CpuSet;
use berth_config::request::{CoreType, Near, Numa};

use crate::locality::Locality;
use crate::request::Constraints;
use crate::topology::Topology;

/// `cpus` have been chosen under `constraints`, which has the nodes of `near`.
pub fn explain(
    topology: &Topology,
    locality: &Locality,
    constraints: &Constraints,
    near: Option<&Near>,
    cpus: &CpuSet,
) -> Vec<String> {
    let on_node = |(&node, own): (&u32, &CpuSet)| own.intersects(cpus).then_some(node);
    let nodes = CpuSet::from_iter(locality.nodes.iter().filter_map(on_node));
    let count =
        |groups: &[CpuSet], noun| match groups.iter().filter(|it| it.intersects(cpus)).count() {
            0 | 1 => format!("1 {noun}"),
            several => format!("{several} {noun}s"),
        };
    let extent = format!(
        "{} and {}",
        count(&Vec::from_iter(locality.nodes.values().cloned()), "NUMA node"),
        count(&locality.caches, "last-level cache")
    );
    let of_near = near.map(|near| match &constraints.near {
        wanted if wanted.is_empty() => format!("The kernel names no NUMA node for {near}."),
        wanted if nodes.is_subset(wanted) => format!("They are near {near}, on NUMA node {nodes}."),
        wanted => format!("They are not all near {near}: NUMA node {wanted} has too few that fit."),
    });
    let of_timer = constraints.is_quiet.then(|| match &locality.nohz_full {
        all if cpus.is_subset(all) => {
            "They are nohz_full CPUs, which isolation=quiet prefers.".to_owned()
        }
        all if all.is_empty() => "The host has no nohz_full CPUs to prefer.".to_owned(),
        all => format!("Too few of the nohz_full CPUs {all} fit."),
    });
    let of_isolcpus = cpus.intersects(&topology.isolated).then(|| {
        format!(
            "The kernel balances no load among {}, which isolcpus names.",
            cpus & &topology.isolated
        )
    });
    let of_extent = match constraints.numa {
        Numa::Spread => format!("They are spread over {extent}."),
        _ => format!(
            "They take {} in {extent}, the fewest that fit.",
            count(&topology.cores, "core")
        ),
    };
    let of_kind = of_kind(locality, constraints.core_type, cpus);
    [of_near, of_timer, of_kind, Some(of_extent), of_isolcpus].into_iter().flatten().collect()
}

fn of_kind(locality: &Locality, asked: Option<CoreType>, cpus: &CpuSet) -> Option<String> {
    let (fastest, slowest) = (locality.kinds.first()?, locality.kinds.last()?);
    Some(match asked {
        Some(CoreType::Any) => return None,
        Some(kind) => format!("They are {kind} cores, as core-type asks."),
        None if cpus.is_subset(fastest) => "They are of the fastest kind of core.".to_owned(),
        None if cpus.is_subset(slowest) => {
            "They are efficiency cores: too few faster ones fit.".to_owned()
        }
        None if locality.kinds.iter().any(|kind| cpus.is_subset(kind)) => {
            "They are of the fastest kind of core of which enough fit.".to_owned()
        }
        None => "They mix kinds of core: too few of any one kind fit.".to_owned(),
    })
}
