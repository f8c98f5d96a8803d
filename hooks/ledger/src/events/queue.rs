//! The events that have yet to reach their log: one file each, under `state_dir`.

use std::path::{Path, PathBuf};

use berth_sys::describe;
use berth_sys::files::{self, FileError};
use serde::{Deserialize, Serialize};

use super::event::Event;
use crate::claim::sequential_file_name;
use crate::detached;
use crate::store::{self, Store};

/// While the log cannot be written, only the newest are kept.
pub const MAX_QUEUED: usize = 1024;

#[derive(Serialize, Deserialize)]
pub struct Queued {
    pub log_dir: PathBuf,
    pub event: Event,
}

/// Nothing fails for want of an event, so a failure is only logged.
pub fn queue(state_dir: &Path, log_dir: &Path, event: Event) {
    let add = || {
        for oldest in files_of(state_dir)?.iter().rev().skip(MAX_QUEUED - 1) {
            log::warn!("dropping an event that could not be written to {log_dir:?}");
            files::remove(oldest)?;
        }
        let queued = Queued { log_dir: log_dir.to_owned(), event };
        store::write_file(&dir(state_dir).join(sequential_file_name()), &queued)
    };
    add().unwrap_or_else(|error| log::warn!("record an event: {}", describe(&error)));
    detached::need(detached::WRITE_EVENTS, state_dir);
}

/// The events that have yet to reach the log in `log_dir`, oldest first.
pub fn queued(state_dir: &Path, log_dir: &Path) -> Result<Vec<Event>, FileError> {
    let all = files_of(state_dir)?.into_iter().filter_map(|path| read(&path));
    Ok(all.filter(|it| it.log_dir == log_dir).map(|it| it.event).collect())
}

/// Oldest first.
pub fn files_of(state_dir: &Path) -> Result<Vec<PathBuf>, FileError> {
    Store::unlocked(state_dir).files_in(&dir(state_dir))
}

pub fn read(path: &Path) -> Option<Queued> {
    serde_json::from_slice(&files::read_bounded(path, store::MAX_FILE_BYTES).ok()?).ok()
}

pub fn dir(state_dir: &Path) -> PathBuf {
    state_dir.join("events")
}
