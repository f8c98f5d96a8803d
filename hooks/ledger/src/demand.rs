//! A request for a reservation, in the terms of placement.

use berth_cgroups::Cgroup;
use berth_config::request::Reservation;
use berth_placement::{Constraints, CpuRequest};
use serde::{Deserialize, Serialize};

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
    pub fn new(claims: &Claims<'_>, plan: &Plan, cgroup: &Cgroup) -> Result<Self, Error> {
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
        constraints.requested = plan.requested;
        constraints.is_adopted = plan.is_adopted;
        Ok(Self { request, constraints, hold: plan.hold.as_ref().map(|hold| hold.name.clone()) })
    }
}
