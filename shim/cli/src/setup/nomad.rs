//! The block for Nomad's docker plugin.

use std::path::Path;

use anyhow::{Result, ensure};
use berth_config::names::RUNTIME_TYPE;
use berth_config::settings::{Settings, Source};

use super::edit::{Edit, Original};

pub const FILE: &str = "/etc/nomad.d/berth.hcl";
const TEMPLATE: &str = include_str!("../../templates/nomad.hcl");

/// The plugin block. It disables Nomad's log collection only if berth is set to write those files.
pub fn plugin(source: &Source) -> Result<String> {
    Ok(match Settings::load(source)?.logs.nomad_alloc_dir {
        Some(_) => TEMPLATE.to_owned(),
        None => TEMPLATE.replace("disable_log_collection", "# disable_log_collection"),
    })
}

/// In Nomad the last `plugin "docker"` block replaces all others, so this fails if one exists.
pub fn add(path: &Path, source: &Source) -> Result<Vec<Edit>> {
    let by_hand = "add what berth setup nomad prints to it by hand";
    let file = Original::read(path)?;
    for other in files_beside(&file.path).into_iter().filter(|other| other.path != file.path) {
        ensure!(
            !other.text.contains("plugin") || !other.text.contains("docker"),
            "{:?} configures the docker plugin already; {by_hand}",
            other.path
        );
    }
    ensure!(
        matches_template(&file) || file.text.trim().is_empty(),
        "it has other content; {by_hand}"
    );
    Ok(Vec::from_iter(file.replace(plugin(source)?)))
}

pub fn remove(path: &Path) -> Result<Vec<Edit>> {
    let file = Original::read(path)?;
    if matches_template(&file) {
        return Ok(Vec::from_iter(file.delete(false)));
    }
    ensure!(
        !file.text.contains(RUNTIME_TYPE),
        "it has other content; take {RUNTIME_TYPE} out of it by hand"
    );
    Ok(Vec::new())
}

/// The configuration files that Nomad reads in the directory of `path`.
pub fn files_beside(path: &Path) -> Vec<Original> {
    let entries = path.parent().and_then(|dir| dir.read_dir().ok()).into_iter().flatten().flatten();
    let paths = entries.map(|entry| entry.path());
    let paths = paths.filter(|path| path.extension().is_some_and(|it| it == "hcl" || it == "json"));
    paths.filter_map(|path| Original::read(&path).ok()).collect()
}

fn matches_template(file: &Original) -> bool {
    file.text.replace("# disable_log_collection", "disable_log_collection") == TEMPLATE
}
