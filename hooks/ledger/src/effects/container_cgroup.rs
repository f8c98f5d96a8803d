//! A container's own cgroup, and its unit's `AllowedCPUs` under the systemd driver.
//!
//! Whoever admits a container creates its cgroup, and whoever deletes it removes that.

use std::fmt;
use std::rc::Rc;

use berth_cgroups::{Cgroup, Driver};
use berth_config::{CgroupPath, CpuSet};

use super::cpuset_writer::CpusetWriter;
use super::interface::{Effect, Released};
use crate::claim::Claim;
use crate::claims::Claims;
use crate::error::Error;
use crate::pool::desired_cpus;

pub struct ContainerCgroup<'a>(pub Rc<CpusetWriter<'a>>);

#[derive(Debug)]
pub enum CgroupState {
    Cpuset { claim: Box<Claim>, cpus: CpuSet },
    Vacated { cgroup: CgroupPath },
    Absent { cgroup: CgroupPath, driver: Driver },
}

impl Effect for ContainerCgroup<'_> {
    type Change = CgroupState;

    fn desired(&self, claims: &Claims<'_>, claim: &Claim) -> Result<Vec<CgroupState>, Error> {
        let cpus = desired_cpus(claims, claim)?;
        Ok(vec![CgroupState::Cpuset { claim: Box::new(claim.clone()), cpus }])
    }

    /// If the `precreate` hook made a cgroup and the container never came, nobody else removes it.
    fn restored(&self, _: &Claims<'_>, released: &[Released]) -> Result<Vec<CgroupState>, Error> {
        let state =
            |Released { cgroup, driver, is_reserved, terms, .. }: &Released| match terms.lease {
                Some(lease) if lease.has_cgroup => {
                    Some(CgroupState::Absent { cgroup: cgroup.clone(), driver: *driver })
                }
                _ => is_reserved.then(|| CgroupState::Vacated { cgroup: cgroup.clone() }),
            };
        Ok(released.iter().filter_map(state).collect())
    }

    fn apply(&self, change: &CgroupState) -> Result<(), Error> {
        match change {
            CgroupState::Cpuset { claim, cpus } => {
                self.0.write_or_defer(claim, cpus, &CpuSet::default())
            }
            CgroupState::Vacated { cgroup } => {
                Ok(Cgroup::new(self.0.layout, cgroup.clone(), Driver::Cgroupfs).vacate()?)
            }
            CgroupState::Absent { cgroup, driver } => {
                Ok(Cgroup::new(self.0.layout, cgroup.clone(), *driver).remove()?)
            }
        }
    }
}

impl fmt::Display for CgroupState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpuset { claim, cpus } => {
                write!(f, "move cgroup {} to CPUs {cpus}", claim.cgroup)
            }
            Self::Vacated { cgroup } => write!(f, "empty the cpuset of cgroup {cgroup}"),
            Self::Absent { cgroup, .. } => write!(f, "remove cgroup {cgroup}"),
        }
    }
}
