//! Admitting a container: from its plan to a claim, a cgroup and an injected spec.

use berth_cgroups::{Cgroup, ScopeStart};
use berth_config::CpuSet;
use berth_config::settings::Settings;

use crate::claim::Claim;
use crate::decision;
use crate::error::Error;
use crate::ledger::Ledger;
use crate::plan::{ContainerRef, Plan};
use crate::spec::RawSpec;

impl Ledger<'_> {
    /// The claim that a container in `cgroup` would get now, with the caller as its creator.
    pub fn decide(
        &mut self,
        settings: &Settings,
        container: ContainerRef<'_>,
        plan: &Plan,
        cgroup: &Cgroup,
    ) -> Result<Claim, Error> {
        let claim = decision::decide(&self.claims, settings, container, plan, cgroup);
        self.remove_stale_pooled().and(claim)
    }

    /// Chooses the container's CPUs, clears them if it reserves them, creates `cgroup` with that
    /// cpuset, and writes both into `spec`. Returns its claim, and its CPUs at this moment.
    ///
    /// The claim lasts while this process lives or the cgroup has processes. After a failure,
    /// [`release`](Self::release) and [`Cgroup::remove`] undo whatever was done.
    pub fn admit(
        &mut self,
        settings: &Settings,
        container: ContainerRef<'_>,
        plan: &Plan,
        cgroup: &Cgroup,
        scope_start: Option<&ScopeStart>,
        spec: &mut RawSpec,
    ) -> Result<(Claim, CpuSet), Error> {
        let claim = self.decide(settings, container, plan, cgroup)?;
        let cpus = self.commit_claim(&claim, |cpus| cgroup.create(cpus, scope_start))?;
        plan.inject(spec, &claim, &cpus)?;
        Ok((claim, cpus))
    }
}
