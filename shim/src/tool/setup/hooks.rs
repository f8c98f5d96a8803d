//! The files that make Podman and CRI-O run `berth-hook`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::edit::{Edit, Original, resolve};
use super::{crio, sibling};

pub const PODMAN_DIR: &str = "/etc/containers/oci/hooks.d";
pub const PROGRAM: &str = "berth-hook";
/// Podman's own stage. CRI-O does not start while one of its directories has a hook for it.
const PRECREATE: &str = "berth-precreate.json";
const FILES: [(&str, &str); 3] = [
    (PRECREATE, include_str!("../../../../config/examples/hooks.d/berth-precreate.json")),
    (
        "berth-create-runtime.json",
        include_str!("../../../../config/examples/hooks.d/berth-create-runtime.json"),
    ),
    (
        "berth-poststop.json",
        include_str!("../../../../config/examples/hooks.d/berth-poststop.json"),
    ),
];

/// A directory of hooks, and who reads it.
pub struct Hooks {
    pub dir: PathBuf,
    is_crios: bool,
}

impl Hooks {
    pub fn of_podman(dir: Option<&Path>) -> Self {
        let dir = dir.unwrap_or(Path::new(PODMAN_DIR)).to_owned();
        let is_crios = crio::hooks_dirs().iter().flatten().any(|it| is_same(it, &dir));
        Self { dir, is_crios }
    }

    pub fn of_crio(dir: Option<&Path>) -> Result<Self> {
        let dir = match (dir, crio::hooks_dirs()) {
            (Some(dir), _) => dir.to_owned(),
            (None, None) => crio::HOOKS_DIR.into(),
            (None, Some(mut dirs)) => {
                // A directory under /run would lose the hooks at the next boot.
                dirs.sort_by_key(|dir| !resolve(dir).starts_with("/run"));
                dirs.pop().context("CRI-O's hooks_dir is empty; name a directory there first")?
            }
        };
        Ok(Self { dir, is_crios: true })
    }

    /// For Podman's hooks, in a directory that CRI-O reads or may come to read.
    pub fn warn_of_crio(&self) {
        let dir = &self.dir;
        if self.is_crios {
            log::warn!(
                "CRI-O reads {dir:?} and does not start with a precreate hook, so that one is left \
                 out; give Podman another directory with --file, and CRI-O its hooks with berth setup crio"
            );
        } else if [PODMAN_DIR, crio::HOOKS_DIR].iter().any(|it| is_same(Path::new(it), dir)) {
            log::warn!(
                "CRI-O does not start with a precreate hook; if it is to read {dir:?}, use berth setup crio"
            );
        }
    }

    /// Each file's path and content.
    pub fn print(&self) -> Result<String> {
        let wanted = FILES.into_iter().filter(|(name, _)| self.wants(name));
        let print = |(name, example)| {
            Ok(format!("# {}\n{:#}\n", self.dir.join(name).display(), hook(example)?))
        };
        wanted.map(print).collect()
    }

    pub fn add(&self) -> Result<Vec<Edit>> {
        self.edit(|name, file, example| match self.wants(name) {
            true => Ok(file.replace(merge(&file.text, &hook(example)?)?)),
            false => delete(file, example),
        })
    }

    pub fn remove(&self) -> Result<Vec<Edit>> {
        self.edit(|_, file, example| delete(file, example))
    }

    fn wants(&self, name: &str) -> bool {
        name != PRECREATE || !self.is_crios
    }

    fn edit(
        &self,
        change: impl Fn(&str, &Original, &str) -> Result<Option<Edit>>,
    ) -> Result<Vec<Edit>> {
        let edit = |(name, example): (&'static str, _)| {
            let file = Original::read(&self.dir.join(name));
            file.and_then(|file| change(name, &file, example)).context(name).transpose()
        };
        FILES.into_iter().filter_map(edit).collect()
    }
}

fn is_same(one: &Path, other: &Path) -> bool {
    resolve(one) == resolve(&std::path::absolute(other).unwrap_or_default())
}

fn hook(example: &str) -> Result<Value> {
    let mut hook: Value = serde_json::from_str(example)?;
    hook["hook"]["path"] = sibling(PROGRAM)?.into();
    Ok(hook)
}

/// A file that is there keeps its options and its conditions, and gets the program's path.
fn merge(old: &str, hook: &Value) -> Result<String> {
    if old.trim().is_empty() {
        return Ok(format!("{hook:#}\n"));
    }
    let path = parse(old)?["hook"]["path"].to_string();
    Ok(old.replacen(&path, &hook["hook"]["path"].to_string(), 1))
}

/// A file gets a backup if someone has changed more in it than the path.
fn delete(file: &Original, example: &str) -> Result<Option<Edit>> {
    if file.text.trim().is_empty() {
        return Ok(file.delete(false));
    }
    let (mut present, example) = (parse(&file.text)?, parse(example)?);
    present["hook"]["path"] = example["hook"]["path"].clone();
    Ok(file.delete(present != example))
}

fn parse(text: &str) -> Result<Value> {
    let hook: Value = serde_json::from_str(text).context("it is not JSON")?;
    let path = Path::new(hook["hook"]["path"].as_str().unwrap_or_default());
    ensure!(path.ends_with(PROGRAM), "it is another program's hook");
    Ok(hook)
}
