//! What a server has counted for a container, as the `berth` tool asks for it.
//!
//! The tool can be of a later release than the server, so fields are only ever added, with defaults.

use std::time::Duration;

use berth_io::StreamCounters;
use serde::Serialize;

use crate::reaper::ExitInfo;

#[derive(Debug, Clone, Serialize)]
pub struct Counters {
    pub execs: ExecCounters,
    /// The pids of the execs that are running, and so not yet counted.
    pub running: Vec<u32>,
    /// Of init's stdout and stderr, if the server reads them.
    pub output: [Option<StreamCounters>; 2],
}

/// The execs that have ended, or could not be started.
#[derive(Debug, Clone, Copy, Default, Serialize)]
pub struct ExecCounters {
    pub count: u64,
    pub failures: u64,
    pub cpu: Duration,
    /// The most memory that any one of their processes has had resident.
    pub peak_bytes: Option<u64>,
}

impl ExecCounters {
    /// `info` is `None` for an exec that never ran.
    pub(super) fn add(&mut self, info: Option<ExitInfo>) {
        self.count += 1;
        self.failures += u64::from(info.is_none_or(|info| info.exit.status != 0));
        self.cpu += info.map(|info| info.cpu).unwrap_or_default();
        self.peak_bytes = self.peak_bytes.max(info.map(|info| info.peak_bytes));
    }
}
