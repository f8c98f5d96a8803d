//! The interface between the ledger and whatever it changes on the host.

use berth_cgroups::Driver;
use berth_config::{CgroupPath, CpuSet};
use berth_sys::describe;

use crate::claim::{Claim, Terms};
use crate::claims::Claims;
use crate::error::Error;

/// One kind of state on the host that follows from the live claims.
///
/// [`desired`](Self::desired) and [`restored`](Self::restored) compute values, and only
/// [`apply`](Self::apply) writes to the host. A value is absolute, not a difference from the present
/// one, so every step is harmless when repeated and when the step before it was interrupted.
pub trait Effect {
    /// A value for one object on the host. Its `Display` says what applying it does.
    type Change: std::fmt::Display;

    /// What `claims` call for, now that `claim` is among them.
    fn desired(&self, claims: &Claims<'_>, claim: &Claim) -> Result<Vec<Self::Change>, Error>;

    /// What `claims` call for, now that those in `released` are not among them. Applying this undoes
    /// their effect.
    fn restored(
        &self,
        claims: &Claims<'_>,
        released: &[Released],
    ) -> Result<Vec<Self::Change>, Error>;

    /// Makes one change.
    fn apply(&self, change: &Self::Change) -> Result<(), Error>;
}

/// What a container has given up. It may have had any part of its effects, or none.
#[derive(Debug, Clone)]
pub struct Released {
    pub cgroup: CgroupPath,
    pub driver: Driver,
    pub is_reserved: bool,
    pub cpus: CpuSet,
    pub terms: Terms,
}

impl Released {
    /// For a container that has no readable record.
    pub fn unrecorded(cgroup: &CgroupPath, cpus: CpuSet, terms: Terms) -> Self {
        Self { cgroup: cgroup.clone(), driver: Driver::Cgroupfs, is_reserved: true, cpus, terms }
    }
}

impl From<&Claim> for Released {
    fn from(claim: &Claim) -> Self {
        let Claim { cgroup, driver, placement, terms, .. } = claim.clone();
        Self { cgroup, driver, is_reserved: claim.is_reserved(), cpus: placement.cpus, terms }
    }
}

/// What becomes of a change that cannot be applied.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OnFailure {
    Stop,
    /// For a release: one object that cannot be restored must not keep the CPUs from all others.
    Warn,
}

/// Effects that are applied in order, and undone in reverse order.
#[derive(Default)]
pub struct EffectList<'a>(Vec<Box<dyn AnyEffect + 'a>>);

impl<'a> EffectList<'a> {
    pub fn with(mut self, effect: impl Effect + 'a) -> Self {
        self.0.push(Box::new(effect));
        self
    }

    /// Applies what `claims` call for, now that `claim` is among them. Stops at a failure.
    pub fn apply(&self, claims: &Claims<'_>, claim: &Claim) -> Result<(), Error> {
        self.0.iter().try_for_each(|effect| effect.apply_desired(claims, claim))
    }

    /// Applies what `claims` call for without `released`.
    pub fn undo(
        &self,
        claims: &Claims<'_>,
        released: &[Released],
        on_failure: OnFailure,
    ) -> Result<(), Error> {
        self.0.iter().rev().try_for_each(|it| it.apply_undo(claims, released, on_failure))
    }
}

/// An [`Effect`] without its type of change, so that different ones fit in one list.
trait AnyEffect {
    fn apply_desired(&self, claims: &Claims<'_>, claim: &Claim) -> Result<(), Error>;

    fn apply_undo(
        &self,
        claims: &Claims<'_>,
        released: &[Released],
        on_failure: OnFailure,
    ) -> Result<(), Error>;
}

impl<E: Effect> AnyEffect for E {
    fn apply_desired(&self, claims: &Claims<'_>, claim: &Claim) -> Result<(), Error> {
        self.desired(claims, claim)?.iter().try_for_each(|change| self.apply(change))
    }

    fn apply_undo(
        &self,
        claims: &Claims<'_>,
        released: &[Released],
        on_failure: OnFailure,
    ) -> Result<(), Error> {
        for change in self.restored(claims, released)? {
            match (self.apply(&change), on_failure) {
                (Err(error), OnFailure::Warn) => log::warn!("{change}: {}", describe(&error)),
                (result, _) => result?,
            }
        }
        Ok(())
    }
}
