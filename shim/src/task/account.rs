//! What a server has counted for a container, as the `berth` tool asks for it.
//!
//! The tool can be of a later release than the server, so fields are only ever added, with defaults.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::reaper::Death;
use crate::stdio::Tally;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Account {
    pub execs: Execs,
    /// The pids of the execs that are running, and so not yet counted.
    pub running: Vec<u32>,
    /// Of init's stdout and stderr, if the server reads them.
    pub output: [Option<Tally>; 2],
}

/// The execs that have ended, or could not be started.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Execs {
    pub count: u64,
    pub failures: u64,
    pub cpu: Duration,
    /// The most memory that any one of their processes has had resident.
    pub peak_bytes: Option<u64>,
}

impl Execs {
    /// `death` is `None` for an exec that never ran.
    pub(super) fn add(&mut self, death: Option<Death>) {
        self.count += 1;
        self.failures += u64::from(death.is_none_or(|death| death.exit.status != 0));
        self.cpu += death.map(|death| death.cpu).unwrap_or_default();
        self.peak_bytes = self.peak_bytes.max(death.map(|death| death.peak_bytes));
    }
}
