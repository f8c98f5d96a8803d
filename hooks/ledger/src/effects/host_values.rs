//! The [host's values](crate::host_values) that `berth.isolation=quiet` and `berth.wake-latency` change.

use std::fmt;

use berth_config::CpuSet;
use berth_sys::describe;
use berth_sys::interrupts::Source;

use super::interface::{Effect, Released};
use crate::claim::Claim;
use crate::claims::Claims;
use crate::error::Error;
use crate::host_values::Update;

pub struct HostValues;

pub struct Change {
    update: Update,
    /// The claim that is being added, if it has asked for any of them.
    asked_by: Option<Claim>,
}

impl Effect for HostValues {
    type Change = Change;

    fn desired(&self, claims: &Claims<'_>, claim: &Claim) -> Result<Vec<Change>, Error> {
        let asked_by = claim.terms.has_host_values().then(|| claim.clone());
        Ok(Vec::from_iter(Update::of(claims)?.map(|update| Change { update, asked_by })))
    }

    fn restored(&self, claims: &Claims<'_>, _: &[Released]) -> Result<Vec<Change>, Error> {
        Ok(Vec::from_iter(Update::of(claims)?.map(|update| Change { update, asked_by: None })))
    }

    /// No container fails for what another has asked for.
    fn apply(&self, Change { update, asked_by }: &Change) -> Result<(), Error> {
        let failures = match (update.apply(), asked_by) {
            (Err(error), None) => {
                log::warn!("update the host's interrupts and idle states: {}", describe(&error));
                return Ok(());
            }
            (failures, _) => failures?,
        };
        for (object, source) in failures {
            let is_fatal = asked_by.as_ref().is_some_and(|claim| object.is_essential_to(claim));
            match (Error::HostValue { object: object.to_string(), source }) {
                error if is_fatal => return Err(error),
                error => log::warn!("{}", describe(&error)),
            }
        }
        if let Some(claim) = asked_by.as_ref().filter(|claim| claim.terms.quiet) {
            if !berth_sys::sees_kernel_threads() {
                log::warn!("{}: kernel threads cannot be moved from a PID namespace", claim.name());
            }
            let left = immovable_interrupts(&claim.placement.cpus)?;
            if !left.is_empty() {
                let (name, left) = (claim.name(), left.join(", "));
                log::warn!(
                    "{name}: the kernel lets nobody move the interrupts {left}; see berth doctor"
                );
            }
        }
        Ok(())
    }
}

fn immovable_interrupts(cpus: &CpuSet) -> Result<Vec<String>, Error> {
    let is_left = |source: &Source| {
        source.irq().is_some_and(|irq| {
            !irq.is_movable() && irq.target().is_some_and(|it| it.intersects(cpus))
        })
    };
    let left = Source::hardware()?.into_iter().filter(is_left);
    Ok(left.map(|Source { label, name, .. }| format!("{label} ({name})")).collect())
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("update the host's interrupts and idle states")
    }
}
