//! Removes berth's handler.

use anyhow::Result;
use serde_json::json;
use toml_edit::DocumentMut;

use super::add::RUNC_COMMENT;
use super::document;
use super::files::{File, Files, parse};
use super::handler::{Handler, RUNC};
use super::view::{CRI_V2, CRI_V3, DEFAULT, IMAGES, Rules, View, section};
use crate::setup::edit::Edit;
use crate::setup::goal::NAME;

/// Removes it from every file if the main file was named, and otherwise only from the named one.
pub fn remove(files: &Files, rules: Rules) -> Result<Vec<Edit>> {
    let view = files.view(rules);
    if view.handler(NAME).is_some_and(|handler| !handler.runs_berth()) {
        return Ok(Vec::new());
    }
    let targets = if files.named == 0 { &files.all[..] } else { &files.all[files.named..][..1] };
    let mut edits = Vec::new();
    for file in targets {
        let Some(document) = without_berth(file, &view)? else { continue };
        let text = document.to_string();
        let is_blank = document.iter().all(|(key, _)| key == "version") && !text.contains('#');
        // Even an empty drop-in has an effect through its `version`, so it is deleted only if setup
        // created it.
        let was_created_by_setup =
            || file.original.backups().iter().all(|backup| backup.contains(NAME));
        edits.extend(match is_blank && files.is_optional(file) && was_created_by_setup() {
            true => file.original.delete(true),
            false => file.original.replace(text),
        });
    }
    Ok(edits)
}

fn without_berth(file: &File, view: &View) -> Result<Option<DocumentMut>> {
    let mut document: DocumentMut = file.original.text.parse()?;
    let before = document.to_string();
    for plugin in [CRI_V2, CRI_V3] {
        let cri = section(&file.content, plugin);
        if cri[DEFAULT] == NAME {
            let path = ["plugins", plugin, "containerd", DEFAULT];
            match earlier_default(file, plugin).filter(|name| view.handler(name).is_some()) {
                Some(name) => document::set(&mut document, &path, &name.into())?,
                None => document::remove(&mut document, &path),
            }
        }
        // A table without a type only extends a handler that another file defines.
        let handler = Handler { name: NAME.into(), table: cri["runtimes"][NAME].clone() };
        if !handler.runs_berth() && !handler.runtime_type().is_empty() {
            continue;
        }
        let path = |name| ["plugins", plugin, "containerd", "runtimes", name];
        document::remove(&mut document, &path(NAME));
        let is_as_added =
            cri["runtimes"] == json!({"runc": {"runtime_type": RUNC}, NAME: handler.table});
        if let Some(runc) = document::header(&mut document, &path("runc"))
            && is_as_added
            && document::comments(runc.decor()) == Some(RUNC_COMMENT)
        {
            runc.decor_mut().clear();
            document::remove(&mut document, &path("runc"));
        }
    }
    document::remove(&mut document, &["plugins", IMAGES, "runtime_platforms", NAME]);
    // Compares with the reprinted original: printing alone can reorder dotted keys.
    Ok(Some(document).filter(|document| document.to_string() != before))
}

/// The default handler in the newest backup in which it was not berth.
fn earlier_default(file: &File, plugin: &str) -> Option<String> {
    let backups = file.original.backups().into_iter().filter_map(|text| parse(&text).ok());
    let mut defaults = backups.map(|content| section(&content, plugin)[DEFAULT].clone());
    defaults.find(|name| name != NAME)?.as_str().map(str::to_owned)
}
