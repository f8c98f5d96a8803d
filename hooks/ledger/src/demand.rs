//! A request for a reservation, in the terms of placement.

use berth_cgroups::Cgroup;
use berth_config::request::{Balance, Isolation, Reservation};
use berth_config::{CgroupPath, CpuSet};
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
    #[serde(default)]
    pub has_grant: bool,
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
        let within = claims.cpus_below_parent(cgroup.path())?;
        let request = CpuRequest {
            reservation: adopted.or_else(|| plan.request.reservation.clone()),
            pinned: plan.pinned.clone().map(|it| claims.fit_to_parent(it, &within)).transpose()?,
            within,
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
        if plan.requested.is_some() && request.reservation.is_some() {
            constraints.left_in_pod = left_in_pod(claims, cgroup.path(), &request);
        }
        constraints.is_adopted = plan.is_adopted;
        let hold = plan.hold.as_ref().map(|hold| hold.name.clone());
        Ok(Self { request, constraints, hold, has_grant: plan.grant.is_some() })
    }
}

/// Whether `other` is of the pod of `cgroup`, and has exactly the CPUs that `request` lists. The two then
/// share them.
pub fn is_same_set_in_pod(other: &Claim, cgroup: &CgroupPath, request: &CpuRequest) -> bool {
    other.is_beside_in_pod(cgroup)
        && request.reservation == Some(Reservation::Exact(other.own_cpus()))
}

/// A container with no request of its own has the shares of its pod's limit (kubelet's
/// `generateLinuxContainerResources`), and the scheduler counts only the pod's request.
fn left_in_pod(claims: &Claims<'_>, cgroup: &CgroupPath, request: &CpuRequest) -> Option<usize> {
    let is_other = |it: &&Claim| {
        it.is_beside_in_pod(cgroup)
            && it.cgroup != *cgroup
            && !is_same_set_in_pod(it, cgroup, request)
    };
    let others = claims.reserved.iter().filter(is_other).filter(|it| it.terms.moving.is_none());
    let reserved: CpuSet = others.map(|claim| &claim.placement.cpus).sum();
    Some(claims.host.request_of_pod(&cgroup.parent()?)?.saturating_sub(reserved.len()))
}
