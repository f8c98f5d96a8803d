//! berth's handlers in a running containerd, and in its files.

use std::path::Path;

use serde_json::Value;

use super::cri::{self, Cri};
use super::{Check, Finding, Status};
use crate::RUNTIME;
use crate::fault::describe;
use crate::program::is_program;
use crate::tool::setup::containerd::{self, Files, Handler, Installed, RUNC, View};
use crate::tool::setup::daemon::Daemon;

const CHECK: Check = Check("kubernetes");
const SOCKET: &str = "/run/containerd/containerd.sock";

/// A node without Kubernetes has no handler, and needs none.
pub fn check(daemon: &Daemon, expects_pods: bool) -> Vec<Finding> {
    let (file, mut findings) = (containerd::file_of(daemon), Vec::new());
    let running = Installed::at(format!("/proc/{}/exe", daemon.process.pid).into()).ok();
    let view = Files::load(&file).map(|it| it.view(containerd::rules(&it, running.as_ref())));
    let view = view.map_err(|error| {
        let message = format!("containerd would not start again: {file:?}: {}", describe(&error));
        findings.push(CHECK.warn(message, "correct the file"));
    });
    let view = view.ok();
    let written =
        view.as_ref().map(|it| Cri { default: it.default_name().into(), handlers: it.handlers() });
    let is_written = written.as_ref().is_some_and(|it| berths(it).next().is_some());
    let address = view.as_ref().and_then(View::address).unwrap_or(SOCKET);
    let socket = daemon.path(&["a", "address"], address);
    let ignores_paths = running.is_some_and(|it| it.release < (1, 7));
    let judge =
        |cri: &Cri| Vec::from_iter(berths(cri).map(|it| judge(it, cri, &file, ignores_paths)));

    let unloaded =
        |why: String| CHECK.warn(why, "look for the cause in containerd's log, and restart it");
    match cri::ask(&socket) {
        Ok(Some(loaded)) => {
            findings.extend(judge(&loaded));
            if let Some(written) = written.as_ref().filter(|it| summary(it) != summary(&loaded)) {
                findings.retain(|finding| finding.status != Status::Ok);
                let message = format!("containerd has not loaded what {file:?} says of berth");
                findings.push(CHECK.warn(message, "restart containerd"));
                findings.extend(judge(written).into_iter().filter(|it| it.status != Status::Ok));
            }
            if expects_pods || is_written || berths(&loaded).next().is_some() {
                findings.push(default(&loaded));
            }
        }
        Ok(None) if view.as_ref().is_none_or(|view| !view.serves_cri()) => {
            findings.extend(written.iter().flat_map(judge));
        }
        Ok(None) if is_written => {
            findings
                .push(unloaded(format!("containerd does not serve CRI, which {file:?} has on")));
        }
        Ok(None) => {}
        Err(error) => {
            findings.push(unloaded(format!("ask containerd at {socket:?}: {}", describe(&error))));
            findings.extend(written.iter().flat_map(judge).filter(|it| it.status != Status::Ok));
        }
    }
    let mut seen = std::collections::HashSet::new();
    findings.retain(|finding| seen.insert(finding.message.clone()));
    findings
}

fn berths(cri: &Cri) -> impl Iterator<Item = &Handler> {
    cri.handlers.iter().filter(|handler| handler.runs_berth())
}

/// What a configuration says of berth, alike whether it comes from the files or from containerd,
/// which adds options with zero values.
fn summary(cri: &Cri) -> Value {
    let describe = |it: &Handler| {
        let options = it.table["options"].as_object().into_iter().flatten();
        let options = Value::from_iter(
            options
                .filter(|(_, value)| !containerd::is_unset(value))
                .map(|(key, value)| (key, value.clone())),
        );
        let is_default = it.name == cri.default;
        let facts = serde_json::json!([
            it.runtime_type(),
            it.path(),
            it.annotations(),
            options,
            is_default
        ]);
        (it.name.clone(), facts)
    };
    berths(cri).map(describe).collect()
}

fn judge(handler: &Handler, cri: &Cri, file: &Path, ignores_paths: bool) -> Finding {
    let (name, lacks, only) = (&handler.name, handler.lacks(), handler.only());
    let fix = |what: &str| format!("{what} in {file:?} or its imports, and restart containerd");
    // containerd 2 tells kubelet the driver of a handler of runc's type.
    let other = [cri.default.as_str(), "runc"].into_iter().filter(|other| other != name);
    let mut other = other.filter_map(|other| cri.handlers.iter().find(|it| it.name == other));
    let other = other.find(|it| it.runtime_type() == RUNC && handler.runtime_type() == RUNC);
    if let Some(path) = handler.path().filter(|path| !is_program(path)) {
        let message = format!("the handler {name:?} names {path:?}, which is not a program");
        CHECK.fail(message, fix("correct runtime_path"))
    } else if handler.runtime_type() != RUNTIME && ignores_paths {
        CHECK.fail(
            format!("containerd 1.6 ignores runtime_path, so the handler {name:?} runs runc"),
            fix(&format!("set its runtime_type to {RUNTIME:?}")),
        )
    } else if !lacks.is_empty() {
        CHECK.fail(
            format!("the handler {name:?} drops annotations, so its pods start unreserved"),
            fix(&format!("add {lacks:?} to its pod_annotations")),
        )
    } else if let Some(other) = other.filter(|it| it.uses_systemd() != handler.uses_systemd()) {
        CHECK.warn(
            format!("the handlers {name:?} and {:?} differ in SystemdCgroup, from which kubelet may take its driver", other.name),
            fix("make them agree"),
        )
    } else if !only.is_empty() {
        CHECK.ok(format!("the handler {name:?} passes only {only:?} of berth's annotations"))
    } else {
        CHECK.ok(format!("the handler {name:?} passes berth's annotations"))
    }
}

fn default(loaded: &Cri) -> Finding {
    let name = &loaded.default;
    match berths(loaded).any(|handler| handler.name == *name) {
        true => CHECK.ok("berth is CRI's default handler"),
        false => CHECK.warn(
            format!("CRI's default handler is {name:?}, whose pods stay on reserved CPUs"),
            "run berth setup containerd --write --default, and restart containerd",
        ),
    }
}
