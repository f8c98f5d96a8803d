//! Fetches the exec and output counters that each container's shim keeps.

use std::io;
use std::time::Duration;

use berth_io::StreamCounters;
use serde::Deserialize;

use crate::inventory::Container;
use crate::shim_client::ShimClient;

/// A shim's response. The shim may be of an earlier release, so a new field needs a default.
#[derive(Debug, Clone, Deserialize)]
pub struct Counters {
    pub execs: ExecCounters,
    /// The pids of the execs that are running, and so not yet counted.
    pub running: Vec<u32>,
    /// The counters of init's stdout and stderr, if the shim reads them.
    pub output: [Option<StreamCounters>; 2],
}

/// The execs that have ended, or could not be started.
#[derive(Debug, Clone, Copy, Deserialize)]
pub struct ExecCounters {
    pub count: u64,
    pub failures: u64,
    pub cpu: Duration,
    pub peak_bytes: Option<u64>,
}

/// The counters of each container, in order. `None` if it has no shim (it was placed by the hooks),
/// or if its shim does not respond or is of a release without counters.
pub fn fetch(
    containers: &[Container],
    client: &dyn ShimClient,
) -> io::Result<Vec<Option<Counters>>> {
    let addresses = Vec::from_iter(containers.iter().map(Container::shim_address));
    let mut responses =
        client.counters(&Vec::from_iter(addresses.iter().flatten().cloned()))?.into_iter();
    let mut next = || serde_json::from_slice(&responses.next()??).ok();
    Ok(addresses.iter().map(|address| address.as_ref().and_then(|_| next())).collect())
}
