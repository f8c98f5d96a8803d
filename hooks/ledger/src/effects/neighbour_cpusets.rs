//! The cpusets of the pinned and shared containers, which leave out every reserved CPU.
//!
//! Under the systemd driver each includes its unit's `AllowedCPUs`. The property and the file are
//! one change: the file is written last, so that it shows whether systemd has been told.

use std::fmt;
use std::rc::Rc;

use berth_config::CpuSet;
use berth_sys::describe;

use super::cpuset_writer::CpusetWriter;
use super::interface::{Effect, Released};
use crate::claim::Claim;
use crate::claims::Claims;
use crate::error::Error;
use crate::pool::SharedPool;

pub struct NeighbourCpusets<'a>(pub Rc<CpusetWriter<'a>>);

pub struct Cpuset {
    pub claim: Claim,
    pub cpus: CpuSet,
    /// The CPUs that have just been released. On v1, child cgroups may be waiting for them.
    pub released: CpuSet,
}

impl Effect for NeighbourCpusets<'_> {
    type Change = Cpuset;

    fn desired(&self, claims: &Claims<'_>, _: &Claim) -> Result<Vec<Cpuset>, Error> {
        let mut pool = SharedPool::new(claims)?;
        let neighbours = claims.pool()?.live.iter();
        neighbours.map(|claim| Cpuset::of(claim, &mut pool, CpuSet::default())).collect()
    }

    fn restored(&self, claims: &Claims<'_>, released: &[Released]) -> Result<Vec<Cpuset>, Error> {
        let mut pool = SharedPool::new(claims)?;
        let released: CpuSet = released.iter().map(|it| &it.cpus).sum();
        let cpuset = |claim: &Claim| {
            Cpuset::of(claim, &mut pool, released.clone())
                .inspect_err(|error| {
                    log::warn!("find CPUs for {}: {}", claim.name(), describe(error))
                })
                .ok()
        };
        Ok(claims.pool()?.live.iter().filter_map(cpuset).collect())
    }

    fn apply(&self, change: &Cpuset) -> Result<(), Error> {
        self.0.write_or_defer(&change.claim, &change.cpus, &change.released)
    }
}

impl Cpuset {
    fn of(claim: &Claim, pool: &mut SharedPool<'_>, released: CpuSet) -> Result<Self, Error> {
        Ok(Self { claim: claim.clone(), cpus: pool.desired_cpus(claim)?, released })
    }
}

impl fmt::Display for Cpuset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "move {} to CPUs {}", self.claim.name(), self.cpus)
    }
}
