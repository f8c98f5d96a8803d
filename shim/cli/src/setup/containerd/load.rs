//! Loads the configuration around a path, and picks the rules by which containerd merges it.

use std::path::Path;

use anyhow::{Context, Result};

use super::files::Files;
use super::generated;
use super::installed::Installed;
use super::paths::main_files;
use super::view::Rules;

/// The files that `path` is one of, and the containerd that reads them.
pub fn load(path: &Path) -> Result<(Files, Option<Installed>)> {
    let files = Files::around(path, &main_files());
    let files = match generated::is_template(path) {
        true => files
            .context("change this template by hand; berth setup containerd prints the handler")?,
        false => files?,
    };
    let installed = Installed::find(files.main().path())?;
    Ok((files, installed))
}

/// The rules of the installed containerd, or else of the oldest release that can read the files.
pub fn merge_rules(files: &Files, installed: Option<&Installed>) -> Rules {
    let newest = files.all.iter().filter_map(|file| file.version()).max();
    installed.map(Installed::rules).unwrap_or(match newest {
        None | Some(..3) => Rules::Replace,
        Some(3) => Rules::Merge,
        Some(_) => Rules::Migrate,
    })
}
