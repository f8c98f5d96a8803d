//! One CRI handler.

use std::path::Path;

use berth_config::names::{RUNTIME_TYPE, SHIM_BINARY};
use serde_json::Value;

pub const RUNC: &str = "io.containerd.runc.v2";
pub const ANNOTATIONS: &str = "pod_annotations";
/// The `pod_annotations` that pass all of berth's keys. In these globs `*` does not match a slash
/// (see containerd's `GetPassthroughAnnotations`).
const PATTERNS: [&str; 2] = ["berth.*", "berth.*/*"];

#[derive(Debug, Clone, PartialEq)]
pub struct Handler {
    pub name: String,
    /// Its table, with the key names of containerd's configuration files.
    pub table: Value,
}

impl Handler {
    pub fn runtime_type(&self) -> &str {
        self.table["runtime_type"].as_str().unwrap_or_default()
    }

    pub fn path(&self) -> Option<&Path> {
        self.table["runtime_path"].as_str().filter(|path| !path.is_empty()).map(Path::new)
    }

    pub fn runs_berth(&self) -> bool {
        self.path().map_or(self.runtime_type() == RUNTIME_TYPE, |path| path.ends_with(SHIM_BINARY))
    }

    /// Whether its options are runc's, and not those of some other shim.
    pub fn is_like_runc(&self) -> bool {
        let runtime_type = self.runtime_type();
        runtime_type.starts_with("io.containerd.runc.")
            || ["", RUNTIME_TYPE].contains(&runtime_type)
    }

    /// containerd matches an option's name in any letter case.
    pub fn option(&self, name: &str) -> Option<&Value> {
        let options = self.table["options"].as_object().into_iter().flatten();
        let spellings = options.filter(|(key, _)| key.eq_ignore_ascii_case(name));
        spellings.max_by_key(|(key, _)| *key).map(|(_, value)| value)
    }

    pub fn uses_systemd(&self) -> bool {
        self.option("SystemdCgroup") == Some(&Value::Bool(true))
    }

    pub fn annotations(&self) -> Vec<&str> {
        self.table[ANNOTATIONS].as_array().into_iter().flatten().filter_map(Value::as_str).collect()
    }

    /// The patterns that its `pod_annotations` should have, and do not.
    pub fn missing_patterns(&self) -> Vec<&'static str> {
        let has = |pattern: &str| self.annotations().contains(&pattern);
        let is_missing = |it: &&str| {
            self.restricted_patterns().is_empty() && !has(it) && !has(&it.replace("berth.", ""))
        };
        PATTERNS.into_iter().filter(is_missing).collect()
    }

    /// Its `berth.` patterns if they let pods set only some keys, and otherwise nothing. An
    /// operator who lists keys intends to withhold the others.
    pub fn restricted_patterns(&self) -> Vec<&str> {
        let mut patterns = self.annotations();
        patterns.retain(|pattern| pattern.starts_with("berth."));
        if patterns.iter().all(|pattern| PATTERNS.contains(pattern)) {
            Vec::new()
        } else {
            patterns
        }
    }
}
