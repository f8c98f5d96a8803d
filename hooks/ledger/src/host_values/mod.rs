//! The values of the whole host that reservations change: the affinity of interrupts, workqueues and
//! kernel threads, irqbalance's bans, and the limits on idle states.
//!
//! Each is computed from its original and the live claims, and the original is saved before the first
//! write. A value that berth has not written is someone else's change, and becomes the original.

mod irqbalance;
mod kernel;
mod object;
mod review;
mod saved;
#[cfg(test)]
mod tests;
mod wanted;

use std::path::PathBuf;

use berth_sys::files::FileError;

use self::kernel::RealKernel;
use self::object::Object;
use self::review::{Review, Step};
use self::saved::Saved;
use self::wanted::Wanted;
use crate::claims::Claims;
use crate::detached;
use crate::error::Error;

/// Bringing those values in line with some claims.
pub struct Update {
    state_dir: PathBuf,
    wanted: Wanted,
}

impl Update {
    /// `None` if no claim asks for anything, and nothing is left to restore.
    pub fn of(claims: &Claims<'_>) -> Result<Option<Self>, Error> {
        let state_dir = claims.store.state_dir().to_owned();
        let is_asked = claims.reserved.iter().any(|it| it.terms.has_host_values());
        if !is_asked && !Saved::path(&state_dir).exists() {
            return Ok(None);
        }
        Ok(Some(Self { state_dir, wanted: Wanted::of(claims)? }))
    }

    /// Needs the ledger's lock. Returns the values that could not be read or written.
    pub fn apply(&self) -> Result<Vec<(Object, FileError)>, FileError> {
        let saved = Saved::read(&self.state_dir)?;
        detached::need_watcher(&self.state_dir);
        Review::of(&saved, &RealKernel, &self.wanted)
            .apply(&RealKernel, |it| it.write(&self.state_dir))
    }

    /// Whether [`apply`](Self::apply) would write anything.
    pub fn is_due(&self) -> Result<bool, FileError> {
        let saved = Saved::read(&self.state_dir)?;
        let review = Review::of(&saved, &RealKernel, &self.wanted);
        Ok(!review.steps.is_empty()
            || review.saved != saved
            || saved.values.is_empty() && !self.wanted.asks())
    }

    /// What is not as it should be, in sentences. irqbalance shows a change only after its next pass,
    /// so what it has been told counts.
    pub fn differences(&self) -> Result<Vec<String>, FileError> {
        let saved = Saved::read(&self.state_dir)?;
        let Review { mut steps, failures, .. } = Review::of(&saved, &RealKernel, &self.wanted);
        steps.retain(|step| {
            !matches!(step.object, Object::Irqbalance(_))
                || saved.last_written(&step.object) != Some(&step.to)
        });
        let wrong = steps
            .iter()
            .map(|Step { object, from, to }| format!("{object} is {from:?}, not {to:?}"));
        let unread = failures
            .iter()
            .map(|(object, error)| format!("{object}: {}", berth_sys::describe(error)));
        Ok(wrong.chain(unread).collect())
    }
}
