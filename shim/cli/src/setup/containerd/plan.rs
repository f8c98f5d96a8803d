//! Computes and verifies the edits that add or remove berth's handler.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use berth_config::names::SHIM_BINARY;

use super::files::{self, Files, MAIN_NAME, drop_in_dir};
use super::installed::Installed;
use super::load::{load, merge_rules};
use super::paths::main_files;
use super::verify::verify;
use super::view::{CRI_V2, Rules, View, section};
use super::{add, generated, inherit, remove};
use crate::setup::edit::Edit;
use crate::setup::goal::{Goal, NAME};
use crate::setup::programs::find_program;

pub fn plan(path: &Path, goal: Goal) -> Result<Vec<Edit>> {
    let (files, installed) = load(path)?;
    let rules = merge_rules(&files, installed.as_ref());
    let Goal::Add { default } = goal else {
        let (edits, after) = compute_edits(&files, rules, "", goal)?;
        // The files are not validated beforehand, since removing berth may be what fixes them.
        if let Some(installed) = installed.filter(|_| !edits.is_empty()) {
            verify(&after, &installed.view_after(&files, &edits)?, goal)?;
        }
        warn_removed(&files.view(rules), &after);
        return Ok(edits);
    };
    check_is_imported(&files, installed.is_some())?;
    let (edits, after) = compute_edits(&files, rules, &find_program(SHIM_BINARY)?, goal)?;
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

/// Returns the edits and the resulting view, after the checks that need no containerd.
pub fn compute_edits(
    files: &Files,
    rules: Rules,
    shim: &str,
    goal: Goal,
) -> Result<(Vec<Edit>, View)> {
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

/// Rejects a drop-in (a file in a directory such as `conf.d`) that no main file imports, since its
/// effect depends on that file. The exceptions are a host without containerd, and k0s, which merges
/// its drop-ins itself.
pub fn check_is_imported(files: &Files, is_installed: bool) -> Result<()> {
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
        for file in files.all.iter().filter(|it| section(&it.content, CRI_V2).is_object()) {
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
