//! `berth resize`: choosing a running container's new reservation.

use std::path::Path;

use berth_cgroups::Cgroup;
use berth_config::CpuSet;
use berth_config::request::Resize;
use berth_config::settings::Settings;
use berth_sys::describe;

use crate::claim::Claim;
use crate::decision;
use crate::error::Error;
use crate::events::record_refusal;
use crate::ledger::Ledger;
use crate::plan::{ContainerRef, Plan};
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
        let mut new = Claim { creator: old.creator.clone(), ..decided? };
        new.terms.resized = keys;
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
