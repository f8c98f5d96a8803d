//! Stopping a test's operation at a chosen step, as if its process had been killed there.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

thread_local!(static STEPS_LEFT: Cell<Option<usize>> = const { Cell::new(None) });

struct Crash;

/// Marks the end of a step: a write to the store or to the host.
pub fn point() {
    match STEPS_LEFT.take() {
        Some(0) => resume_unwind(Box::new(Crash)),
        left => STEPS_LEFT.set(left.map(|left| left - 1)),
    }
}

/// Runs `operation`, and stops it after step number `step`. Returns whether it got that far.
/// Unwinding runs none of the ledger's error handling, and frees its lock as the kernel would.
pub fn after(step: Option<usize>, operation: impl FnOnce()) -> bool {
    STEPS_LEFT.set(step);
    let result = catch_unwind(AssertUnwindSafe(operation));
    STEPS_LEFT.set(None);
    match result {
        Ok(()) => false,
        Err(panic) if panic.is::<Crash>() => true,
        Err(panic) => resume_unwind(panic),
    }
}
