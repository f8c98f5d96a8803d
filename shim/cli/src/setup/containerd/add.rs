//! Adds berth's handler to the file from which containerd will take it.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use anyhow::{Result, bail, ensure};
use serde_json::Value;
use toml_edit::DocumentMut;

use super::files::{File, Files};
use super::handler::RUNC;
use super::view::{CRI_V2, CRI_V3, DEFAULT, IMAGES, Rules, View, is_unset, section};
use super::{document, inherit};
use crate::setup::edit::Edit;
use crate::setup::goal::NAME;

/// Marks a `runc` handler that setup added. `--remove` looks for this exact text in users' files,
/// so it must not change.
pub const RUNC_COMMENT: &str =
    "\n# Added with berth: containerd 1.x forgets this built-in handler once the file has any.\n";

struct Editor<'a> {
    files: &'a Files,
    view: &'a View,
    /// The files that change, by index.
    documents: BTreeMap<usize, DocumentMut>,
}

pub fn add(files: &Files, rules: Rules, shim: &str, default: bool) -> Result<Vec<Edit>> {
    match files.main().content.get("version").map(Value::as_i64) {
        Some(Some(2..)) => {}
        None if files.main().is_empty() => {}
        None | Some(Some(1)) => bail!(
            "{:?} is in version 1 of the format; bring it to version 2 for Kubernetes. ctr and Docker need no handler",
            files.main().path()
        ),
        Some(_) => bail!("the version of {:?} is not one that containerd has", files.main().path()),
    }
    let view = &files.view(rules);
    let mut editor = Editor { files, view, documents: BTreeMap::new() };
    let handler = inherit::complete(view, shim, default)?;
    if let Some(path) = handler.path().filter(|path| *path != std::path::Path::new(shim)) {
        log::warn!("berth's handler keeps runtime_path = {path:?}; change that to run {shim:?}");
    }
    let present = view.handler(NAME).map(|it| it.table).unwrap_or_default();
    if let Some(keys) = missing_keys(&handler.table, &present) {
        editor.add_handler(&keys)?;
    }
    if default && !view.handler(view.default_name()).is_some_and(|it| it.runs_berth()) {
        ensure!(
            view.legacy_default().is_none(),
            "its default_runtime table overrides {DEFAULT}; move that under runtimes first"
        );
        let (document, plugin) = editor.open(&[DEFAULT])?;
        document::set(document, &["plugins", plugin, "containerd", DEFAULT], &NAME.into())?;
    }
    let edit =
        |(at, document): (usize, DocumentMut)| files.all[at].original.replace(document.to_string());
    Ok(editor.documents.into_iter().filter_map(edit).collect())
}

/// The part of `wanted` that is absent from `present`, or differs there.
fn missing_keys(wanted: &Value, present: &Value) -> Option<Value> {
    let Some(members) = wanted.as_object() else {
        return (wanted != present).then(|| wanted.clone());
    };
    let members =
        members.iter().filter_map(|(key, it)| Some((key, missing_keys(it, &present[key])?)));
    Some(Value::from_iter(members)).filter(|table| !is_unset(table))
}

impl Editor<'_> {
    fn add_handler(&mut self, keys: &Value) -> Result<()> {
        let view = self.view;
        let (document, plugin) = self.open(&["runtimes", NAME])?;
        let path = |name| ["plugins", plugin, "containerd", "runtimes", name];
        let has_none = is_unset(&section(&view.merged, plugin)["runtimes"]);
        if view.rules == Rules::Replace && has_none {
            document::set(
                document,
                &[&path("runc")[..], &["runtime_type"]].concat(),
                &RUNC.into(),
            )?;
            if let Some(table) = document::header(document, &path("runc")) {
                table.decor_mut().set_prefix(RUNC_COMMENT);
            }
        }
        document::set(document, &path(NAME), keys)?;

        let platforms = &view.merged["plugins"][IMAGES]["runtime_platforms"];
        let platform = inherit::base_handler(view).map(|base| &platforms[&base.name]);
        match platform.filter(|it| it.is_object() && platforms[NAME].is_null()) {
            Some(it) => {
                document::set(document, &["plugins", IMAGES, "runtime_platforms", NAME], it)
            }
            None => Ok(()),
        }
    }

    /// The document and the plugin in which a value at `path` of the `containerd` table takes
    /// effect.
    fn open(&mut self, path: &[&str]) -> Result<(&mut DocumentMut, &'static str)> {
        let (Files { all, named, .. }, key) = (self.files, path[0]);
        let (at, reason) = self.choose_file(path);
        let (file, plugin) = (&all[at], self.plugin(&all[at], key));
        let other = file.path();
        if at != *named {
            ensure!(*named == 0, "{reason} {other:?}; use --file {}", other.display());
        }
        let document = match self.documents.entry(at) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                if at != *named {
                    log::warn!(
                        "{reason} {other:?}, so berth goes there; set it up again if a program rewrites that file"
                    );
                }
                let mut text = file.original.text.clone();
                if file.is_empty() {
                    let version = match self.view.rules {
                        Rules::Migrate => all[0].version().unwrap_or(2),
                        Rules::Replace | Rules::Merge => self.view.version(),
                    };
                    text += if text.is_empty() || text.ends_with('\n') { "" } else { "\n" };
                    text += &format!("version = {version}\n");
                }
                entry.insert(text.parse()?)
            }
        };
        Ok((document, plugin))
    }

    /// Chooses the named file if the value takes effect there. Otherwise returns another file, and
    /// the reason for a message.
    fn choose_file(&self, path: &[&str]) -> (usize, &'static str) {
        let (Files { all, named, .. }, key) = (self.files, path[0]);
        if self.view.rules == Rules::Replace {
            let last = all.iter().rposition(|file| !file.content["plugins"][CRI_V2].is_null());
            let reason = "containerd 1.x takes the whole CRI section from one file, which is";
            return (last.unwrap_or(*named), reason);
        }
        // A section of the wrong version would hide the others once the files' versions agree.
        let is_compatible = |file: &File| {
            let plugin = self.plugin(file, key);
            section(&file.content, plugin).is_object()
                || file.version().is_none_or(|version| (version >= 3) == (plugin == CRI_V3))
        };
        let base =
            if is_compatible(&all[*named]) { None } else { all.iter().rposition(is_compatible) };
        let base = base.unwrap_or(*named);
        let sets_path = |file: &File| {
            let section = section(&file.content, self.plugin(file, key));
            !path.iter().fold(section, |table, key| &table[key]).is_null()
        };
        match all.iter().rposition(sets_path).filter(|&last| last > base) {
            Some(last) => (last, "the setting would be overridden by"),
            None => (base, "the files differ in version, and containerd goes by that of"),
        }
    }

    fn plugin(&self, file: &File, key: &str) -> &'static str {
        let version = file.version().or(self.files.main().version()).unwrap_or(2);
        match self.view.rules {
            Rules::Migrate if version < 3 && section(&file.content, CRI_V3)[key].is_null() => {
                CRI_V2
            }
            Rules::Migrate => CRI_V3,
            Rules::Replace | Rules::Merge => self.view.plugin(key),
        }
    }
}
