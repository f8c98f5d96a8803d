//! The effective configuration that results from merging containerd's files.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::handler::{Handler, RUNC};

/// The plugin that has the handlers in version 2 of the format.
pub const CRI_V2: &str = "io.containerd.grpc.v1.cri";
/// The plugin that has the handlers from version 3 on.
pub const CRI_V3: &str = "io.containerd.cri.v1.runtime";
/// The plugin whose `runtime_platforms` table maps handler names to snapshotters.
pub const IMAGES: &str = "io.containerd.cri.v1.images";
pub const DEFAULT: &str = "default_runtime_name";

/// How a release of containerd merges an import (its `LoadConfig` and `mergeConfig`).
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Rules {
    /// 1.x: a plugin's section replaces the earlier one whole.
    Replace,
    /// 2.0 to 2.2: key by key. The last `version` is that of the whole, which is then migrated.
    Merge,
    /// From 2.3: each file is migrated first.
    Migrate,
}

pub struct View {
    pub rules: Rules,
    /// The merged files, before any migration of the result.
    pub merged: Value,
    /// The CRI plugin's effective `containerd` table.
    cri: Value,
}

impl View {
    pub fn merge(contents: impl IntoIterator<Item = Value>, rules: Rules) -> Self {
        let mut merged = json!({});
        for mut content in contents {
            if rules == Rules::Migrate && content["version"].as_i64().unwrap_or(0) < 3 {
                let cri = migrated(&content);
                let section = json!({"plugins": {CRI_V3: {"containerd": cri}}});
                overlay(&mut content, section, usize::MAX);
            }
            // Top-level lists are concatenated.
            if let Some(list) = content.get_mut("disabled_plugins").and_then(Value::as_array_mut) {
                list.extend(merged["disabled_plugins"].as_array().cloned().unwrap_or_default());
            }
            overlay(&mut merged, content, if rules == Rules::Replace { 2 } else { usize::MAX });
        }
        let mut cri = match rules {
            Rules::Replace => section(&merged, CRI_V2).clone(),
            Rules::Merge if merged["version"] == 2 => migrated(&merged),
            Rules::Merge | Rules::Migrate => section(&merged, CRI_V3).clone(),
        };
        // containerd 1.x drops its built-in handler if the files define any handler.
        if rules != Rules::Replace || is_unset(&cri["runtimes"]) {
            let mut built_in = json!({"runtimes": {"runc": {"runtime_type": RUNC}}});
            if cri.is_object() {
                overlay(&mut built_in, cri, usize::MAX);
            }
            cri = built_in;
        }
        Self { rules, merged, cri }
    }

    pub fn version(&self) -> i64 {
        self.merged["version"].as_i64().unwrap_or(2)
    }

