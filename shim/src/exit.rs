//! How and when a process ended, and the bundle's `berth.exit`, which keeps that for init.

use std::time::SystemTime;

use berth_engine::{Bundle, Error};
use serde::{Deserialize, Serialize};

const FILE: &str = "berth.exit";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    /// Its exit code, or 128 plus the signal that killed it.
    pub status: u32,
    pub at: SystemTime,
}

impl Exit {
    pub fn now(status: u32) -> Self {
        Self { status, at: SystemTime::now() }
    }

    pub fn load(bundle: &Bundle) -> Result<Option<Self>, Error> {
        bundle.read_json(FILE)
    }

    /// For the `delete` command to report, should the server die before containerd asks.
    pub fn save(&self, bundle: &Bundle) -> Result<(), Error> {
        bundle.write_json(FILE, self, 0o600)
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use super::*;

    #[test]
    fn the_file_that_commit_4b80264_wrote_is_read() {
        let bundle = Bundle::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/4b80264"));
        let at = UNIX_EPOCH + Duration::new(1_798_377_296, 247_140_754);
        assert_eq!(Exit::load(&bundle).unwrap(), Some(Exit { status: 3, at }));
    }
}
