//! A request for a reservation, in the terms of placement.

use berth_cgroups::Cgroup;
use berth_config::request::{Balance, Isolation, Reservation};
use berth_placement::{Constraints, CpuRequest, Locality, huge_pages};
use serde::{Deserialize, Serialize};

use crate::claim::Claim;
use crate::claims::Claims;
use crate::error::Error;
use crate::hold_name::HoldName;
use crate::plan::Plan;

/// All that another process needs to tell which CPUs a container would get.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Demand {
    pub request: CpuRequest,
    pub constraints: Constraints,
    pub hold: Option<HoldName>,
}

impl Demand {
    /// `current` is the claim that the container has, if it is being resized.
    pub fn new(
        claims: &Claims<'_>,
        plan: &Plan,
        cgroup: &Cgroup,
        current: Option<&Claim>,
    ) -> Result<Self, Error> {
        let adopted = plan.pinned.clone().filter(|_| plan.is_adopted).map(Reservation::Exact);
        let request = CpuRequest {
            reservation: adopted.or_else(|| plan.request.reservation.clone()),
            pinned: plan.pinned.clone(),
            within: claims.cpus_below_parent(cgroup.path())?,
        };
        let numa = plan.request.numa;
        let of_parent = if numa.binds_memory() { cgroup.mems_of_parent()? } else { None };
        let mut constraints = Constraints::default();
        constraints.smt = plan.request.smt;
        constraints.numa = numa;
        constraints.mems = of_parent.into_iter().chain(plan.mems.clone()).reduce(|a, b| &a & &b);
        constraints.near = plan.near.clone();
        constraints.core_type = plan.request.core_type;
        constraints.is_quiet = plan.isolation == Isolation::Quiet;
        constraints.is_unbalanced = plan.request.balance == Balance::Off;
        if request.reservation.is_some() && !plan.huge_pages.is_empty() {
            let bound = claims
                .reserved
                .iter()
                .filter_map(|it| Some((it.terms.node?, &it.terms.huge_pages)));
            let lacking = huge_pages::nodes_without(&plan.huge_pages, &Vec::from_iter(bound))?;
            // On its present nodes it has its pages already.
            let own = current.map(Claim::reserved_cpus).unwrap_or_default();
            let nodes = Locality::read(&claims.host.online_cpus()?)?.nodes.into_iter();
            let present = nodes.filter(|(_, cpus)| cpus.intersects(&own)).map(|(node, _)| node);
            constraints.without_huge_pages = &lacking - &present.collect();
        }
        constraints.requested = plan.requested;
        constraints.is_adopted = plan.is_adopted;
        Ok(Self { request, constraints, hold: plan.hold.as_ref().map(|hold| hold.name.clone()) })
    }
}
