//! Podman with berth's hooks, beside a test environment's containerd.

use anyhow::Result;

use crate::{CommandOutput, SETTINGS, TestEnv, image, read_example};

const HOOK_STAGES: [&str; 3] = ["precreate", "create-runtime", "poststop"];

/// Podman with the busybox image and the hook files as they are shipped.
pub struct Podman<'a>(&'a TestEnv);

impl<'a> Podman<'a> {
    /// Configures Podman for an OCI runtime. Both must be among the environment's programs.
    pub fn install(env: &'a TestEnv, runtime: &str) -> Result<Self> {
        let manager = if env.systemd { "systemd" } else { "cgroupfs" };
        env.sh(&format!(
            r#"for dir in /usr/local/bin /dev/shm /var/cache; do mount -t tmpfs tmpfs $dir; done
            printf '#!/bin/sh\nBERTH_CONFIG={SETTINGS} exec %s "$@"' "$(command -v berth-hook)" >/usr/local/bin/berth-hook
            chmod +x /usr/local/bin/berth-hook
            prefix=$(dirname "$(realpath "$(command -v podman)")")/..
            cat >/run/containers.conf <<END
[containers]
netns = "none"
log_driver = "k8s-file"
default_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]
[engine]
cgroup_manager = "{manager}"
events_logger = "file"
image_copy_tmp_dir = "/run/tmp"
hooks_dir = ["/run/hooks.d"]
conmon_path = ["$prefix/bin/conmon"]
helper_binaries_dir = ["$prefix/lib/podman"]
runtime = "$(command -v {runtime})"
[network]
network_config_dir = "/run/networks"
END"#
        ))?;
        let policy = r#"{"default": [{"type": "insecureAcceptAnything"}]}"#;
        env.write("/run/tmp/.config/containers/policy.json", policy)?;
        for stage in HOOK_STAGES {
            let file = read_example(&format!("hooks.d/berth-{stage}.json"))?;
            env.write(format!("/run/hooks.d/{stage}.json"), file)?;
        }
        image::archive(env)?;
        let podman = Self(env);
        podman.run("load -i", &[image::ARCHIVE])?.ok()?;
        Ok(podman)
    }

    /// Runs `podman` with `words`, split at spaces, followed by `rest` as it is.
    pub fn run(&self, words: &str, rest: &[&str]) -> Result<CommandOutput> {
        let podman = ["env", "CONTAINERS_CONF=/run/containers.conf", "podman"];
        self.0.run(&[&podman, &words.split_whitespace().collect::<Vec<_>>()[..], rest].concat())
    }

    /// Like [`run`](Self::run), but from a cgroup of its own, as in a systemd service. Needs cgroup
    /// v2.
    pub fn run_as_unit(&self, words: &str, rest: &[&str]) -> Result<CommandOutput> {
        let enter = "mkdir /sys/fs/cgroup/unit; echo 0 >/sys/fs/cgroup/unit/cgroup.procs";
        let script =
            format!(r#"{enter}; CONTAINERS_CONF=/run/containers.conf exec podman {words} "$@""#);
        self.0.run(&[&["sh", "-ec", &script, "sh"], rest].concat())
    }

    /// The pid of a container's init.
    pub fn pid(&self, name: &str) -> Result<u32> {
        Ok(self.run("inspect -f {{.State.Pid}}", &[name])?.ok()?.parse()?)
    }
}
