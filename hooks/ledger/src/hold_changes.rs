//! Keeping the files of the holds in line with the claims. A hold has no effect on the host.

use berth_sys::{describe, files};

use crate::claim::Claim;
use crate::error::Error;
use crate::events::{self, Event, Kind};
use crate::holds::{self, Hold, State};
use crate::ledger::Ledger;

impl Ledger<'_> {
    /// Has a container's CPUs outlive it, if it has `berth.hold`. This comes at the end of its
    /// create, so that one that fails leaves no hold.
    pub fn confirm_hold(&mut self, claim: &Claim) -> Result<(), Error> {
        Ok(Hold::of(claim).map_or(Ok(()), |hold| hold.write(&self.claims.store))?)
    }

    /// The holds that no container uses.
    pub fn idle_holds(&self) -> Result<Vec<Hold>, Error> {
        self.claims.idle_holds()
    }

    /// Ends a hold now. `reason` goes into its event.
    pub fn end_hold(&mut self, hold: &Hold, reason: &str) -> Result<(), Error> {
        files::remove_replaced(&hold.path(&self.claims.store))?;
        self.record_event(&hold.last, Event::of(Kind::Released, &hold.last).because(reason));
        Ok(())
    }

    /// Starts the time of the holds whose last container has ended, and removes those that are over.
    /// Returns the claims whose CPUs have just become held. `ended` are being released.
    pub(crate) fn update_holds(&mut self, ended: &[Claim]) -> Result<Vec<Claim>, Error> {
        let mut now_held = Vec::new();
        for (hold, state) in holds::review(&self.claims.store, &self.claims.reserved, ended)? {
            let store = &self.claims.store;
            // On a full disk the file stays as it is, and the next holder of the lock tries again.
            let write = || hold.write(store).inspect_err(|it| log::warn!("{}", describe(it)));
            match state {
                State::InUse | State::Idle => {}
                State::Moved => drop(write()),
                State::NewlyIdle if write().is_err() => {}
                State::NewlyIdle => {
                    self.record_event(&hold.last, Event::held(&hold));
                    now_held.push(hold.last);
                }
                State::Expired => {
                    self.record_event(&hold.last, Event::expired(&hold));
                    files::remove_replaced(&hold.path(store))?;
                }
                State::Ended(reason) => self.end_hold(&hold, &reason)?,
            }
        }
        Ok(now_held)
    }

    /// Queues an event for the log of `claim`, unless an older release has written that.
    pub(crate) fn record_event(&self, claim: &Claim, event: Event) {
        if let Some(log_dir) = &claim.log_dir {
            events::queue(self.claims.store.state_dir(), log_dir, event);
        }
    }
}