    /// The plugin from which containerd takes a key of the `containerd` table.
    pub fn plugin(&self, key: &str) -> &'static str {
        let is_v3 = self.version() >= 3 || !section(&self.merged, CRI_V3)[key].is_null();
        if self.rules != Rules::Replace && is_v3 { CRI_V3 } else { CRI_V2 }
    }

    pub fn serves_cri(&self) -> bool {
        let mut disabled = self.merged["disabled_plugins"].as_array().into_iter().flatten();
        !disabled.any(|name| ["cri", CRI_V2, CRI_V3].iter().any(|cri| name == cri))
    }

    /// Where containerd listens, if the files say.
    pub fn address(&self) -> Option<&str> {
        let tables =
            [&self.merged["plugins"]["io.containerd.server.v1.grpc"], &self.merged["grpc"]];
        tables.iter().find_map(|table| table["address"].as_str().filter(|it| !it.is_empty()))
    }

    /// The `default_runtime` table of containerd 1.x, which overrides the default's name.
    pub fn legacy_default(&self) -> Option<Handler> {
        let table = &self.cri["default_runtime"];
        (self.rules == Rules::Replace && !is_unset(&table["runtime_type"]))
            .then(|| Handler { name: "default".into(), table: table.clone() })
    }

    pub fn default_name(&self) -> &str {
        match self.legacy_default() {
            Some(_) => "default",
            None => self.cri[DEFAULT].as_str().unwrap_or("runc"),
        }
    }

    pub fn handlers(&self) -> Vec<Handler> {
        let runtimes = self.cri["runtimes"].as_object().into_iter().flatten();
        let handlers = runtimes.map(|(name, it)| Handler { name: name.clone(), table: it.clone() });
        self.legacy_default().into_iter().chain(handlers).collect()
    }

    pub fn handler(&self, name: &str) -> Option<Handler> {
        self.handlers().into_iter().find(|handler| handler.name == name)
    }

    /// Whether containerd 2 reports the systemd cgroup driver to kubelet. Its `getCgroupDriver`
    /// uses the first handler of runc's type that has options: the default, then the others by
    /// name.
    pub fn reports_systemd(&self) -> Option<bool> {
        let mut handlers = self.handlers();
        handlers.sort_by_key(|it| (it.name != self.default_name(), it.name.clone()));
        let has_options = |it: &Handler| {
            it.name == "runc" || it.table["options"].as_object().is_some_and(|it| !it.is_empty())
        };
        let first = handlers.iter().find(|it| it.runtime_type() == RUNC && has_options(it));
        first.filter(|_| self.rules != Rules::Replace).map(Handler::uses_systemd)
    }

    /// The paths of the values that differ between two views. The effective `containerd` table is
    /// at `["containerd"]`.
    pub fn differences(&self, other: &Self) -> BTreeSet<Vec<String>> {
        let [one, other] = [self, other].map(Self::values);
        let paths = one.keys().chain(other.keys());
        paths.filter(|path| one.get(*path) != other.get(*path)).cloned().collect()
    }

    fn values(&self) -> BTreeMap<Vec<String>, &Value> {
        let mut values = BTreeMap::new();
        flatten(&self.merged, Vec::new(), &mut values);
        let is_cri =
            |plugin: &str, key: &str| [CRI_V2, CRI_V3].contains(&plugin) && key == "containerd";
        values.retain(|path, _| match &path[..] {
            [key] => key != "imports" && key != "version",
            [_, plugin, key, ..] => !is_cri(plugin, key),
            _ => true,
        });
        flatten(&self.cri, vec!["containerd".into()], &mut values);
        values
    }
}

/// A plugin's `containerd` table.
pub fn section<'a>(content: &'a Value, plugin: &str) -> &'a Value {
    &content["plugins"][plugin]["containerd"]
}

/// Whether a value is equivalent to an absent one: Go's zero values, and the default sandboxer.
pub fn is_unset(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(is_on) => !is_on,
        Value::Number(number) => number.as_i64() == Some(0),
        Value::String(text) => text.is_empty() || text == "podsandbox",
        Value::Array(items) => items.is_empty(),
        Value::Object(members) => members.is_empty(),
    }
}

/// The `containerd` table after migration from version 2. containerd's `migrateConfig` copies only
/// the keys that the new section lacks, so a single handler there hides all the old ones.
fn migrated(content: &Value) -> Value {
    let mut cri = json!({});
    for table in [CRI_V2, CRI_V3].map(|it| section(content, it)).into_iter() {
        if table.is_object() {
            overlay(&mut cri, table.clone(), 1);
        }
    }
    cri
}

/// Merges `depth` levels of tables by key, and replaces what lies below.
fn overlay(base: &mut Value, top: Value, depth: usize) {
    match (base, top) {
        (Value::Object(base), Value::Object(top)) if depth > 0 => {
            for (key, value) in top {
                overlay(base.entry(key).or_insert(Value::Null), value, depth - 1);
            }
        }
        (base, top) => *base = top,
    }
}

fn flatten<'a>(value: &'a Value, path: Vec<String>, into: &mut BTreeMap<Vec<String>, &'a Value>) {
    match value.as_object() {
        Some(members) => members.iter().for_each(|(key, value)| {
            flatten(value, [&path[..], std::slice::from_ref(key)].concat(), into);
        }),
        None if is_unset(value) => {}
        None => drop(into.insert(path, value)),
    }
}
