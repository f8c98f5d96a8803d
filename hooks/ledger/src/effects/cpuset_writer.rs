//! The writes to a container's cpuset, and putting off those that can be slow.
//!
//! A write is slow if it takes a call to systemd, or a walk of the child cgroups that a container
//! has made on v1. An effect only notes such a cgroup, and the ledger writes it without its lock.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::time::Duration;

use berth_cgroups::{Cgroup, Layout, Part, Systemd};
use berth_config::{CgroupPath, CpuSet};

use crate::claim::Claim;
use crate::error::Error;

/// The cpusets that effects have put off. [`CpusetWriter`] is the real one, and the tests have a fake.
pub trait DeferredCpusets {
    /// The cgroups that have been put off since the last call.
    fn take(&self) -> BTreeSet<CgroupPath>;

    /// Writes one, whatever its file shows. A walk may take `timeout`, and so may systemd to accept
    /// a connection.
    fn write(
        &self,
        claim: &Claim,
        cpus: &CpuSet,
        systemd: &mut Systemd,
        timeout: Duration,
    ) -> Result<(), Error>;
}

pub struct CpusetWriter<'a> {
    pub layout: &'a Layout,
    deferred: RefCell<BTreeSet<CgroupPath>>,
}

impl<'a> CpusetWriter<'a> {
    pub fn new(layout: &'a Layout) -> Self {
        Self { layout, deferred: RefCell::default() }
    }

    /// `released` are the CPUs that a reservation is giving back.
    pub fn write_or_defer(
        &self,
        claim: &Claim,
        cpus: &CpuSet,
        released: &CpuSet,
    ) -> Result<(), Error> {
        let cgroup = self.cgroup_of(claim);
        let (cpus, is_unknown_to_systemd) = within_managers(claim, &cgroup, cpus)?;
        let is_written = !is_unknown_to_systemd && cgroup.try_set_cpus(&cpus, released)?;
        // A scope without processes is ending, or is reconciled once it has been started.
        if !is_written && (!cgroup.cpuset_needs_systemd() || cgroup.is_populated()?) {
            self.deferred.borrow_mut().insert(claim.cgroup.clone());
        }
        Ok(())
    }

    fn cgroup_of(&self, claim: &Claim) -> Cgroup {
        let cgroup = claim.cgroup_in(self.layout);
        if claim.terms.execs.is_some() { cgroup.part(Part::Init) } else { cgroup }
    }
}

impl DeferredCpusets for CpusetWriter<'_> {
    fn take(&self) -> BTreeSet<CgroupPath> {
        self.deferred.take()
    }

    fn write(
        &self,
        claim: &Claim,
        cpus: &CpuSet,
        systemd: &mut Systemd,
        timeout: Duration,
    ) -> Result<(), Error> {
        let cgroup = self.cgroup_of(claim);
        if cgroup.cpuset_needs_systemd() && cgroup.exists() {
            systemd.connect(timeout).map_err(berth_cgroups::Error::from)?;
        }
        Ok(cgroup.force_cpus(&within_managers(claim, &cgroup, cpus)?.0, systemd, timeout)?)
    }
}

/// Prepares a write of `cpus` to a cgroup that Nomad may have narrowed since they were computed.
/// Returns those to write, and whether systemd has yet to be told of a write of Nomad's.
fn within_managers(claim: &Claim, cgroup: &Cgroup, cpus: &CpuSet) -> Result<(CpuSet, bool), Error> {
    let Some(initial) = &claim.terms.managed else { return Ok((cpus.clone(), false)) };
    let managers = cgroup.managers_cpus(initial)?;
    let cpus =
        Some(managers.limit(cpus)).filter(|it| !it.is_empty()).unwrap_or_else(|| cpus.clone());
    cgroup.save_managers_cpus(&managers, &cpus);
    Ok((cpus, managers.is_new && cgroup.cpuset_needs_systemd()))
}
