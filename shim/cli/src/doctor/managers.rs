//! Checks that the running container managers would find berth and pass annotations to it.

use std::path::{Path, PathBuf};
use std::process::Command;

use berth_config::names::SHIM_BINARY;
use berth_sys::program::is_program;

use super::finding::{Check, Finding};
use super::{docker, handlers};
use crate::host::daemon::Daemon;
use crate::host::subprocess::output;

const VERSION: &str = env!("CARGO_PKG_VERSION");

const CONTAINERD: Check = Check("containerd");

/// Also returns the sockets of the containerds that serve CRI.
pub fn check() -> (Vec<Finding>, Vec<PathBuf>) {
    let dockerds = Daemon::all("dockerd");
    // On a Docker host without kubelet, nothing uses containerd's CRI.
    let expects_pods = dockerds.is_empty() || !Daemon::all("kubelet").is_empty();
    let (mut findings, mut cri_sockets) = (Vec::new(), Vec::new());
    for daemon in Daemon::all("containerd") {
        findings.push(check_shim(&daemon));
        findings.extend(handlers::check(&daemon, expects_pods, &mut cri_sockets));
    }
    if findings.is_empty() {
        let fix = "start it, unless this host has only berth's hooks";
        findings.push(CONTAINERD.warn("containerd is not running", fix));
    }
    findings.extend(dockerds.iter().flat_map(docker::check));
    (findings, cri_sockets)
}

/// containerd searches its own `PATH`, and then its executable's directory (`resolveRuntimePath`).
fn check_shim(Daemon { process, .. }: &Daemon) -> Finding {
    let path = process.env_var("PATH").unwrap_or_default();
    let executable: Option<PathBuf> = std::fs::read_link(format!("/proc/{}/exe", process.pid)).ok();
    let candidates = std::env::split_paths(&path).map(|dir| dir.join(SHIM_BINARY));
    let mut candidates = candidates.chain(executable.map(|it| it.with_file_name(SHIM_BINARY)));
    let Some(shim) = candidates.find(|it| is_program(it)) else {
        let message = format!("containerd (pid {}) would not find {SHIM_BINARY}", process.pid);
        return CONTAINERD.fail(message, format!("install it in one of {path}"));
    };
    match version(&shim) {
        Some(version) if version == VERSION => CONTAINERD.ok(format!("runs, and finds {shim:?}")),
        Some(version) => CONTAINERD.warn(
            format!("{shim:?} is version {version}, and this program is {VERSION}"),
            "remove the older installation",
        ),
        None => CONTAINERD.fail(format!("{shim:?} does not run"), "install berth again"),
    }
}

fn version(shim: &Path) -> Option<String> {
    Some(output(Command::new(shim).arg("-v")).ok()?.strip_prefix(SHIM_BINARY)?.trim().to_owned())
}
