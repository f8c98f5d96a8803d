//! dockerd on top of a bed's containerd.

use std::ops::Deref;

use anyhow::{Context, Result};
use serde_json::json;

use crate::bed::SOCKET;
use crate::{BERTH, Bed, Daemon, Options, Ran, eventually, image};

/// Every Docker that berth is tested with, and the containerd that ships with it.
pub const DOCKERS: [(&str, &str); 2] =
    [("docker-26", "containerd-1.7"), ("docker-28", "containerd-2.1")];

/// A bed with dockerd and the busybox image. Its runtimes are `runc`, berth's full type, and the
/// alias `berth-alias`, whose options name the settings file `/run/alias.toml`.
pub struct Docker {
    bed: Bed,
    _daemon: Daemon,
}

impl Deref for Docker {
    type Target = Bed;

    fn deref(&self) -> &Bed {
        &self.bed
    }
}

impl Docker {
    /// Starts one of [`DOCKERS`].
    pub fn start((docker, containerd): (&str, &str)) -> Result<Self> {
        let bed = Bed::with(Options {
            containerd,
            engines: &[docker, "runc-1.4"],
            ..Options::default()
        })?;
        let configuration = json!({
            "containerd": SOCKET,
            "bridge": "none",
            "iptables": false,
            "ip6tables": false,
            "userland-proxy": false,
            "exec-opts": [format!("native.cgroupdriver={}", if bed.systemd { "systemd" } else { "cgroupfs" })],
            "runtimes": {"berth-alias": {"runtimeType": BERTH, "options": {"ConfigPath": "/run/alias.toml"}}},
        });
        bed.write("/run/docker.json", configuration.to_string())?;
        let daemon = bed.daemon("dockerd", &["dockerd", "--config-file", "/run/docker.json"])?;
        image::archive(&bed)?;
        let docker = Self { bed, _daemon: daemon };
        eventually(|| docker.docker("load -i", &[image::ARCHIVE])?.ok())
            .with_context(|| docker.read("/var/log/dockerd.log").unwrap_or_default())?;
        Ok(docker)
    }

    /// Runs `docker` with `words`, split at spaces, followed by `rest` as it is.
    pub fn docker(&self, words: &str, rest: &[&str]) -> Result<Ran> {
        self.run(&[&["docker"], &words.split_whitespace().collect::<Vec<_>>()[..], rest].concat())
    }
}
