//! containerd's main file and those that it imports.

use std::collections::{BTreeSet, VecDeque};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use glob::{MatchOptions, Pattern};
use serde_json::Value;

use super::handler::Handler;
use super::view::{CRI_V2, CRI_V3, Rules, View, section};
use crate::setup::edit::{BACKUP, Edit, Original, numbered, resolve};

pub const MAIN_NAME: &str = "config.toml";

pub struct Files {
    /// In the order in which containerd merges them, so the main file is the first.
    pub all: Vec<File>,
    /// The index of the file that was named on the command line.
    pub named: usize,
    /// The imports that have a `*`.
    pub globs: Vec<PathBuf>,
}

#[derive(Clone)]
pub struct File {
    pub original: Original,
    pub content: Value,
}

impl File {
    fn read(path: &Path) -> Result<Self> {
        let original = Original::read(path)?;
        Ok(Self { content: parse(&original.text)?, original })
    }

    pub fn path(&self) -> &Path {
        &self.original.path
    }

    pub fn version(&self) -> Option<i64> {
        self.content["version"].as_i64()
    }

    /// Whether it has a handler that runs berth, under either plugin.
    pub fn has_berth(&self) -> bool {
        let runtimes =
            [CRI_V2, CRI_V3].map(|it| section(&self.content, it)["runtimes"].as_object());
        let mut handlers = runtimes.into_iter().flatten().flatten();
        handlers.any(|(name, it)| Handler { name: name.clone(), table: it.clone() }.runs_berth())
    }

    pub fn is_empty(&self) -> bool {
        self.content.as_object().is_none_or(|keys| keys.is_empty())
    }
}

impl Files {
    pub fn load(main: &Path) -> Result<Self> {
        Self::load_with(main, main)
    }

    /// Loads the first main file that imports `named`, or would if `named` existed. The candidates
    /// are `mains` and the files nearby. If none does, `named` is loaded as a main file.
    pub fn around(named: &Path, mains: &[PathBuf]) -> Result<Self> {
        let named = std::path::absolute(named)?;
        let real = resolve(&named);
        if mains.iter().any(|main| resolve(main) == real) {
            return Self::load(&named);
        }
        File::read(&named)?;
        let conventional = drop_in_dir(&named).map(|dir| dir.with_file_name(MAIN_NAME));
        let conventional = conventional.filter(|main| main.exists());
        for main in mains.iter().chain(&conventional).chain(&nearby(&named)) {
            match Self::load_with(main, &named) {
                Ok(files) if files.named != 0 => return Ok(files),
                Err(error) if conventional.as_ref() == Some(main) => {
                    return Err(error.context(format!("its main file {main:?}")));
                }
                _ => {}
            }
        }
        Self::load(&named)
    }

    /// Follows imports breadth first and reads each file once, like containerd's `LoadConfig`.
    fn load_with(main: &Path, named: &Path) -> Result<Self> {
        let mut files = Self { all: Vec::new(), named: 0, globs: Vec::new() };
        let (main, named) = (std::path::absolute(main)?, std::path::absolute(named)?);
        let (mut pending, mut seen) = (VecDeque::from([main]), BTreeSet::new());
        while let Some(path) = pending.pop_front() {
            let (real, is_main) = (resolve(&path), files.all.is_empty());
            let is_named = real == resolve(&named);
            if !seen.insert(real) {
                continue;
            }
            let read = || {
                let file = File::read(&path)?;
                ensure!(file.original.exists() || is_main || is_named, "it does not exist");
                let imports: Option<Vec<String>> =
                    serde_json::from_value(file.content["imports"].clone())
                        .map_err(|_| anyhow!("its imports are not a list of paths"))?;
                Ok((file, imports.unwrap_or_default()))
            };
            let (file, imports) = if is_main {
                read()?
            } else {
                read().with_context(|| format!("import {path:?}"))?
            };
            for import in imports.iter().map(|it| path.parent().unwrap_or(&path).join(it)) {
                if import.to_string_lossy().contains('*') {
                    pending.extend(expand(&import, Some(&named))?);
                    files.globs.push(import);
                } else {
                    pending.push_back(import);
                }
            }
            if is_named {
                files.named = files.all.len();
            }
            files.all.push(file);
        }
        files.keep_backups_from_imports();
        Ok(files)
    }

