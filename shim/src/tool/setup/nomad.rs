//! The block for Nomad's docker plugin.

use std::path::Path;

use anyhow::{Result, ensure};
use berth_config::{Settings, Source};

use super::edit::{Edit, Original};
use crate::RUNTIME;

pub const FILE: &str = "/etc/nomad.d/berth.hcl";
const EXAMPLE: &str = include_str!("../../../../config/examples/nomad.hcl");

/// Nomad's collection may be turned off only if berth will write the files in its place.
pub fn plugin(source: &Source) -> Result<String> {
    Ok(match Settings::load_with_logs(source)?.1.nomad_alloc_dir {
        Some(_) => EXAMPLE.to_owned(),
        None => EXAMPLE.replace("disable_log_collection", "# disable_log_collection"),
    })
}

/// Nomad lets the last `plugin "docker"` block replace the others whole, so none may be added to one.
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
    ensure!(is_ours(&file) || file.text.trim().is_empty(), "it has other content; {by_hand}");
    Ok(Vec::from_iter(file.replace(plugin(source)?)))
}

pub fn remove(path: &Path) -> Result<Vec<Edit>> {
    let file = Original::read(path)?;
    if is_ours(&file) {
        return Ok(Vec::from_iter(file.delete(false)));
    }
    ensure!(!file.text.contains(RUNTIME), "it has other content; take {RUNTIME} out of it by hand");
    Ok(Vec::new())
}

/// What Nomad reads in the directory of `path`.
pub fn files_beside(path: &Path) -> Vec<Original> {
    let entries = path.parent().and_then(|dir| dir.read_dir().ok()).into_iter().flatten().flatten();
    let paths = entries.map(|entry| entry.path());
    let paths = paths.filter(|path| path.extension().is_some_and(|it| it == "hcl" || it == "json"));
    paths.filter_map(|path| Original::read(&path).ok()).collect()
}

fn is_ours(file: &Original) -> bool {
    file.text.replace("# disable_log_collection", "disable_log_collection") == EXAMPLE
}
