//! Choosing a running container's new reservation, for `berth resize` or for a pod's in-place resize.

use std::path::Path;

use berth_cgroups::Cgroup;
use berth_config::CpuSet;
use berth_config::request::{CoresFull, Reservation, Resize, Scope};
use berth_config::settings::Settings;
use berth_placement::Reason;
use berth_sys::describe;

use crate::claim::Claim;
use crate::decision;
use crate::error::Error;
use crate::events::record_refusal;
use crate::ledger::Ledger;
use crate::plan::{ContainerRef, Plan};
use crate::pod::{self, SHARES_PER_CPU};
use crate::pod_request::{InPod, PodRequest};
use crate::spec::RawSpec;

impl Ledger<'_> {
    /// Overrides the annotations of a running container with `keys`, and moves it to the CPUs that
    /// follow from them. `spec` is its bundle's, and `mems` are the memory nodes that its container
    /// manager allows it.
    pub fn resize(
        &mut self,
        settings: &Settings,
        cgroup: &Cgroup,
        bundle: &Path,
        spec: &RawSpec,
        mems: Option<CpuSet>,
        keys: &Resize,
    ) -> Result<(), Error> {
        let old = self.claim(cgroup.path(), bundle)?;
        let (names_near, keys) = (keys.has_near(), old.terms.resized.then(keys));
        let decided =
            Plan::of_resize(settings, &old, spec, mems, &keys, names_near).and_then(|plan| {
                self.check_hold_is_not_shared(&old, &plan)?;
                let container = ContainerRef::new(&old.namespace, &old.id, bundle);
                decision::decide(&self.claims, settings, container, &plan, cgroup, Some(&old))
            });
        if let Some(error) = decided.as_ref().err().filter(|error| error.is_refusal()) {
            let reason = format!("resize to {keys}: {}", describe(error));
            record_refusal(settings, &old.namespace, &old.id, old.user_name.as_deref(), &reason);
        }
        let mut new = decided?;
        new.terms.resized = keys;
        self.replace_claim(old, new)
    }

    /// Fits the reservation of a pod's container to the `shares` of an update, which stand for its CPU
    /// request. It shrinks at once, and grows again as far as CPUs are free. Returns whether it changed.
    pub fn follow_request(
        &mut self,
        settings: &Settings,
        cgroup: &Cgroup,
        bundle: &Path,
        spec: &RawSpec,
        mems: Option<CpuSet>,
        shares: u64,
    ) -> Result<bool, Error> {
        let old = self.claim(cgroup.path(), bundle)?;
        let (Scope::InPod(name), Some(pod), None) =
            (spec.scope(), old.cgroup.parent(), &old.terms.adopted)
        else {
            return Ok(false);
        };
        let (mut request, has) = (spec.request()?, old.reserved_cpus().len());
        let requested = (shares / SHARES_PER_CPU).try_into().unwrap_or(usize::MAX);
        let requested = self.claims.host.request_of_pod(&pod).unwrap_or(usize::MAX).min(requested);
        let in_pod = InPod { pod: &pod, name };
        let PodRequest { requested, grant, .. } =
            PodRequest::with_grant(settings, in_pod, spec, requested, &mut request)?;
        let Some(full) = request.reservation.take() else { return Ok(false) };
        let (wanted, must_shrink) = (full.count(), has > requested);
        let counts = match (must_shrink, has) {
            (true, _) => 0..=wanted.min(requested),
            (false, 0) if !pod::has_reserved(&pod, name)? => {
                // It gets what a create would give it, unless it has started shared for life.
                let may_gain = request.cores_full != CoresFull::Share && wanted <= requested;
                wanted..=if may_gain { wanted } else { 0 }
            }
            (false, 0) => 1..=wanted.min(requested),
            (false, _) => old.own_cpus().len() + 1..=wanted.min(requested),
        };
        (request.cores_full, request.reservation_is_targeted) = (CoresFull::Fail, true);
        let decide = |count| {
            let mut request = request.clone();
            request.reservation =
                if count == wanted { Some(full.clone()) } else { Reservation::of(count) };
            let mut plan = Plan::of_running(settings, &old, spec, mems.clone(), request, false)?;
            (plan.requested, plan.grant) = (Some(requested), grant.clone());
            plan.unmet = Some(Reason::AboveRequest { wanted, requested }.to_string());
            self.check_hold_is_not_shared(&old, &plan)?;
            let container = ContainerRef::new(&old.namespace, &old.id, bundle);
            decision::decide(&self.claims, settings, container, &plan, cgroup, Some(&old))
        };
        // If no count can be had, the error is that of the smallest.
        let decided = counts.rev().fold(None, |best: Option<Result<_, _>>, count| {
            best.filter(Result::is_ok).or_else(|| Some(decide(count)))
        });
        match decided {
            None => Ok(false),
            Some(Err(error)) if !must_shrink => {
                log::warn!("{} keeps its {has} reserved CPUs: {}", old.name(), describe(&error));
                Ok(false)
            }
            Some(new) => {
                self.replace_claim(old, new?)?;
                pod::mark_reserved(cgroup, name);
                Ok(true)
            }
        }
    }

    fn replace_claim(&mut self, old: Claim, new: Claim) -> Result<(), Error> {
        let new = Claim { creator: old.creator.clone(), ..new };
        if !old.is_reserved() && !new.is_reserved() {
            return self.write_record(&Claim { placement: old.placement, ..new });
        } else if (&old.placement, &old.terms.idle, old.terms.node)
            == (&new.placement, &new.terms.idle, new.terms.node)
        {
            return self.update_claim(&new).and_then(|()| self.confirm_hold(&new));
        }
        self.move_container(&old, &new)
    }

    fn check_hold_is_not_shared(&self, old: &Claim, plan: &Plan) -> Result<(), Error> {
        let name = old.hold().or(plan.hold.as_ref().map(|hold| &hold.name));
        let is_other_user = |it: &Claim| it.cgroup != old.cgroup && it.hold() == name;
        match name.is_some() && self.claims.reserved.iter().any(is_other_user) {
            true => Err(Error::NotResizable("another running container has its berth.hold")),
            false => Ok(()),
        }
    }
}
