//! Admitting a container: from its plan to a claim, a cgroup and an injected spec.

use berth_cgroups::{Cgroup, ScopeStart, Version};
use berth_config::CpuSet;
use berth_config::request::{CoresFull, Scope};
use berth_config::settings::Settings;
use berth_sys::describe;

use crate::claim::Claim;
use crate::decision;
use crate::demand::Demand;
use crate::error::Error;
use crate::events::record_refusal;
use crate::ledger::Ledger;
use crate::plan::{ContainerRef, Plan};
use crate::spec::RawSpec;
use crate::{pod, pool};

impl Ledger<'_> {
    /// The claim that a container in `cgroup` would get now, with the caller as its creator.
    pub fn decide(
        &mut self,
        settings: &Settings,
        container: ContainerRef<'_>,
        plan: &Plan,
        cgroup: &Cgroup,
    ) -> Result<Claim, Error> {
        let claim = decision::decide(&self.claims, settings, container, plan, cgroup, None);
        self.remove_stale_pooled().and(claim)
    }

    /// [`decide`](Self::decide) for a container that is being created. Under `berth.cores-full=wait`
    /// this waits for CPUs, without the lock. A refusal becomes an event.
    pub fn decide_or_wait(
        &mut self,
        settings: &Settings,
        container: ContainerRef<'_>,
        plan: &Plan,
        cgroup: &Cgroup,
    ) -> Result<Claim, Error> {
        let fits = |ledger: &Self| {
            let demand = Demand::new(&ledger.claims, plan, cgroup, None)?;
            decision::fits_empty_host(&ledger.claims, &settings.cores, &demand)
        };
        let decided = match self.decide(settings, container, plan, cgroup) {
            Err(Error::Refused(refusal))
                if plan.may_wait() && refusal.reason.is_shortage() && fits(self)? =>
            {
                log::info!("{} waits for CPUs: {refusal}", container.id);
                self.wait_for_cpus(settings, container, plan, cgroup)
            }
            decided => decided,
        };
        let reason = match &decided {
            Ok(claim) if plan.request.cores_full == CoresFull::Share && plan.unmet.is_none() => {
                claim.terms.unmet.as_ref().map(|unmet| format!("{unmet}; it starts shared"))
            }
            Err(error) if error.is_refusal() => Some(describe(error)),
            _ => None,
        };
        if let Some(reason) = reason {
            let ContainerRef { namespace, id, .. } = container;
            record_refusal(settings, namespace, id, plan.user_name.as_deref(), &reason);
        }
        decided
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
        let claim = self.decide_or_wait(settings, container, plan, cgroup)?;
        let cpus = self.admit_claim(&claim, plan, cgroup, scope_start, spec)?;
        Ok((claim, cpus))
    }

    /// The rest of [`admit`](Self::admit), for a claim that has just been decided.
    pub fn admit_claim(
        &mut self,
        claim: &Claim,
        plan: &Plan,
        cgroup: &Cgroup,
        scope_start: Option<&ScopeStart>,
        spec: &mut RawSpec,
    ) -> Result<CpuSet, Error> {
        let cpus = match claim.execs_claim() {
            None => self.commit_claim(claim, |cpus| cgroup.create(cpus, scope_start))?,
            Some(execs) => {
                // On v2 an empty cpuset stands for the parent's, and conflicts with no sibling's partition.
                let all = match cgroup.version() {
                    Version::V1 => self.claims.cpus_below_parent(cgroup.path())?,
                    Version::V2 => CpuSet::default(),
                };
                let own = self.commit_claim(claim, |_| cgroup.create(&all, scope_start))?;
                self.write_record(&execs)?;
                cgroup.split(&own, &pool::desired_cpus(&self.claims, &execs)?)?;
                self.reconcile_cpuset(claim).map(|()| own)?
            }
        };
        if let (Scope::InPod(name), true) = (spec.scope(), claim.is_reserved()) {
            pod::mark_reserved(cgroup, name);
        }
        plan.inject(spec, claim, &cpus).map(|()| cpus)
    }
}
