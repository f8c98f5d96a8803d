//! Which CPUs a container gets.

use berth_config::{Cores, CpuSet};
pub use berth_placement::{
    Allocation as Grant, Class, Constraints as Conditions, CpuRequest as Demand,
    PlacedContainer as Tenant, Placement, reserved_cpus as reserved,
};
use berth_placement::{Locality, Topology};

pub use super::refusal::{Reason, Refusal};

/// [`grant`] with the default conditions, on a host with one NUMA node and one cache.
#[deprecated(note = "use berth_placement::allocate")]
pub fn place(
    topology: &Topology,
    policy: &Cores,
    tenants: &[Tenant],
    demand: &Demand,
) -> Result<Placement, Refusal> {
    let (locality, conditions) = (Locality::default(), Conditions::default());
    Ok(grant(topology, &locality, policy, tenants, demand, &conditions)?.placement)
}

#[deprecated(note = "use berth_placement::allocate")]
pub fn grant(
    topology: &Topology,
    locality: &Locality,
    policy: &Cores,
    tenants: &[Tenant],
    demand: &Demand,
    conditions: &Conditions,
) -> Result<Grant, Refusal> {
    let settings = policy.clone().into();
    berth_placement::allocate(topology, locality, &settings, tenants, demand, conditions)
        .map_err(Refusal::from_current)
}

#[deprecated(note = "use berth_placement::system_cpus")]
pub fn system(topology: &Topology, policy: &Cores) -> CpuSet {
    berth_placement::system_cpus(topology, &policy.clone().into())
}