    /// Under an import such as `conf.d/*`, a backup beside a file would override it.
    fn keep_backups_from_imports(&mut self) {
        let main = self.main().path().to_owned();
        for File { original, .. } in &mut self.all {
            let backup = numbered(&original.backup_stem, BACKUP, 1);
            if self.globs.iter().any(|glob| as_matched(glob, &backup).is_some()) {
                let name = original.path.file_name().unwrap_or_default();
                original.backup_stem = main.with_file_name(name);
            }
        }
    }

    pub fn main(&self) -> &File {
        &self.all[0]
    }

    /// Whether containerd can do without a file, because only a `*` imports it.
    pub fn is_optional(&self, file: &File) -> bool {
        let is_listed = |parent: &File| {
            let imports = parent.content["imports"].as_array().into_iter().flatten();
            let mut imports = imports.filter_map(Value::as_str);
            imports.any(|it| resolve(&parent.path().with_file_name(it)) == resolve(file.path()))
        };
        file.path() != self.main().path() && !self.all.iter().any(is_listed)
    }

    pub fn view(&self, rules: Rules) -> View {
        View::merge(self.all.iter().map(|file| file.content.clone()), rules)
    }

    /// Each file that is left after the edits, and its text.
    pub fn after<'a>(&'a self, edits: &'a [Edit]) -> impl Iterator<Item = (&'a File, &'a str)> {
        self.all.iter().filter_map(|file| {
            match edits.iter().find(|edit| edit.file.path == file.path()) {
                Some(edit) => Some((file, edit.text.as_deref()?)),
                None => Some((file, file.original.text.as_str())),
            }
        })
    }
}

pub fn parse(text: &str) -> Result<Value> {
    toml::from_str(text).map_err(|error| {
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        anyhow!("line {} is not TOML: {}", before.matches('\n').count() + 1, error.message())
    })
}

/// The directory of a file, if it is one such as `conf.d`.
pub fn drop_in_dir(path: &Path) -> Option<&Path> {
    path.parent().filter(|dir| dir.extension().is_some_and(|it| it == "d"))
}

/// The files beside and above `path` that may be its main file. Those of other users are excluded:
/// setup runs containerd on the main file, and containerd loads the plugins that it names.
fn nearby(path: &Path) -> Vec<PathBuf> {
    if path.ends_with(MAIN_NAME) && drop_in_dir(path).is_none() {
        return Vec::new();
    }
    let owners = [0, rustix::process::geteuid().as_raw()];
    let has_trusted_owner =
        |it: &PathBuf| it.symlink_metadata().is_ok_and(|it| owners.contains(&it.uid()));
    let dirs = path.ancestors().skip(1).take(2);
    dirs.flat_map(|dir| expand(&dir.join("*.toml"), None))
        .flatten()
        .filter(has_trusted_owner)
        .collect()
}

/// The matches, sorted by name. They include `planned` if it would match once it exists.
fn expand(glob: &Path, planned: Option<&Path>) -> Result<BTreeSet<PathBuf>> {
    let matches = glob::glob(&from_go(glob)).with_context(|| format!("import {glob:?}"))?;
    Ok(matches.flatten().chain(planned.and_then(|path| as_matched(glob, path))).collect())
}

/// The name by which `glob` finds `path`, which may reach its directory through a link.
fn as_matched(glob: &Path, path: &Path) -> Option<PathBuf> {
    let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
    let pattern = Pattern::new(&from_go(glob)).ok()?;
    let beside = Some(glob.with_file_name(path.file_name()?));
    let names = beside.filter(|it| resolve(it) == resolve(path)).into_iter();
    names.chain([path.to_owned()]).find(|it| pattern.matches_path_with(it, options))
}

/// Translates a pattern of Go's `filepath.Match`, which has no `**` and negates a class with `^`.
fn from_go(glob: &Path) -> String {
    let mut characters = Vec::from_iter(glob.to_string_lossy().chars());
    characters.dedup_by(|one, other| (*one, *other) == ('*', '*'));
    String::from_iter(characters).replace("[^", "[!")
}
