//! Whether the engines that are running would find berth, and pass annotations to it.

use std::path::{Path, PathBuf};
use std::process::Command;

use super::{Check, Finding, docker, handlers};
use crate::program::is_program;
use crate::tool::setup::daemon::{Daemon, output};
use crate::{BINARY, VERSION};

const CONTAINERD: Check = Check("containerd");

pub fn check() -> Vec<Finding> {
    let dockerds = Daemon::all("dockerd");
    // Docker's containerd may serve CRI to nobody.
    let expects_pods = dockerds.is_empty() || !Daemon::all("kubelet").is_empty();
    let mut findings = Vec::new();
    for daemon in Daemon::all("containerd") {
        findings.push(shim(&daemon));
        findings.extend(handlers::check(&daemon, expects_pods));
    }
    if findings.is_empty() {
        let fix = "start it, unless this node has only berth's hooks";
        findings.push(CONTAINERD.warn("containerd is not running", fix));
    }
    findings.extend(dockerds.iter().flat_map(docker::check));
    findings
}

/// containerd looks on its own `PATH`, and then beside itself.
fn shim(Daemon { process, .. }: &Daemon) -> Finding {
    let path = process.variable("PATH").unwrap_or_default();
    let beside: Option<PathBuf> = std::fs::read_link(format!("/proc/{}/exe", process.pid)).ok();
    let places = std::env::split_paths(&path).map(|dir| dir.join(BINARY));
    let mut places = places.chain(beside.map(|it| it.with_file_name(BINARY)));
    let Some(shim) = places.find(|it| is_program(it)) else {
        let message = format!("containerd (pid {}) would not find {BINARY}", process.pid);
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
    Some(output(Command::new(shim).arg("-v")).ok()?.strip_prefix(BINARY)?.trim().to_owned())
}
