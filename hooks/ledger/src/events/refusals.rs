//! Recording and counting the requests for CPUs that were refused.

use std::fs::File;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use berth_config::settings::Settings;
use berth_sys::files::{self, FileError, unless_gone};
use berth_sys::{describe, lock};

use super::event::{Event, Kind};
use super::queue::queue;

const LOCK_TIMEOUT: Duration = Duration::from_millis(100);

/// Queues the event, and counts it. `name` is the one by which users know the container.
pub fn record_refusal(
    settings: &Settings,
    namespace: &str,
    id: &str,
    name: Option<&str>,
    reason: &str,
) {
    let event = Event::new(Kind::Refused, namespace, id, name).because(reason);
    queue(&settings.state_dir, &settings.logs.dir, event);
    increment(&counter(&settings.state_dir))
        .unwrap_or_else(|error| log::warn!("count a refusal: {}", describe(&error)));
}

/// How many there have been since `state_dir` was created.
pub fn count_refusals(state_dir: &Path) -> Result<u64, FileError> {
    let text = unless_gone(files::read(&counter(state_dir)))?;
    Ok(text.and_then(|text| text.trim().parse().ok()).unwrap_or(0))
}

/// The number never gets shorter, so it is overwritten in place.
fn increment(path: &Path) -> Result<(), FileError> {
    let mut locked = lock::acquire(path, LOCK_TIMEOUT)?;
    let mut add_one = || {
        // Closing this would free the lock, so it stays open until the write.
        let (mut reader, mut text) = (File::open(path)?, String::new());
        reader.read_to_string(&mut text)?;
        let count = text.trim().parse().unwrap_or(0_u64).saturating_add(1);
        locked.write_all(format!("{count}\n").as_bytes())
    };
    add_one().map_err(FileError::at("write", path))
}

fn counter(state_dir: &Path) -> PathBuf {
    state_dir.join("refusals")
}
