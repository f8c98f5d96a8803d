//! berth's CRI handler in containerd's files.
//!
//! The `files` are merged into a `view`, as the release that is `installed` merges them. `add` and
//! `remove` decide from that view, and `verify` compares it with the view after their edits: first
//! as berth works it out, and then as `containerd config dump` prints it.

mod add;
mod document;
mod files;
mod generated;
mod handler;
mod inherit;
mod installed;
mod remove;
#[cfg(test)]
mod tests;
mod verify;
mod view;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use toml_edit::DocumentMut;

pub use self::files::Files;
use self::files::{MAIN_NAME, drop_in_dir};
pub use self::handler::{Handler, RUNC};
pub use self::installed::Installed;
use self::verify::verify;
use self::view::{CRI_V2, DEFAULT, section as cri_section};
pub use self::view::{Rules, View, is_unset};
use super::daemon::Daemon;
use super::edit::Edit;
use super::{Goal, NAME, sibling};
use crate::BINARY;
use crate::fault::describe;

pub const FILE: &str = "/etc/containerd/config.toml";
/// Under the data directory of k3s or RKE2.
const RANCHER_FILE: &str = "agent/etc/containerd/config.toml";

pub fn file_of(daemon: &Daemon) -> PathBuf {
    daemon.path(&["c", "config"], FILE)
}

/// Those of the running daemons, and the usual ones.
pub fn main_files() -> Vec<PathBuf> {
    let running = Daemon::all("containerd").into_iter().map(|daemon| file_of(&daemon));
    let ranchers =
        ["k3s", "rke2"].map(|it| Path::new("/var/lib/rancher").join(it).join(RANCHER_FILE));
    running.chain([FILE.into()]).chain(ranchers).collect()
}

/// The handler alone, as it suits the files around `path`.
pub fn section(path: &Path, default: bool) -> Result<String> {
    let view = open(path).map(|(files, installed)| files.view(rules(&files, installed.as_ref())));
    let view = view.unwrap_or_else(|error| {
        log::warn!("nothing is copied from the default handler: {path:?}: {}", describe(&error));
        View::merge([], Rules::Replace)
    });
    if view.rules == Rules::Replace && cri_section(&view.merged, CRI_V2)["runtimes"].is_null() {
        log::warn!(
            "containerd 1.x forgets its built-in runc handler once its file has any; --write adds that too"
        );
    }
    print(&view, &sibling(BINARY)?, default)
}

fn print(view: &View, shim: &str, default: bool) -> Result<String> {
    let (handler, mut document) = (inherit::complete(view, shim, default)?, DocumentMut::new());
    inherit::warn(view, &handler, default);
    if default {
        let path = ["plugins", view.plugin(DEFAULT), "containerd", DEFAULT];
        document::set(&mut document, &path, &NAME.into())?;
    }
    let path = ["plugins", view.plugin("runtimes"), "containerd", "runtimes", NAME];
    document::set(&mut document, &path, &handler.table)?;
    Ok(document.to_string())
}

pub(super) fn plan(path: &Path, goal: Goal) -> Result<Vec<Edit>> {
    let (files, installed) = open(path)?;
    let rules = rules(&files, installed.as_ref());
    let Goal::Add { default } = goal else {
        let (edits, after) = edits(&files, rules, "", goal)?;
        // The files need not be sound beforehand: removing berth may be what mends them.
        if let Some(installed) = installed.filter(|_| !edits.is_empty()) {
            verify(&after, &installed.view_after(&files, &edits)?, goal)?;
        }
        warn_removed(&files.view(rules), &after);
        return Ok(edits);
    };
    check_is_imported(&files, installed.is_some())?;
    let (edits, after) = edits(&files, rules, &sibling(BINARY)?, goal)?;
    match &installed {
        Some(installed) if !edits.is_empty() => {
            let dumps = (installed.view(&files)?, installed.view_after(&files, &edits)?);
            // A dump lacks the sections of disabled plugins.
            if after.serves_cri() {
                verify(&dumps.0, &dumps.1, goal)?;
            }
        }
        None if files.all.len() > 1 && rules == Rules::Replace => {
            log::warn!("containerd is not on PATH, so the imports are merged as by containerd 1.x");
        }
        _ => {}
    }
    warn_added(&files, &after, installed.as_ref(), default);
    Ok(edits)
}

