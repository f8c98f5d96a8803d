//! Detects generated files, in which an edit would be lost when they are generated again.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use super::files::{File, Files};
use super::view::Rules;
use crate::setup::goal::Goal;

/// Phrases in the header comments of a generated file, in lower case and without punctuation.
const MARKERS: [&str; 15] = [
    "do not edit",
    "don t edit",
    "do not modify",
    "do not manually",
    "do not hand edit",
    "not be edited",
    "will be overwritten",
    "may be overwritten",
    "will be lost",
    "ansible managed",
    "managed by ansible",
    "managed by chef",
    "managed by puppet",
    "managed by salt",
    K0S,
];
const K0S: &str = "k0s managed true";
pub const K0S_DROP_INS: &str = "containerd.d";

/// Refuses a file that is generated, and says what to change instead.
pub fn check(files: &Files, file: &File, rules: Rules, goal: Goal) -> Result<()> {
    let (path, header) = (file.path(), header(&file.original.text));
    let words = header.to_lowercase();
    let words = words.split(|it: char| !it.is_alphanumeric()).filter(|it| !it.is_empty());
    let words = Vec::from_iter(words).join(" ");
    let template = template(file, &header);
    let is_marked = MARKERS.iter().any(|marker| words.contains(marker));
    // A template often begins as a copy of what it generates.
    if is_template(path) || !(is_marked || template.as_deref().is_some_and(Path::exists)) {
        return Ok(());
    }
    let drop_in = match words.contains(K0S) {
        true => Some(path.with_file_name(K0S_DROP_INS).join("berth.toml")),
        // Under containerd 1.x, a drop-in would replace the CRI section.
        false if rules == Rules::Replace => None,
        false => files.globs.iter().find_map(|glob| drop_in(glob)).filter(|it| it != path),
    };
    let source = match template {
        Some(template) => format!("the template {template:?}"),
        None => "the template that it is made from".to_owned(),
    };
    ensure!(goal != Goal::Remove, "{path:?} is generated; take berth out of {source}");
    let by_hand = format!(
        "change {source} by hand; berth setup containerd --file {} prints the handler",
        files.main().path().display()
    );
    match drop_in {
        Some(it) => {
            bail!("{path:?} is generated; use the drop-in --file {}, or {by_hand}", it.display())
        }
        None => bail!("{path:?} is generated; {by_hand}"),
    }
}

/// Whether `path` is a configuration template of k3s, RKE2 or MicroK8s.
pub fn is_template(path: &Path) -> bool {
    path.extension().is_some_and(|it| it == "tmpl") || path.ends_with("containerd-template.toml")
}

/// The comments before the first table.
fn header(text: &str) -> String {
    let lines = text.lines().map(str::trim).take_while(|line| !line.starts_with('['));
    Vec::from_iter(lines.filter(|line| line.starts_with('#'))).join("\n")
}

/// The template beside the file, or else the one that its header names.
fn template(file: &File, header: &str) -> Option<PathBuf> {
    let names: &[&str] = match file.path().file_name()?.to_str()? {
        "config.toml" => &["config-v3.toml.tmpl", "config.toml.tmpl"],
        "containerd.toml" => &["containerd-template.toml"],
        _ => &[],
    };
    let beside = |name: &str| file.path().with_file_name(name);
    let mut words = header.split_whitespace().map(|word| word.trim_end_matches(['.', ',']));
    let named = words.find(|word| word.ends_with(".tmpl"));
    names.iter().map(|name| beside(name)).find(|it| it.exists()).or(named.map(beside))
}

fn drop_in(glob: &Path) -> Option<PathBuf> {
    let name = glob.file_name()?.to_str()?;
    let path = glob.with_file_name(if name == "*" {
        "berth.toml".into()
    } else {
        name.replacen('*', "berth", 1)
    });
    Some(path).filter(|path| !path.to_string_lossy().contains(['*', '?', '[']))
}
