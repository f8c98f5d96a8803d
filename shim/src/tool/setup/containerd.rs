//! berth's CRI handler in containerd's `config.toml`.

use anyhow::{Context, Result, anyhow, bail, ensure};
use toml_edit::{Array, DocumentMut, Item, Table, TableLike, value};

use crate::{BINARY, RUNTIME};

pub const FILE: &str = "/etc/containerd/config.toml";
const RUNC: &str = "io.containerd.runc.v2";
/// The plugin that has the handlers, in version 2 of the format and from version 3 on.
const PLUGINS: [&str; 2] = ["io.containerd.grpc.v1.cri", "io.containerd.cri.v1.runtime"];
const PATTERNS: [&str; 2] = ["berth.*", "berth.*/*"];

/// A handler that runs berth.
pub struct Handler {
    pub name: String,
    pub path: Option<String>,
    /// Whether its type is berth's, so that it does not depend on the path.
    pub has_type: bool,
    /// The patterns that its `pod_annotations` should have, and do not.
    pub lacks: Vec<&'static str>,
    /// Its patterns for berth, if they give tenants only some keys.
    pub only: Vec<String>,
}

/// Those of a file, if it can be read.
pub fn handlers(text: &str) -> Vec<Handler> {
    let document = parse(text.trim_start_matches('\u{feff}')).unwrap_or_default();
    let runtimes = |plugin| {
        document.get("plugins")?.get(plugin)?.get("containerd")?.get("runtimes")?.as_table_like()
    };
    let describe = |(name, handler): (&str, &Item)| {
        let handler = handler.as_table_like().filter(|it| runs_berth(*it))?;
        let path = text_of(handler, "runtime_path").map(str::to_owned);
        let has_type = text_of(handler, "runtime_type") == Some(RUNTIME);
        Some(Handler {
            name: name.to_owned(),
            path,
            has_type,
            lacks: lacks(handler),
            only: only(handler),
        })
    };
    let runtimes = plugin(&document).ok().and_then(runtimes);
    runtimes.into_iter().flat_map(TableLike::iter).filter_map(describe).collect()
}

/// The handler alone, in the version of the `present` file.
pub fn section(present: &str, shim: &str) -> Result<String> {
    let plugin = parse(present).and_then(|document| plugin(&document)).unwrap_or(PLUGINS[0]);
    if plugin == PLUGINS[0] && !present.contains("runtimes") {
        log::warn!(
            "containerd 1.x forgets its built-in runc handler once its file has any; --write adds that too"
        );
    }
    let mut document = DocumentMut::new();
    complete(
        descend(document.as_table_mut(), &["plugins", plugin, "containerd", "runtimes", "berth"])?,
        plugin,
        shim,
    )?;
    Ok(document.to_string())
}

pub fn merge(old: &str, shim: &str) -> Result<String> {
    let mut document = parse(old)?;
    if document.is_empty() {
        document = parse(&format!("{old}{}version = 2\n", if old.is_empty() { "" } else { "\n" }))?;
    }
    let (before, plugin) = (document.to_string(), plugin(&document)?);
    let disabled = document.get("disabled_plugins").and_then(Item::as_array).into_iter().flatten();
    if disabled
        .filter_map(|name| name.as_str())
        .any(|name| name == "cri" || PLUGINS.contains(&name))
    {
        log::warn!("disabled_plugins turns CRI off, so the handler has no effect yet");
    }
    let imports = document.get("imports").and_then(Item::as_array);
    if plugin == PLUGINS[0] && imports.is_some_and(|imports| !imports.is_empty()) {
        log::warn!("under containerd 1.x, an imported file with a CRI section hides the handler");
    }
    let cri = descend(document.as_table_mut(), &["plugins", plugin, "containerd"])?;
    let has_runc_by_default =
        text_of(cri, "default_runtime_name").is_none_or(|name| name == "runc");
    let runtimes = descend(cri, &["runtimes"])?;
    // containerd 1.x forgets its built-in handler once the file has any.
    if runtimes.is_empty() && has_runc_by_default && plugin == PLUGINS[0] {
        descend(runtimes, &["runc"])?.insert("runtime_type", value(RUNC));
    }
    complete(descend(runtimes, &["berth"])?, plugin, shim)?;
    // Printing can reorder dotted keys, which is no reason to change a file.
    Ok(Some(document.to_string()).filter(|new| *new != before).unwrap_or_else(|| old.to_owned()))
}

fn parse(text: &str) -> Result<DocumentMut> {
    text.parse().map_err(|error: toml_edit::TomlError| {
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        anyhow!("line {} is not TOML: {}", before.matches('\n').count() + 1, error.message())
    })
}

fn plugin(document: &DocumentMut) -> Result<&'static str> {
    match document.get("version").map(Item::as_integer) {
        Some(Some(2)) => Ok(PLUGINS[0]),
        Some(Some(3..)) => Ok(PLUGINS[1]),
        None | Some(Some(1)) => bail!(
            "it is in version 1 of the format; bring it to version 2 for Kubernetes. ctr and Docker need no handler"
        ),
        Some(_) => bail!("its version is not one that containerd has"),
    }
}

/// The table at `path`, made if it is missing.
fn descend<'a>(mut table: &'a mut dyn TableLike, path: &[&str]) -> Result<&'a mut dyn TableLike> {
    for key in path {
        if !table.contains_key(key) {
            let mut new = Table::new();
            new.set_implicit(true);
            table.insert(key, Item::Table(new));
        }
        let inner = table.get_mut(key).and_then(Item::as_table_like_mut);
        table = inner.with_context(|| format!("its {key:?} is not a table"))?;
    }
    Ok(table)
}

