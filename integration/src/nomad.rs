//! A Nomad agent on top of a test environment's Docker.

use anyhow::{Context, Result};

use crate::{CommandOutput, Daemon, Docker, IMAGE, eventually, read_example};

/// A single agent that is both server and client, and contacts no outside service.
const AGENT: &str = r#"
data_dir = "/var/lib/nomad"
bind_addr = "127.0.0.1"
disable_update_check = true
advertise {
  http = "127.0.0.1"
  rpc = "127.0.0.1"
  serf = "127.0.0.1"
}
consul {
  auto_advertise = false
  server_auto_join = false
  client_auto_join = false
}
server {
  enabled = true
  bootstrap_expect = 1
  raft_multiplier = 1
}
client {
  enabled = true
  network_interface = "lo"
  cpu_total_compute = 20000
  options = {
    "fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean,consul,vault"
    "driver.allowlist" = "docker"
  }
}
"#;

/// A running agent.
pub struct Nomad<'a> {
    docker: &'a Docker,
    agent: Option<Daemon>,
}

impl<'a> Nomad<'a> {
    /// Where its allocations are.
    pub const ALLOC_DIR: &'static str = "/var/lib/nomad/alloc";
    /// The docker plugin's configuration: the shipped example, unless a test has written it first.
    pub const PLUGIN_FILE: &'static str = "/run/nomad/plugin.hcl";
    /// The busybox image, by a tag that Nomad does not try to pull.
    pub const IMAGE: &'static str = "berth.test/busybox:1";

    /// Starts an agent, and waits until it can run tasks. `nomad` must be among the environment's
    /// programs.
    pub fn start(docker: &'a Docker) -> Result<Self> {
        docker.docker("tag", &[IMAGE, Self::IMAGE])?.ok()?;
        docker.write("/run/nomad/agent.hcl", AGENT)?;
        if !docker.path(Self::PLUGIN_FILE).exists() {
            docker.write(Self::PLUGIN_FILE, read_example("nomad.hcl")?)?;
        }
        let mut nomad = Self { docker, agent: None };
        nomad.restart().map(|_| nomad)
    }

    /// Stops the agent if it runs, and starts it. Returns its pid when it can run tasks.
    pub fn restart(&mut self) -> Result<u32> {
        self.agent.take().map_or(Ok(()), |agent| self.docker.stop(agent, "INT"))?;
        let agent = self.docker.daemon("nomad", &["nomad", "agent", "-config", "/run/nomad"])?;
        let pid = self.agent.insert(agent).pid;
        let has_driver = || {
            let node = self.run("node status -self -verbose", &[])?.ok()?;
            anyhow::ensure!(
                node.contains("= ready") && node.contains("driver.docker.version"),
                "{node}"
            );
            Ok(pid)
        };
        eventually(has_driver).with_context(|| self.log())
    }

    /// Runs `nomad` with `words`, split at spaces, followed by `rest` as it is.
    pub fn run(&self, words: &str, rest: &[&str]) -> Result<CommandOutput> {
        self.docker
            .run(&[&["nomad"], &words.split_whitespace().collect::<Vec<_>>()[..], rest].concat())
    }

    /// Submits a job, without waiting for it.
    pub fn submit(&self, hcl: &str) -> Result<()> {
        self.docker.write("/run/job.hcl", hcl)?;
        self.run("job run -detach /run/job.hcl", &[])?.ok().map(drop)
    }

    /// Runs a job with one allocation, and returns the id of that when it is running.
    pub fn run_job(&self, name: &str, hcl: &str) -> Result<String> {
        self.submit(hcl)?;
        let running = r#"{{range .}}{{if eq .ClientStatus "running"}}{{.ID}}{{end}}{{end}}"#;
        let allocation = || {
            let id = self.run("job allocs -t", &[running, name])?.ok()?;
            Some(id).filter(|id| id.len() == 36).context("no allocation runs")
        };
        eventually(allocation).with_context(|| self.log())
    }

    fn log(&self) -> String {
        self.docker.sh("tail -n 20 /var/log/nomad.log").unwrap_or_default()
    }
}
