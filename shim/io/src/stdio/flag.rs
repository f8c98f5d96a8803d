//! A flag by which a stream's task shows the event loop what it is doing.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

#[derive(Default)]
pub struct Flag(AtomicBool);

/// Clears its flag when dropped.
pub struct FlagGuard<'a>(&'a Flag);

impl Flag {
    #[must_use]
    pub fn set(&self) -> FlagGuard<'_> {
        self.0.store(true, SeqCst);
        FlagGuard(self)
    }

    pub fn is_set(&self) -> bool {
        self.0.load(SeqCst)
    }
}

impl Drop for FlagGuard<'_> {
    fn drop(&mut self) {
        self.0.0.store(false, SeqCst);
    }
}
