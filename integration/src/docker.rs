//! dockerd on top of a test environment's containerd.

use std::cell::RefCell;
use std::ops::Deref;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::test_env::SOCKET;
use crate::{
    BERTH, CommandOutput, Daemon, Options, RUNC_PROGRAM, TestEnv, eventually, image, read_example,
};

/// Every Docker that berth is tested with, and the containerd that ships with it.
pub const DOCKERS: [(&str, &str); 2] =
    [("docker-26", "containerd-1.7"), ("docker-28", "containerd-2.1")];

/// A test environment with dockerd and the busybox image. Its runtimes are `runc`, berth's runtime
/// type, the alias `berth` from the shipped example, and the alias `berth-alias`, whose options
/// name the settings file `/run/alias.toml`.
pub struct Docker {
    env: TestEnv,
    daemon: RefCell<Option<Daemon>>,
}

impl Deref for Docker {
    type Target = TestEnv;

    fn deref(&self) -> &TestEnv {
        &self.env
    }
}

impl Docker {
    /// Starts one of [`DOCKERS`].
    pub fn start(versions: (&str, &str)) -> Result<Self> {
        Self::with_programs(versions, &[])
    }

    /// Like [`start`](Self::start), with further programs on `PATH`.
    pub fn with_programs((docker, containerd): (&str, &str), programs: &[&str]) -> Result<Self> {
        let programs = &[&[docker, RUNC_PROGRAM], programs].concat();
        let env = TestEnv::with(Options { containerd, programs, ..Options::default() })?;
        let mut configuration = json!({
            "containerd": SOCKET,
            "bridge": "none",
            "live-restore": true,
            "iptables": false,
            "ip6tables": false,
            "userland-proxy": false,
            "exec-opts": [format!("native.cgroupdriver={}", if env.systemd { "systemd" } else { "cgroupfs" })],
            "runtimes": {"berth-alias": {"runtimeType": BERTH, "options": {"ConfigPath": "/run/alias.toml"}}},
        });
        let example: Value = serde_json::from_str(&read_example("daemon.json")?)?;
        configuration["runtimes"]["berth"] = example["runtimes"]["berth"].clone();
        env.write("/run/docker.json", configuration.to_string())?;
        image::archive(&env)?;
        let docker = Self { env, daemon: RefCell::default() };
        docker.start_dockerd()?;
        docker.docker("load -i", &[image::ARCHIVE])?.ok()?;
        Ok(docker)
    }

    /// Starts dockerd, and waits until it answers.
    pub fn start_dockerd(&self) -> Result<()> {
        let daemon =
            self.env.daemon("dockerd", &["dockerd", "--config-file", "/run/docker.json"])?;
        self.daemon.replace(Some(daemon));
        eventually(|| self.docker("ps", &[])?.ok().map(drop))
            .with_context(|| self.read("/var/log/dockerd.log").unwrap_or_default())
    }

    /// Stops dockerd with the named signal. Its containers keep running.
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

    /// Runs `docker inspect` on a container with a Go template.
    pub fn inspect(&self, name: &str, template: &str) -> Result<String> {
        self.docker("inspect -f", &[template, name])?.ok()
    }

    /// The pid of a container's init.
    pub fn pid(&self, name: &str) -> Result<u32> {
        Ok(self.inspect(name, "{{.State.Pid}}")?.parse()?)
    }

    /// Runs `docker` with `words`, split at spaces, followed by `rest` as it is.
    pub fn docker(&self, words: &str, rest: &[&str]) -> Result<CommandOutput> {
        self.run(&[&["docker"], &words.split_whitespace().collect::<Vec<_>>()[..], rest].concat())
    }
}