/// Adds what a handler lacks, and keeps what someone has chosen.
fn complete(handler: &mut dyn TableLike, plugin: &str, shim: &str) -> Result<()> {
    // containerd 1.6, which reads version 2, passes over runtime_path and would run runc.
    if handler.is_empty() && plugin == PLUGINS[0] {
        handler.insert("runtime_type", value(RUNTIME));
    } else if handler.is_empty() {
        handler.insert("runtime_type", value(RUNC));
        handler.insert("runtime_path", value(shim));
    }
    ensure!(runs_berth(handler), "it has another handler named berth; remove that first");
    for pattern in lacks(handler) {
        let list = handler.entry("pod_annotations").or_insert(value(Array::new())).as_array_mut();
        list.context("its pod_annotations are not a list")?.push(pattern);
    }
    Ok(())
}

fn runs_berth(handler: &dyn TableLike) -> bool {
    match text_of(handler, "runtime_path") {
        Some(path) => path.ends_with(BINARY),
        None => text_of(handler, "runtime_type") == Some(RUNTIME),
    }
}

fn lacks(handler: &dyn TableLike) -> Vec<&'static str> {
    let list = handler.get("pod_annotations").and_then(Item::as_array);
    let has = |pattern: &str| list.into_iter().flatten().any(|item| item.as_str() == Some(pattern));
    PATTERNS
        .into_iter()
        .filter(|it| only(handler).is_empty() && !has(it) && !has(&it.replace("berth.", "")))
        .collect()
}

/// An operator who lists keys means to keep the others from tenants.
fn only(handler: &dyn TableLike) -> Vec<String> {
    let list = handler.get("pod_annotations").and_then(Item::as_array).into_iter().flatten();
    let ours =
        Vec::from_iter(list.filter_map(|item| item.as_str()).filter(|it| it.starts_with("berth.")));
    let is_narrowed = ours.iter().any(|entry| !PATTERNS.contains(entry));
    ours.into_iter().filter(|_| is_narrowed).map(str::to_owned).collect()
}

fn text_of<'a>(table: &'a dyn TableLike, key: &str) -> Option<&'a str> {
    table.get(key)?.as_str().filter(|text| !text.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHIM: &str = "/usr/bin/containerd-shim-berth-v2";

    #[test]
    fn the_examples_are_what_is_printed() {
        for (present, example) in [
            ("", include_str!("../../../../config/examples/containerd-v2.toml")),
            ("version = 3", include_str!("../../../../config/examples/containerd-v3.toml")),
        ] {
            let example = example.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
            let printed = section(present, SHIM).unwrap();
            assert_eq!(Vec::from_iter(printed.lines()), Vec::from_iter(example));
        }
    }

    #[test]
    fn every_way_of_writing_tables_gains_one_whole_handler_and_keeps_its_comments() {
        for old in [
            "",
            "# only a note",
            "version = 3 # note\n[debug]\n",
            "version = 2\n# note\nplugins.'io.containerd.grpc.v1.cri'.containerd.snapshotter = 'x'\n",
            "version = 2\n[plugins.'io.containerd.grpc.v1.cri']\ncontainerd = { runtimes = { a = {} } } # note\n",
            "version = 3\n[plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.berth]\n\
            runtime_type = 'io.containerd.berth.v2'\npod_annotations = [\n 'a.*', # note\n]\n",
        ] {
            let merged = merge(old, SHIM).unwrap();
            let found = Vec::from_iter(handlers(&merged).into_iter().map(|it| (it.name, it.lacks)));
            assert_eq!(found, [("berth".to_owned(), vec![])], "{merged}");
            assert_eq!(merged.matches("note").count(), old.matches("note").count());
            assert_eq!(merge(&merged, SHIM).unwrap(), merged);
        }
    }

    #[test]
    fn a_list_that_gives_tenants_only_some_keys_is_not_widened() {
        let old = merge("", SHIM).unwrap().replace("berth.*", "berth.cores");
        assert_eq!(merge(&old, SHIM).unwrap(), old);
        assert_eq!(handlers(&old)[0].only, ["berth.cores", "berth.cores/*"]);
    }

    #[test]
    fn a_refusal_says_why() {
        let other = "version = 2\nplugins.'io.containerd.grpc.v1.cri'.containerd.runtimes.berth.runtime_type = 'x'";
        for (old, reason) in [
            ("version = 2\n[plugins", "line 2 is not TOML"),
            ("disabled_plugins = ['cri']", "version 1"),
            ("version = 2\nplugins = 4", "not a table"),
            (other, "another handler"),
        ] {
            assert!(merge(old, SHIM).unwrap_err().to_string().contains(reason), "{old}");
        }
    }

    #[test]
    fn fuzz_a_file_that_is_accepted_gains_one_handler() {
        let samples = [
            "version = 2\n[plugins.'io.containerd.grpc.v1.cri']\ncontainerd.a = 1 # b\n",
            "version = 3\nplugins = { x.y = [1] }",
        ];
        crate::fuzz::fuzz(&samples, |_, text| {
            if let Ok(merged) = merge(text, SHIM) {
                assert_eq!((handlers(&merged).len(), &merge(&merged, SHIM).unwrap()), (1, &merged));
            }
        });
    }
}
