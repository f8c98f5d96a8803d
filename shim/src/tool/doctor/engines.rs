//! Whether the engines that are running would find berth, and pass annotations to it.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::threads::{self, Process};
use super::{Check, Finding};
use crate::program::is_program;
use crate::tool::setup::{containerd, docker};
use crate::{BINARY, RUNTIME, VERSION};

const CONTAINERD: Check = Check("containerd");
const DOCKER: Check = Check("docker");

pub fn check() -> Vec<Finding> {
    // What they name is executed here, so they must be root's, and not in any container.
    let daemons = threads::processes().filter(|it| ["containerd", "dockerd"].contains(&&*it.name));
    let daemons = Vec::from_iter(daemons.filter(Process::is_our_equal));
    let named = |name: &'static str| daemons.iter().filter(move |process| process.name == name);
    let mut findings = Vec::new();
    for daemon in named("containerd") {
        findings.push(shim(daemon));
        findings.extend(handlers(daemon));
    }
    if findings.is_empty() {
        let fix = "start it, unless this node has only berth's hooks";
        findings.push(CONTAINERD.warn("containerd is not running", fix));
    }
    findings
        .extend(named("dockerd").map(|it| runtimes(&it.flag(&["--config-file"], docker::FILE))));
    findings
}

/// containerd looks on its own `PATH`, and then beside itself.
fn shim(daemon: &Process) -> Finding {
    let path = daemon.variable("PATH").unwrap_or_default();
    let beside =
        std::fs::read_link(format!("/proc/{}/exe", daemon.pid)).map(|it| it.with_file_name(BINARY));
    let places = std::env::split_paths(&path).map(|dir| dir.join(BINARY));
    let Some(shim) = places.chain(beside).find(|it| is_program(it)) else {
        let message = format!("containerd (pid {}) would not find {BINARY}", daemon.pid);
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
    Some(banner(shim)?.strip_prefix(BINARY)?.trim().to_owned())
}

fn banner(program: &Path) -> Option<String> {
    String::from_utf8(Command::new(program).arg("-v").stderr(Stdio::null()).output().ok()?.stdout)
        .ok()
}

/// A node without Kubernetes has no handler, and needs none.
fn handlers(daemon: &Process) -> Vec<Finding> {
    let file = daemon.flag(&["-c", "--config"], containerd::FILE);
    let text = std::fs::read_to_string(&file).unwrap_or_default();
    let ignores_paths = || {
        let banner = banner(Path::new(&format!("/proc/{}/exe", daemon.pid))).unwrap_or_default();
        banner.split(' ').any(|word| word.trim_start_matches('v').starts_with("1.6."))
    };
    let check = Check("kubernetes");
    let judge = |containerd::Handler { name, path, has_type, lacks, only }| {
        let fix = |what| format!("{what} in {file:?}, and restart containerd");
        match path.map(PathBuf::from).filter(|path| !is_program(path)) {
            Some(path) => check.fail(
                format!("the handler {name:?} names {path:?}, which is not a program"),
                fix("correct runtime_path"),
            ),
            None if !has_type && ignores_paths() => check.fail(
                format!("containerd 1.6 ignores runtime_path, so the handler {name:?} runs runc"),
                fix(&format!("set its runtime_type to {RUNTIME:?}")),
            ),
            None if !lacks.is_empty() => check.fail(
                format!("the handler {name:?} drops annotations, so its pods start unreserved"),
                fix(&format!("add {lacks:?} to its pod_annotations")),
            ),
            None if !only.is_empty() => check
                .ok(format!("the handler {name:?} passes only {only:?} of berth's annotations")),
            None => check.ok(format!("the handler {name:?} passes berth's annotations")),
        }
    };
    containerd::handlers(&text).into_iter().map(judge).collect()
}

fn runtimes(file: &Path) -> Finding {
    let text = std::fs::read_to_string(file).unwrap_or_default();
    let settings: serde_json::Value =
        serde_json::from_str(text.trim_start_matches('\u{feff}')).unwrap_or_default();
    let default = settings["default-runtime"].as_str().unwrap_or("runc");
    if default == RUNTIME || settings["runtimes"][default]["runtimeType"] == RUNTIME {
        return DOCKER.ok("berth is the default runtime");
    }
    DOCKER.warn(
        format!("the default runtime is {default:?}, whose containers stay on reserved CPUs"),
        format!(
            "run berth setup docker --write, and set \"default-runtime\": \"berth\" in {file:?}"
        ),
    )
}
