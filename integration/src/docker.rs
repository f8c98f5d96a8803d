//! dockerd on top of a bed's containerd.

use std::cell::RefCell;
use std::ops::Deref;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::bed::SOCKET;
use crate::{BERTH, Bed, Daemon, Options, Ran, eventually, image, read_example};

/// Every Docker that berth is tested with, and the containerd that ships with it.
pub const DOCKERS: [(&str, &str); 2] =
    [("docker-26", "containerd-1.7"), ("docker-28", "containerd-2.1")];

/// A bed with dockerd and the busybox image. Its runtimes are `runc`, berth's full type, and the
/// aliases `berth`, as in the example that is shipped, and `berth-alias`, whose options name the settings file `/run/alias.toml`.
pub struct Docker {
    bed: Bed,
    daemon: RefCell<Option<Daemon>>,
}

impl Deref for Docker {
    type Target = Bed;

    fn deref(&self) -> &Bed {
        &self.bed
    }
}

impl Docker {
    /// Starts one of [`DOCKERS`].
    pub fn start(versions: (&str, &str)) -> Result<Self> {
        Self::beside(versions, &[])
    }

    /// The same, with further engines on `PATH`.
    pub fn beside((docker, containerd): (&str, &str), engines: &[&str]) -> Result<Self> {
        let engines = &[&[docker, "runc-1.4"], engines].concat();
        let bed = Bed::with(Options { containerd, engines, ..Options::default() })?;
        let mut configuration = json!({
            "containerd": SOCKET,
            "bridge": "none",
            "live-restore": true,
            "iptables": false,
            "ip6tables": false,
            "userland-proxy": false,
            "exec-opts": [format!("native.cgroupdriver={}", if bed.systemd { "systemd" } else { "cgroupfs" })],
            "runtimes": {"berth-alias": {"runtimeType": BERTH, "options": {"ConfigPath": "/run/alias.toml"}}},
        });
        let example: Value = serde_json::from_str(&read_example("daemon.json")?)?;
        configuration["runtimes"]["berth"] = example["runtimes"]["berth"].clone();
        bed.write("/run/docker.json", configuration.to_string())?;
        image::archive(&bed)?;
        let docker = Self { bed, daemon: RefCell::default() };
        docker.start_dockerd()?;
        docker.docker("load -i", &[image::ARCHIVE])?.ok()?;
        Ok(docker)
    }

    /// Starts dockerd, and returns when it serves.
    pub fn start_dockerd(&self) -> Result<()> {
        let daemon =
            self.bed.daemon("dockerd", &["dockerd", "--config-file", "/run/docker.json"])?;
        self.daemon.replace(Some(daemon));
        eventually(|| self.docker("ps", &[])?.ok().map(drop))
            .with_context(|| self.read("/var/log/dockerd.log").unwrap_or_default())
    }

    /// Ends dockerd with a signal, by name. Its containers run on.
    pub fn stop_dockerd(&self, signal: &str) -> Result<()> {
        self.stop(self.daemon.take().context("dockerd is not running")?, signal)
    }

    /// Changes settings of dockerd, and restarts it.
    pub fn reconfigure(&self, changes: &[(&str, Value)]) -> Result<()> {
        let mut configuration: Value = serde_json::from_str(&self.read("/run/docker.json")?)?;
        for (key, value) in changes {
            configuration[key] = value.clone();
        }
        self.write("/run/docker.json", configuration.to_string())?;
        self.stop_dockerd("TERM").and_then(|()| self.start_dockerd())
    }

    /// What a Go template gives for a container.
    pub fn inspect(&self, name: &str, template: &str) -> Result<String> {
        self.docker("inspect -f", &[template, name])?.ok()
    }

    /// The pid of a container's init.
    pub fn pid(&self, name: &str) -> Result<u32> {
        Ok(self.inspect(name, "{{.State.Pid}}")?.parse()?)
    }

    /// Runs `docker` with `words`, split at spaces, followed by `rest` as it is.
    pub fn docker(&self, words: &str, rest: &[&str]) -> Result<Ran> {
        self.run(&[&["docker"], &words.split_whitespace().collect::<Vec<_>>()[..], rest].concat())
    }
}
