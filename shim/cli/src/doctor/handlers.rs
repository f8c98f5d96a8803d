//! Checks berth's CRI handlers in a running containerd and in its configuration files.

use std::path::{Path, PathBuf};

use berth_config::names::RUNTIME_TYPE;
use berth_sys::describe;
use berth_sys::program::is_program;
use serde_json::{Value, json};

use super::cri::{self, CriConfig};
use super::finding::{Check, Finding, Status};
use crate::host::daemon::Daemon;
use crate::setup::containerd::{self, Files, Handler, Installed, RUNC, View};

const CHECK: Check = Check("kubernetes");
const SOCKET: &str = "/run/containerd/containerd.sock";
const UNLOADED_FIX: &str = "look for the cause in containerd's log, and restart it";

/// A host without Kubernetes has no handler, and needs none. If the daemon serves CRI, its socket is
/// added to `cri_sockets`.
pub fn check(daemon: &Daemon, expects_pods: bool, cri_sockets: &mut Vec<PathBuf>) -> Vec<Finding> {
    let file = containerd::file_of(daemon);
    let running = Installed::at(format!("/proc/{}/exe", daemon.process.pid).into()).ok();
    let (view, problem) = read(&file, running.as_ref());
    let mut findings = Vec::from_iter(problem);
    let configured = view
        .as_ref()
        .map(|it| CriConfig { default: it.default_name().into(), handlers: it.handlers() });
    let is_configured = configured.as_ref().is_some_and(|it| berth_handlers(it).next().is_some());
    let ignores_paths = running.is_some_and(|it| it.release < (1, 7));
    let check_all = |cri: &CriConfig| {
        Vec::from_iter(berth_handlers(cri).map(|it| check_handler(it, cri, &file, ignores_paths)))
    };

    let address = view.as_ref().and_then(View::address).unwrap_or(SOCKET);
    let socket = daemon.path(&["a", "address"], address);
    // If the loaded configuration and the files disagree, only problems are reported, from both.
    let disagreement = match cri::query(&socket) {
        Ok(Some(loaded)) => {
            cri_sockets.push(socket);
            findings.extend(check_all(&loaded));
            if expects_pods || is_configured || berth_handlers(&loaded).next().is_some() {
                findings.push(check_default(&loaded));
            }
            let message = format!("containerd has not loaded berth's configuration from {file:?}");
            let is_stale = configured.as_ref().is_some_and(|it| summary(it) != summary(&loaded));
            is_stale.then(|| CHECK.warn(message, "restart containerd"))
        }
        Ok(None) if is_configured && view.as_ref().is_some_and(View::serves_cri) => {
            let message = format!("containerd does not serve CRI, although {file:?} enables it");
            Some(CHECK.warn(message, UNLOADED_FIX))
        }
        Ok(None) => {
            findings.extend(configured.iter().flat_map(check_all));
            None
        }
        Err(error) => {
            let message = format!("ask containerd at {socket:?}: {}", describe(error.as_ref()));
            Some(CHECK.warn(message, UNLOADED_FIX))
        }
    };
    if let Some(disagreement) = disagreement {
        let after_restart = Vec::from_iter(
            configured.iter().flat_map(check_all).filter(|it| !findings.contains(it)),
        );
        findings.insert(0, disagreement);
        findings.extend(after_restart);
        findings.retain(|finding| finding.status != Status::Ok);
    }
    findings
}

/// The configuration that containerd would load now, and any problem with the files as a whole.
fn read(main: &Path, running: Option<&Installed>) -> (Option<View>, Option<Finding>) {
    let files = match Files::load(main) {
        Ok(files) => files,
        Err(error) => {
            let message =
                format!("containerd would not start again: {main:?}: {}", describe(error.as_ref()));
            return (None, Some(CHECK.warn(message, "correct the file")));
        }
    };
    let view = files.view(containerd::merge_rules(&files, running));
    let is_effective = view.handlers().iter().any(Handler::runs_berth);
    let hidden = files.all.iter().find(|file| !is_effective && file.has_berth()).map(|file| {
        CHECK.warn(
            format!(
                "containerd ignores berth's handler in {:?}, because of an import or the file's version",
                file.path()
            ),
            format!(
                "run berth setup containerd --write --file {}, and restart containerd",
                main.display()
            ),
        )
    });
    (Some(view), hidden)
}

fn berth_handlers(cri: &CriConfig) -> impl Iterator<Item = &Handler> {
    cri.handlers.iter().filter(|handler| handler.runs_berth())
}

/// berth's handlers in a form that can be compared between the files and a running containerd,
/// which adds options with zero values.
fn summary(cri: &CriConfig) -> Value {
    let describe = |it: &Handler| {
        let mut options = it.table["options"].as_object().cloned().unwrap_or_default();
        options.retain(|_, value| !containerd::is_unset(value));
        let is_default = it.name == cri.default;
        let fields = json!([it.runtime_type(), it.path(), it.annotations(), options, is_default]);
        (it.name.clone(), fields)
    };
    berth_handlers(cri).map(describe).collect()
}

fn check_handler(handler: &Handler, cri: &CriConfig, file: &Path, ignores_paths: bool) -> Finding {
    let (name, missing, allowed) =
        (&handler.name, handler.missing_patterns(), handler.restricted_patterns());
    let fix = |what: &str| format!("{what} in {file:?} or its imports, and restart containerd");
    // containerd 2 reports to kubelet the cgroup driver of the first handler of runc's type that
    // has options (`getCgroupDriver`).
    let has_options = handler.table["options"].as_object().is_some_and(|it| !it.is_empty());
    let decides_driver = handler.runtime_type() == RUNC && (has_options || *name == cri.default);
    let other = [cri.default.as_str(), "runc"].into_iter().filter(|other| other != name);
    let mut other = other.filter_map(|other| cri.handlers.iter().find(|it| it.name == other));
    let other = other.find(|it| decides_driver && it.runtime_type() == RUNC);
    if let Some(path) = handler.path().filter(|path| !is_program(path)) {
        let message = format!("the handler {name:?} names {path:?}, which is not a program");
        CHECK.fail(message, fix("correct runtime_path"))
    } else if handler.runtime_type() != RUNTIME_TYPE && ignores_paths {
        CHECK.fail(
            format!("containerd 1.6 ignores runtime_path, so the handler {name:?} runs runc"),
            fix(&format!("set its runtime_type to {RUNTIME_TYPE:?}")),
        )
    } else if !missing.is_empty() {
        CHECK.fail(
            format!("the handler {name:?} drops annotations, so its pods start unreserved"),
            fix(&format!("add {missing:?} to its pod_annotations")),
        )
    } else if let Some(other) = other.filter(|it| it.uses_systemd() != handler.uses_systemd()) {
        CHECK.warn(
            format!("the handlers {name:?} and {:?} differ in SystemdCgroup, from which kubelet may take its driver", other.name),
            fix("make them agree"),
        )
    } else if !allowed.is_empty() {
        CHECK.ok(format!("the handler {name:?} passes only {allowed:?} of berth's annotations"))
    } else {
        CHECK.ok(format!("the handler {name:?} passes berth's annotations"))
    }
}

fn check_default(loaded: &CriConfig) -> Finding {
    let name = &loaded.default;
    match berth_handlers(loaded).any(|handler| handler.name == *name) {
        true => CHECK.ok("berth is CRI's default handler"),
        false => CHECK.warn(
            format!("CRI's default handler is {name:?}, whose pods stay on reserved CPUs"),
            "run berth setup containerd --write --default, and restart containerd",
        ),
    }
}
