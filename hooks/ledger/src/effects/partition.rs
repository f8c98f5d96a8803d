//! The cpuset partition of a reservation with `berth.isolation=host` or `quiet`.

use std::fmt;

use berth_cgroups::{Cgroup, Driver, Layout};
use berth_config::{CgroupPath, CpuSet};

use super::interface::{Effect, Released};
use crate::claim::Claim;
use crate::claims::Claims;
use crate::error::Error;

pub struct Partition<'a>(pub &'a Layout);

#[derive(Debug)]
pub enum PartitionState {
    Present { cgroup: CgroupPath, own: CpuSet, idle: CpuSet, unbalanced: CpuSet },
    Absent { cgroup: CgroupPath, cpus: CpuSet },
}

impl Effect for Partition<'_> {
    type Change = PartitionState;

    /// A scope that an OCI runtime has yet to start gets its partition when it is reconciled. A
    /// reservation that shares its CPUs gets it when the other one is released.
    fn desired(&self, claims: &Claims<'_>, claim: &Claim) -> Result<Vec<PartitionState>, Error> {
        if !claim.terms.partition
            || !claims.host.exists(&claim.cpuset_cgroup())
            || !claims.sharing_with(claim).is_empty()
        {
            return Ok(Vec::new());
        }
        Ok(vec![PartitionState::Present {
            cgroup: claim.cpuset_cgroup(),
            own: claim.own_cpus(),
            idle: claim.terms.idle.clone(),
            unbalanced: if claim.terms.unbalanced {
                claim.placement.cpus.clone()
            } else {
                claims.host.isolated_cpus()?
            },
        }])
    }

    fn restored(
        &self,
        _: &Claims<'_>,
        released: &[Released],
    ) -> Result<Vec<PartitionState>, Error> {
        let absent = |it: &Released| PartitionState::Absent {
            cgroup: it.terms.cpuset_cgroup(&it.cgroup),
            cpus: it.cpus.clone(),
        };
        Ok(released.iter().filter(|it| it.terms.partition).map(absent).collect())
    }

    /// systemd has no property for a partition, so the driver does not matter.
    fn apply(&self, change: &PartitionState) -> Result<(), Error> {
        let at = |path: &CgroupPath| Cgroup::new(self.0, path.clone(), Driver::Cgroupfs);
        match change {
            PartitionState::Present { cgroup, own, idle, unbalanced } => {
                Ok(at(cgroup).create_partition(own, idle, unbalanced)?)
            }
            PartitionState::Absent { cgroup, cpus } => Ok(at(cgroup).remove_partition(cpus)?),
        }
    }
}

impl fmt::Display for PartitionState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Present { cgroup, .. } => write!(f, "create the partition of {cgroup}"),
            Self::Absent { cgroup, .. } => write!(f, "remove the partition of {cgroup}"),
        }
    }
}