fn open(path: &Path) -> Result<(Files, Option<Installed>)> {
    let files = Files::around(path, &main_files());
    let files = match generated::is_template(path) {
        true => files
            .context("change this template by hand; berth setup containerd prints the handler")?,
        false => files?,
    };
    let installed = Installed::find(files.main().path())?;
    Ok((files, installed))
}

/// Without a containerd to ask, those of the oldest one that can read the files.
pub fn rules(files: &Files, installed: Option<&Installed>) -> Rules {
    let newest = files.all.iter().filter_map(|file| file.version()).max();
    installed.map(Installed::rules).unwrap_or(match newest {
        None | Some(..3) => Rules::Replace,
        Some(3) => Rules::Merge,
        Some(_) => Rules::Migrate,
    })
}

/// The edits, checked as far as that takes no containerd, and the view after them.
fn edits(files: &Files, rules: Rules, shim: &str, goal: Goal) -> Result<(Vec<Edit>, View)> {
    let edits = match goal {
        Goal::Add { default } => add::add(files, rules, shim, default)?,
        Goal::Remove => remove::remove(files, rules)?,
    };
    for file in files.all.iter().filter(|file| edits.iter().any(|it| it.file.path == file.path())) {
        generated::check(files, file, rules, goal)?;
    }
    let contents = files.after(&edits).map(|(_, text)| files::parse(text));
    let after = View::merge(contents.collect::<Result<Vec<_>>>().context("the result")?, rules);
    if !edits.is_empty() {
        verify(&files.view(rules), &after, goal)?;
    }
    Ok((edits, after))
}

/// A file in a directory such as `conf.d` is meant as a drop-in, and what one does depends on its
/// main file. It is written without one only for a containerd that is not here, or for k0s, which
/// merges its drop-ins itself.
fn check_is_imported(files: &Files, is_installed: bool) -> Result<()> {
    let path = files.main().path();
    let Some(dir) = drop_in_dir(path).filter(|_| !main_files().iter().any(|it| it == path)) else {
        return Ok(());
    };
    let main = dir.with_file_name(MAIN_NAME);
    ensure!(!main.exists(), "{main:?} does not import it; use --file {}", main.display());
    ensure!(
        !is_installed || dir.ends_with(generated::K0S_DROP_INS),
        "no main file that imports it was found; give that one to --file, or start containerd"
    );
    log::warn!(
        "no main file imports {path:?}, so nothing is copied from the default handler; \
         under containerd 1.x, an import replaces the main file's CRI section"
    );
    Ok(())
}

fn warn_added(files: &Files, after: &View, installed: Option<&Installed>, default: bool) {
    let (before, Some(handler)) = (files.view(after.rules), after.handler(NAME)) else { return };
    inherit::warn(&before, &handler, default);
    if !after.serves_cri() {
        log::warn!("disabled_plugins turns CRI off, so the handler has no effect yet");
    }
    if installed.is_some_and(|it| it.release < (1, 7)) && handler.option("BinaryName").is_some() {
        log::warn!(
            "containerd 1.6 sends berth no options; give BinaryName as berth's engine setting"
        );
    }
    if after.rules == Rules::Merge && after.version() >= 3 {
        for file in files.all.iter().filter(|it| cri_section(&it.content, CRI_V2).is_object()) {
            log::warn!(
                "containerd reads the files as version {}, and so ignores the handlers under {CRI_V2} in {:?}",
                after.version(),
                file.path()
            );
        }
    }
}

fn warn_removed(before: &View, after: &View) {
    if before.default_name() != after.default_name() {
        log::warn!("the default handler is now {:?}", after.default_name());
    }
    for handler in after.handlers().iter().filter(|handler| handler.runs_berth()) {
        log::warn!("the handler {:?} still runs berth; take it out by hand", handler.name);
    }
}
