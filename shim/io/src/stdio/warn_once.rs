//! One warning for a run of consecutive failures.

use std::io;
use std::time::Duration;

/// How often a failed call is retried. No event signals that a disk has space again.
pub const RETRY_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct WarnOnce {
    is_failing: bool,
}

impl WarnOnce {
    /// Logs an error unless the previous result was one too. Returns whether `result` is `Ok`.
    pub fn check(&mut self, result: io::Result<()>, consequence: impl FnOnce() -> String) -> bool {
        if let (Err(error), false) = (&result, self.is_failing) {
            log::warn!("{}: {error}", consequence());
        }
        self.is_failing = result.is_err();
        result.is_ok()
    }
}
