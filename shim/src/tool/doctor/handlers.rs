//! berth's handlers in a running containerd, and in its files.

use std::path::Path;

use serde_json::{Value, json};

use super::cri::{self, Cri};
use super::{Check, Finding, Status};
use crate::RUNTIME;
use crate::fault::describe;
use crate::program::is_program;
use crate::tool::setup::containerd::{self, Files, Handler, Installed, RUNC, View};
use crate::tool::setup::daemon::Daemon;

const CHECK: Check = Check("kubernetes");
const SOCKET: &str = "/run/containerd/containerd.sock";
const UNLOADED_FIX: &str = "look for the cause in containerd's log, and restart it";

/// A node without Kubernetes has no handler, and needs none.
pub fn check(daemon: &Daemon, expects_pods: bool) -> Vec<Finding> {
    let file = containerd::file_of(daemon);
    let running = Installed::at(format!("/proc/{}/exe", daemon.process.pid).into()).ok();
    let (view, problem) = read(&file, running.as_ref());
    let mut findings = Vec::from_iter(problem);
    let written =
        view.as_ref().map(|it| Cri { default: it.default_name().into(), handlers: it.handlers() });
    let is_written = written.as_ref().is_some_and(|it| berths(it).next().is_some());
    let ignores_paths = running.is_some_and(|it| it.release < (1, 7));
    let judge =
        |cri: &Cri| Vec::from_iter(berths(cri).map(|it| judge(it, cri, &file, ignores_paths)));

    let address = view.as_ref().and_then(View::address).unwrap_or(SOCKET);
    let socket = daemon.path(&["a", "address"], address);
    // Where containerd and its files disagree, only what is wrong with either is worth telling.
    let disagreement = match cri::ask(&socket) {
        Ok(Some(loaded)) => {
            findings.extend(judge(&loaded));
            if expects_pods || is_written || berths(&loaded).next().is_some() {
                findings.push(default(&loaded));
            }
            let message = format!("containerd has not loaded what {file:?} says of berth");
            let is_stale = written.as_ref().is_some_and(|it| summary(it) != summary(&loaded));
            is_stale.then(|| CHECK.warn(message, "restart containerd"))
        }
        Ok(None) if is_written && view.as_ref().is_some_and(View::serves_cri) => {
            let message = format!("containerd does not serve CRI, which {file:?} has on");
            Some(CHECK.warn(message, UNLOADED_FIX))
        }
        Ok(None) => {
            findings.extend(written.iter().flat_map(judge));
            None
        }
        Err(error) => {
            let message = format!("ask containerd at {socket:?}: {}", describe(&error));
            Some(CHECK.warn(message, UNLOADED_FIX))
        }
    };
    if let Some(disagreement) = disagreement {
        let ahead =
            Vec::from_iter(written.iter().flat_map(judge).filter(|it| !findings.contains(it)));
        findings.insert(0, disagreement);
        findings.extend(ahead);
        findings.retain(|finding| finding.status != Status::Ok);
    }
    findings
}

/// What containerd would make of its files now, and what is wrong with them as a whole.
fn read(main: &Path, running: Option<&Installed>) -> (Option<View>, Option<Finding>) {
    let files = match Files::load(main) {
        Ok(files) => files,
        Err(error) => {
            let message =
                format!("containerd would not start again: {main:?}: {}", describe(&error));
            return (None, Some(CHECK.warn(message, "correct the file")));
        }
    };
    let view = files.view(containerd::rules(&files, running));
    let is_seen = view.handlers().iter().any(Handler::runs_berth);
    let hidden = files.all.iter().find(|file| !is_seen && file.has_berth()).map(|file| {
        CHECK.warn(
            format!(
                "containerd ignores berth's handler in {:?}, for an import or its version",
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

fn berths(cri: &Cri) -> impl Iterator<Item = &Handler> {
    cri.handlers.iter().filter(|handler| handler.runs_berth())
}

/// What a configuration says of berth, alike whether it comes from the files or from containerd,
/// which adds options with zero values.
fn summary(cri: &Cri) -> Value {
    let describe = |it: &Handler| {
        let mut options = it.table["options"].as_object().cloned().unwrap_or_default();
        options.retain(|_, value| !containerd::is_unset(value));
        let is_default = it.name == cri.default;
        let facts = json!([it.runtime_type(), it.path(), it.annotations(), options, is_default]);
        (it.name.clone(), facts)
    };
    berths(cri).map(describe).collect()
}

fn judge(handler: &Handler, cri: &Cri, file: &Path, ignores_paths: bool) -> Finding {
    let (name, lacks, only) = (&handler.name, handler.lacks(), handler.only());
    let fix = |what: &str| format!("{what} in {file:?} or its imports, and restart containerd");
    // containerd 2 tells kubelet the driver of the first handler of runc's type that has options.
    let has_options = handler.table["options"].as_object().is_some_and(|it| !it.is_empty());
    let has_say = handler.runtime_type() == RUNC && (has_options || *name == cri.default);
    let other = [cri.default.as_str(), "runc"].into_iter().filter(|other| other != name);
    let mut other = other.filter_map(|other| cri.handlers.iter().find(|it| it.name == other));
    let other = other.find(|it| has_say && it.runtime_type() == RUNC);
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
