//! Builds berth's handler from the host's default handler and berth's own keys.

use std::path::Path;

use anyhow::{Result, ensure};
use berth_config::names::RUNTIME_TYPE;
use serde_json::{Map, Value, json};

use super::handler::{ANNOTATIONS, Handler, RUNC};
use super::view::{Rules, View, is_unset};
use crate::setup::goal::NAME;

/// The keys that say which shim a handler runs, or that only the shim of containerd 1.0 takes.
const NOT_COPIED: [&str; 4] = ["runtime_type", "runtime_path", "runtime_engine", "runtime_root"];

/// The handler that berth's inherits from: the default, or `runc` if the default is another kind of
/// shim.
pub fn base_handler(view: &View) -> Option<Handler> {
    let mut handlers = [view.default_name(), "runc"].into_iter().filter_map(|it| view.handler(it));
    handlers.find(Handler::is_like_runc).filter(|handler| handler.name != NAME)
}

/// berth's handler with all missing keys filled in. Existing values are the operator's, and are
/// kept.
pub fn complete(view: &View, shim: &str, default: bool) -> Result<Handler> {
    // containerd 2 takes features and the cgroup driver only from handlers of runc's type
    // (`introspectRuntimeFeatures`, `getCgroupDriver`). containerd 1.6 ignores `runtime_path`, and
    // would run runc.
    let mut table = match (view.handler(NAME).map(|it| it.table), view.rules) {
        (Some(table), _) if !is_unset(&table) => table,
        (_, Rules::Replace) => json!({"runtime_type": RUNTIME_TYPE}),
        (_, Rules::Merge | Rules::Migrate) => json!({"runtime_type": RUNC, "runtime_path": shim}),
    };
    let present = Handler { name: NAME.into(), table: table.clone() };
    ensure!(present.runs_berth(), "it has another handler named berth; remove that first");
    let [list, options] = [ANNOTATIONS, "options"].map(|key| &present.table[key]);
    ensure!(list.is_null() || list.is_array(), "berth's {ANNOTATIONS} are not a list");
    ensure!(options.is_null() || options.is_object(), "berth's options are not a table");

    let base = base_handler(view).unwrap_or(Handler { name: String::new(), table: Value::Null });
    let mut annotations = present.annotations();
    if present.restricted_patterns().is_empty() {
        let from_base = base.annotations().into_iter();
        let is_narrowing = |it: &str| !list.is_null() && it.starts_with("berth.");
        annotations.extend(
            from_base.filter(|it| !present.annotations().contains(it) && !is_narrowing(it)),
        );
    }
    let joined = Handler { name: NAME.into(), table: json!({ANNOTATIONS: annotations}) };
    table[ANNOTATIONS] = json!([annotations, joined.missing_patterns()].concat());

    for (key, value) in base.table.as_object().into_iter().flatten() {
        let is_copied = key != "options" && !NOT_COPIED.contains(&key.as_str()) && !is_unset(value);
        if is_copied && table[key].is_null() {
            table[key] = value.clone();
        }
    }
    let mut inherited = inherited_options(&base);
    // containerd takes the cgroup driver from the default handler first, so berth's must repeat the
    // current one.
    if default && base.option("SystemdCgroup").is_none() {
        inherited.extend(view.reports_systemd().map(|it| ("SystemdCgroup".into(), it.into())));
    }
    for (key, value) in inherited.into_iter().filter(|(key, _)| present.option(key).is_none()) {
        table["options"][key] = value;
    }
    Ok(Handler { name: NAME.into(), table })
}

/// Every option, except a `BinaryName` of runc or crun, which berth's own engine replaces.
fn inherited_options(base: &Handler) -> Map<String, Value> {
    let mut options = base.table["options"].as_object().cloned().unwrap_or_default();
    options.retain(|key, value| {
        let name = value.as_str().map(|path| Path::new(path).file_name().unwrap_or_default());
        let is_plain = name.is_some_and(|name| ["", "runc", "crun"].iter().any(|it| name == *it));
        !(key.eq_ignore_ascii_case("BinaryName") && is_plain)
    });
    options
}

/// Warns about properties of the completed handler that the operator may not expect.
pub fn warn(view: &View, handler: &Handler, default: bool) {
    let binary = |it: &Handler| it.option("BinaryName").filter(|it| !is_unset(it)).cloned();
    if let Some(binary) =
        binary(handler).filter(|_| view.handler(NAME).and_then(|it| binary(&it)).is_none())
    {
        log::warn!(
            "berth's handler keeps BinaryName = {binary}, so its containers will be delegated to that \
             runtime; set it to \"\" there to have berth launch them"
        );
    }
    if let Some(old) = view.handler(view.default_name()).filter(|it| !it.is_like_runc()) {
        let (name, kind) = (&old.name, old.runtime_type());
        log::warn!("the default handler {name:?} is of type {kind}, so nothing is copied from it");
        if default {
            log::warn!("pods that need {name:?} must now name it in a RuntimeClass");
        }
    }
    if let Some(base) = base_handler(view).filter(|it| it.uses_systemd() != handler.uses_systemd())
        && handler.runtime_type() == RUNC
    {
        log::warn!("berth's handler and {:?} differ in SystemdCgroup; make them agree", base.name);
    }
}
