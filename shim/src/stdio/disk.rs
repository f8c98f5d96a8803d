//! Using a disk from the event loop.
//!
//! Linux has no way to wait for a regular file, and a write to a disk that has stalled never
//! returns. So such calls are made on a thread, which ends when they stop coming.

use std::io;
use std::time::Duration;

/// How long that thread waits for more.
pub const THREAD_LINGER: Duration = Duration::from_millis(20);
/// A disk gives no sign when it has room again.
pub const RETRY: Duration = Duration::from_secs(1);

/// Has `job` work on `state`, off the event loop. If the caller is dropped meanwhile, so is the
/// state, on the thread.
pub async fn run<S, T>(state: &mut S, job: impl FnOnce(&mut S) -> T + Send + 'static) -> T
where
    S: Default + Send + 'static,
    T: Send + 'static,
{
    let mut taken = std::mem::take(state);
    let done = tokio::task::spawn_blocking(move || (job(&mut taken), taken)).await;
    let Ok((result, taken)) = done else {
        return std::future::pending().await; // The server is shutting down.
    };
    *state = taken;
    result
}

/// Drops something that may be a file. Closing one can wait for its disk too.
pub fn discard<T: Send + 'static>(file: Option<T>) {
    if let Some((file, runtime)) = file.zip(tokio::runtime::Handle::try_current().ok()) {
        runtime.spawn_blocking(move || drop(file));
    }
}

/// Logs a run of failures once.
#[derive(Default)]
pub struct Complaint(bool);

impl Complaint {
    /// Returns whether `result` is a success.
    pub fn note(&mut self, result: io::Result<()>, consequence: impl FnOnce() -> String) -> bool {
        if let (Err(error), false) = (&result, self.0) {
            log::warn!("{}: {error}", consequence());
        }
        self.0 = result.is_err();
        result.is_ok()
    }
}
