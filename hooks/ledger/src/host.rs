//! What the ledger reads from the host. It writes to the host only through its effects.

use std::path::Path;

use berth_cgroups::{Cgroup, Driver, Layout, Version};
use berth_config::{CgroupPath, CpuSet};
use berth_placement::Topology;

use crate::claim::Claim;
use crate::discovery::{self, Found};
use crate::error::Error;
use crate::pod;

/// The host's CPUs, cgroups and processes. [`Layout`] is the real one, and the tests have a fake.
pub trait Host {
    fn online_cpus(&self) -> Result<CpuSet, Error>;

    /// The CPUs that `isolcpus` names.
    fn isolated_cpus(&self) -> Result<CpuSet, Error>;

    /// Whether a cgroup's cpuset may name CPUs that its parent lacks, as on cgroup v2.
    fn allows_wider_children(&self) -> bool {
        false
    }

    /// Whether a claim counts: its cgroup has processes, its creator lives or its lease runs.
    fn is_alive(&self, claim: &Claim) -> Result<bool, Error>;

    fn exists(&self, cgroup: &CgroupPath) -> bool;

    fn is_populated(&self, cgroup: &CgroupPath) -> Result<bool, Error>;

    fn has_children(&self, cgroup: &CgroupPath) -> bool;

    /// Calls `visit` with every cgroup, parents first, but for the children of those for which it
    /// returns false.
    fn search(&self, visit: &mut dyn FnMut(&CgroupPath) -> bool) -> Result<(), Error>;

    /// The containers of the ledger under `state_dir`, as the host shows them. Some may have ended.
    fn discover(&self, state_dir: &Path) -> Result<Vec<Found>, Error>;

    fn effective_cpus(&self, cgroup: &CgroupPath) -> Result<CpuSet, Error>;

    fn cpus_of_parent(&self, cgroup: &CgroupPath) -> Result<CpuSet, Error>;

    /// Those of a claim's CPUs that its container manager has not taken out of its cpuset.
    fn allowed_by_manager(&self, claim: &Claim) -> Result<CpuSet, Error>;

    /// The whole CPUs that a pod requests, if its cgroup shows that.
    fn request_of_pod(&self, pod: &CgroupPath) -> Option<usize>;

    /// Those of `cpus` that are in every ancestor's `cpuset.cpus`.
    fn allowed_by_ancestors(&self, cgroup: &CgroupPath, cpus: CpuSet) -> Result<CpuSet, Error>;

    /// The CPUs of the cgroup's partitions, as the kernel has them.
    fn partition_cpus(&self, cgroup: &CgroupPath) -> Result<CpuSet, Error>;
}

impl Host for Layout {
    fn allows_wider_children(&self) -> bool {
        self.version() == Version::V2
    }

    fn online_cpus(&self) -> Result<CpuSet, Error> {
        Ok(berth_sys::online_cpus()?)
    }

    fn isolated_cpus(&self) -> Result<CpuSet, Error> {
        Ok(Topology::read_outline()?.isolated)
    }

    /// A creator exits only after it has populated the cgroup. So the cgroup is read again after
    /// the creator is seen dead, in case it did both since the first reading.
    fn is_alive(&self, claim: &Claim) -> Result<bool, Error> {
        if let Some(moving) = &claim.terms.moving {
            return Ok(moving.by.is_alive()? != Some(false));
        }
        let cgroup = claim.cgroup_in(self);
        if cgroup.is_populated()? {
            return Ok(true);
        }
        if let Some(lease) = claim.terms.lease {
            // The creator makes the cgroup only after the neighbours have left.
            let is_expected = !lease.has_cgroup
                || cgroup.exists()
                || claim.creator.is_alive()? == Some(true)
                || cgroup.exists();
            return Ok(lease.is_running() && is_expected);
        }
        Ok(match claim.creator.is_alive()? {
            Some(true) => true,
            // On v1, a runtime can have put the container on this path in the cpuset hierarchy alone.
            Some(false) if self.version() == Version::V1 => {
                cgroup.is_populated()? || cgroup.lists_a_process()? == Some(true)
            }
            Some(false) => cgroup.is_populated()?,
            None => cgroup.exists(),
        })
    }

    fn exists(&self, cgroup: &CgroupPath) -> bool {
        at(self, cgroup).exists()
    }

    fn is_populated(&self, cgroup: &CgroupPath) -> Result<bool, Error> {
        Ok(at(self, cgroup).is_populated()?)
    }

    fn has_children(&self, cgroup: &CgroupPath) -> bool {
        at(self, cgroup).has_children()
    }

    fn search(&self, visit: &mut dyn FnMut(&CgroupPath) -> bool) -> Result<(), Error> {
        Ok(at(self, &CgroupPath::root()).search(visit)?)
    }

    fn discover(&self, state_dir: &Path) -> Result<Vec<Found>, Error> {
        discovery::discover(self, state_dir)
    }

    fn effective_cpus(&self, cgroup: &CgroupPath) -> Result<CpuSet, Error> {
        Ok(at(self, cgroup).effective_cpus()?)
    }

    fn cpus_of_parent(&self, cgroup: &CgroupPath) -> Result<CpuSet, Error> {
        Ok(at(self, cgroup).cpus_of_parent()?)
    }

    fn allowed_by_manager(&self, claim: &Claim) -> Result<CpuSet, Error> {
        Ok(match &claim.terms.managed {
            Some(initial) => {
                at(self, &claim.cgroup).managers_cpus(initial)?.limit(&claim.placement.cpus)
            }
            None => claim.placement.cpus.clone(),
        })
    }

    fn request_of_pod(&self, path: &CgroupPath) -> Option<usize> {
        pod::requested_cpus(&at(self, path))
    }

    fn allowed_by_ancestors(&self, cgroup: &CgroupPath, cpus: CpuSet) -> Result<CpuSet, Error> {
        Ok(at(self, cgroup).allowed_by_ancestors(cpus)?)
    }

    fn partition_cpus(&self, cgroup: &CgroupPath) -> Result<CpuSet, Error> {
        Ok(at(self, cgroup).partition_cpus()?)
    }
}

/// Reading a cgroup is the same under either driver.
fn at(layout: &Layout, path: &CgroupPath) -> Cgroup {
    Cgroup::new(layout, path.clone(), Driver::Cgroupfs)
}
