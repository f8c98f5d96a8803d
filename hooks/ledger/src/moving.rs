//! Giving a running container other CPUs, so that a crash leaves it with the old or the new, whole.
//!
//! A temporary claim reserves both sets, and the neighbours leave them. Then the container's record
//! is replaced, which decides. The temporary claim is released once the container's cpuset matches
//! its record: by the same process or, if that has died, by the next holder of the lock.

use berth_config::CgroupPath;
use berth_placement::{Class, Placement};
use berth_sys::{describe, files};

use crate::cgroup_parent::ParentError;
use crate::claim::{Claim, Moving, Terms};
use crate::discovery;
use crate::effects::OnFailure;
use crate::error::{Error, failpoint};
use crate::events::Event;
use crate::holds::Hold;
use crate::ledger::Ledger;
use crate::process_id::ProcessId;

impl Ledger<'_> {
    /// Replaces the claim of a running container. Either may be a reservation, or both.
    pub(crate) fn move_container(&mut self, old: &Claim, new: &Claim) -> Result<(), Error> {
        let both = self.temporary_claim(old, new)?;
        self.write_record(&both)?;
        self.replace_in_memory(&both);
        let moved = failpoint("move.evict")
            .and_then(|()| self.evict_for(&both))
            .and_then(|()| self.switch_or_restore(old, new, &both));
        self.relock()?;
        failpoint("move.release")?;
        self.claims.reserved.retain(|claim| claim.cgroup != both.cgroup);
        let finished = self.finish_moves(vec![both])?;
        self.release_reservations(&finished)?;
        self.write_deferred_or_warn().and(moved)
    }

    /// A shim of commit 4b80264 cannot finish a move. So the creator is the container's init, and
    /// such a shim leaves the claim alone while the container runs.
    fn temporary_claim(&self, old: &Claim, new: &Claim) -> Result<Claim, Error> {
        let parent = old.cgroup.parent().unwrap_or_else(CgroupPath::root);
        let cgroup =
            parent.join(&format!("{}@move", old.cgroup.leaf())).map_err(ParentError::from)?;
        let unfinished = self.claims.reserved.iter().filter(|claim| claim.moves(old));
        let sets = Vec::from_iter(unfinished.chain([old, new]).map(Claim::reserved_cpus));
        let moving = Moving { from: Box::new(old.clone()), by: ProcessId::current()? };
        let (adopted, in_pod) = (old.terms.adopted.clone(), old.terms.in_pod);
        let quiet = old.terms.quiet || new.terms.quiet;
        Ok(Claim {
            cgroup,
            placement: Placement { class: Class::Reserved, cpus: sets.iter().sum() },
            creator: ProcessId::of(
                discovery::init_of(&old.bundle).unwrap_or_else(std::process::id),
            )?,
            terms: Terms { moving: Some(moving), adopted, in_pod, quiet, ..Terms::default() },
            log_dir: None,
            ..old.clone()
        })
    }

    fn switch_or_restore(&mut self, old: &Claim, new: &Claim, both: &Claim) -> Result<(), Error> {
        // The ledger may have been lost while the lock was not held.
        self.claim(&both.cgroup, &both.bundle)?;
        failpoint("move.switch")?;
        let switched = self.switch(old, new);
        if switched.is_err() {
            self.relock().and_then(|()| self.switch(new, old))?;
        }
        switched
    }

    fn switch(&mut self, from: &Claim, to: &Claim) -> Result<(), Error> {
        // The container may have ended while the lock was not held.
        self.claim(&to.cgroup, &to.bundle)?;
        self.effects.isolation.undo(&self.claims, &[from.into()], OnFailure::Stop)?;
        self.write_record(to)?;
        self.claims.store.remove_other(to)?;
        self.replace_in_memory(to);
        failpoint("move.cpuset")?;
        self.reconcile_cpuset(to)
    }

    fn replace_in_memory(&mut self, claim: &Claim) {
        self.claims.pool.take();
        self.claims.reserved.retain(|other| other.cgroup != claim.cgroup);
        self.claims.reserved.extend(claim.is_reserved().then(|| claim.clone()));
    }

    /// Returns those of the `stale` reservations that can be released. A temporary claim stays
    /// among the live ones while its container's cpuset is deferred, or cannot be written.
    pub(crate) fn finish_moves(&mut self, stale: Vec<Claim>) -> Result<Vec<Claim>, Error> {
        let (moves, mut ended): (Vec<_>, Vec<_>) =
            stale.into_iter().partition(|claim| claim.terms.moving.is_some());
        self.claims.reserved.extend(moves.iter().cloned());
        for both in moves {
            let warn = |error| {
                log::warn!("finish the move of {}: {}", both.name(), describe(&error));
                false
            };
            if self.follow_record(&both).unwrap_or_else(warn) {
                self.claims.reserved.retain(|claim| claim.cgroup != both.cgroup);
                ended.push(both);
            }
        }
        Ok(ended)
    }

    /// Whether a move is under way, or has been left unfinished.
    pub(crate) fn has_moves(&self) -> bool {
        self.claims.reserved.iter().any(|claim| claim.terms.moving.is_some())
    }

    /// Gives the container of a temporary claim the cpuset of its record. Returns whether it has it.
    fn follow_record(&mut self, both: &Claim) -> Result<bool, Error> {
        let Some(Moving { from, .. }) = &both.terms.moving else { return Ok(true) };
        let claim = match self.claim(&from.cgroup, &from.bundle) {
            Ok(claim) if self.claims.host.is_alive(&claim)? => claim,
            Err(error @ Error::File(_)) => return Err(error),
            _ => return Ok(true),
        };
        // After a crash it can have a record in each folder, and then the reservation counts.
        self.claims.store.remove_other(&claim)?;
        self.claims.pool.take();
        let applied = self.effects.container.apply(&self.claims, &claim);
        self.list_deferred(None).and(applied)?;
        if self.is_deferred(&claim)? {
            return Ok(false);
        }
        self.restore_isolation(&claim);
        if (&claim.placement, &claim.terms.idle) != (&from.placement, &from.terms.idle) {
            self.announce_move(from, &claim);
        }
        Ok(true)
    }

    /// The hold follows the container, and ends if that has given its CPUs up.
    fn announce_move(&self, old: &Claim, new: &Claim) {
        let store = &self.claims.store;
        let followed = match (Hold::of(old), Hold::of(new)) {
            (_, Some(hold)) => hold.write(store),
            (Some(hold), None) => files::remove_replaced(&hold.path(store)),
            (None, None) => Ok(()),
        };
        followed.unwrap_or_else(|error| log::warn!("{}", describe(&error)));
        self.record_event(if new.is_reserved() { new } else { old }, Event::resized(old, new));
    }
}
