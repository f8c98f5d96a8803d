//! Telling a wait from none.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

/// Runs `calls`, which must take less than `seconds`. The guest, which is slow, gets five times that.
pub fn within<T>(seconds: u64, calls: impl FnOnce() -> Result<T>) -> Result<T> {
    let limit = Duration::from_secs(seconds) * if berth_integration::is_guest() { 5 } else { 1 };
    let (began, result) = (Instant::now(), calls()?);
    ensure!(began.elapsed() < limit, "it took {:?}, and the limit is {limit:?}", began.elapsed());
    Ok(result)
}
