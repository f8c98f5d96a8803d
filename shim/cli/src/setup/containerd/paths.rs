//! Where containerd's main configuration file can be.

use std::path::{Path, PathBuf};

use crate::host::daemon::Daemon;

pub const FILE: &str = "/etc/containerd/config.toml";
/// The path relative to the data directory of k3s or RKE2.
pub const RANCHER_FILE: &str = "agent/etc/containerd/config.toml";

pub fn file_of(daemon: &Daemon) -> PathBuf {
    daemon.path(&["c", "config"], FILE)
}

/// The main files of the running daemons, followed by the default locations.
pub fn main_files() -> Vec<PathBuf> {
    let running = Daemon::all("containerd").into_iter().map(|daemon| file_of(&daemon));
    let rancher_files =
        ["k3s", "rke2"].map(|it| Path::new("/var/lib/rancher").join(it).join(RANCHER_FILE));
    running.chain([FILE.into()]).chain(rancher_files).collect()
}
