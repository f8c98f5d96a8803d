//! Waiting for something to become true.

use std::fmt::Debug;
use std::time::{Duration, Instant};

use anyhow::Result;

/// The timeout of every wait and call: 60 seconds, or `$BERTH_PATIENCE` seconds on a slow host.
pub fn default_timeout() -> Duration {
    let seconds = std::env::var("BERTH_PATIENCE").ok().and_then(|text| text.parse().ok());
    Duration::from_secs(seconds.unwrap_or(60))
}

/// Waits until `read` gives `expected`.
pub fn await_eq<T: PartialEq<E> + Debug, E: Debug>(
    mut read: impl FnMut() -> Result<T>,
    expected: E,
) -> Result<()> {
    eventually(|| {
        let found = read()?;
        anyhow::ensure!(found == expected, "{found:?} is not {expected:?}");
        Ok(())
    })
}

/// Retries `attempt` until it succeeds. After the timeout, returns its last error.
pub fn eventually<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let deadline = Instant::now() + default_timeout();
    loop {
        let began = Instant::now();
        match attempt() {
            Err(_) if Instant::now() < deadline => std::thread::sleep(pause_after(began.elapsed())),
            result => return result,
        }
    }
}

/// In the guest an attempt is slow, and takes the host's CPU from what it waits for.
fn pause_after(attempt: Duration) -> Duration {
    match crate::paths::is_guest() {
        true => (attempt * 3).clamp(Duration::from_millis(50), Duration::from_secs(1)),
        false => Duration::from_millis(10),
    }
}
