//! Formats berth's handler as TOML, for an operator to add by hand.

use std::path::Path;

use anyhow::Result;
use berth_config::names::SHIM_BINARY;
use berth_sys::describe;
use toml_edit::DocumentMut;

use super::load::{load, merge_rules};
use super::view::{CRI_V2, DEFAULT, Rules, View, section};
use super::{document, inherit};
use crate::setup::goal::NAME;
use crate::setup::programs::find_program;

/// The handler alone, adapted to the configuration that `path` is part of.
pub fn handler_snippet(path: &Path, default: bool) -> Result<String> {
    let view =
        load(path).map(|(files, installed)| files.view(merge_rules(&files, installed.as_ref())));
    let view = view.unwrap_or_else(|error| {
        log::warn!(
            "nothing is copied from the default handler: {path:?}: {}",
            describe(error.as_ref())
        );
        View::merge([], Rules::Replace)
    });
    if view.rules == Rules::Replace && section(&view.merged, CRI_V2)["runtimes"].is_null() {
        log::warn!(
            "containerd 1.x forgets its built-in runc handler once its file has any; --write adds that too"
        );
    }
    render(&view, &find_program(SHIM_BINARY)?, default)
}

pub fn render(view: &View, shim: &str, default: bool) -> Result<String> {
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
