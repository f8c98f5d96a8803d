//! The ledger's list of the creates that wait for CPUs, in the order in which they came.

use std::path::{Path, PathBuf};
use std::time::Duration;

use berth_sys::files::{self, FileError};
use serde::{Deserialize, Serialize};

use crate::claim::{Lease, sequential_file_name};
use crate::demand::Demand;
use crate::process_id::ProcessId;
use crate::store::{self, Store};

pub const FOLDER: &str = "waiting";

/// A create under `berth.cores-full=wait`. It counts while its process lives and its time runs.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Waiter {
    /// What to call its container in a message.
    pub title: String,
    pub(crate) process: ProcessId,
    pub(crate) lease: Lease,
    pub(crate) demand: Demand,
}

impl Waiter {
    /// How long it still waits.
    pub fn remaining(&self) -> Duration {
        self.lease.remaining()
    }
}

/// The file for a waiter that comes now.
pub fn new_path(store: &Store) -> PathBuf {
    store.file(FOLDER).join(sequential_file_name())
}

/// The waiters that came before this process, or all if it is none. The holder of the lock removes
/// those that no longer count.
pub fn ahead(store: &Store) -> Result<Vec<Waiter>, FileError> {
    let mut waiters = Vec::new();
    for path in store.files_in(&store.file(FOLDER))? {
        match read(&path) {
            Some(waiter) if waiter.process == ProcessId::current()? => break,
            Some(it) if it.lease.is_running() && it.process.is_alive()? != Some(false) => {
                waiters.push(it)
            }
            _ if store.is_locked() => files::remove(&path)?,
            _ => {}
        }
    }
    Ok(waiters)
}

fn read(path: &Path) -> Option<Waiter> {
    serde_json::from_slice(&files::read_bounded(path, store::MAX_FILE_BYTES).ok()?).ok()
}
