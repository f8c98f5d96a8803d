//! The files that make Podman and CRI-O run `berth-hook`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::crio;
use super::edit::{Edit, Original, resolve};
use super::programs::find_program;

pub const PODMAN_DIR: &str = "/etc/containers/oci/hooks.d";
pub const PROGRAM: &str = "berth-hook";
/// The `precreate` stage exists only in Podman. CRI-O fails to start if one of its hook directories
/// has a hook for it.
const PRECREATE: &str = "berth-precreate.json";
const FILES: [(&str, &str); 3] = [
    (PRECREATE, include_str!("../../templates/hooks.d/berth-precreate.json")),
    (
        "berth-create-runtime.json",
        include_str!("../../templates/hooks.d/berth-create-runtime.json"),
    ),
    ("berth-poststop.json", include_str!("../../templates/hooks.d/berth-poststop.json")),
];

/// A directory of hook files.
pub struct Hooks {
    pub dir: PathBuf,
    is_read_by_crio: bool,
}

impl Hooks {
    pub fn of_podman(dir: Option<&Path>) -> Self {
        let dir = dir.unwrap_or(Path::new(PODMAN_DIR)).to_owned();
        let is_read_by_crio = crio::hooks_dirs().iter().flatten().any(|it| is_same(it, &dir));
        Self { dir, is_read_by_crio }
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
        Ok(Self { dir, is_read_by_crio: true })
    }

    /// Warns if Podman's hooks go into a directory that CRI-O reads, or commonly would.
    pub fn warn_of_crio(&self) {
        let dir = &self.dir;
        if self.is_read_by_crio {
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
    pub fn render(&self) -> Result<String> {
        let wanted = FILES.into_iter().filter(|(name, _)| self.includes(name));
        let print = |(name, template)| {
            Ok(format!("# {}\n{:#}\n", self.dir.join(name).display(), hook(template)?))
        };
        wanted.map(print).collect()
    }

    pub fn add(&self) -> Result<Vec<Edit>> {
        self.edit(|name, file, template| match self.includes(name) {
            true => Ok(file.replace(merge(&file.text, &hook(template)?)?)),
            false => delete(file, template),
        })
    }

    pub fn remove(&self) -> Result<Vec<Edit>> {
        self.edit(|_, file, template| delete(file, template))
    }

    fn includes(&self, name: &str) -> bool {
        name != PRECREATE || !self.is_read_by_crio
    }

    fn edit(
        &self,
        change: impl Fn(&str, &Original, &str) -> Result<Option<Edit>>,
    ) -> Result<Vec<Edit>> {
        let edit = |(name, template): (&'static str, _)| {
            let file = Original::read(&self.dir.join(name));
            file.and_then(|file| change(name, &file, template)).context(name).transpose()
        };
        FILES.into_iter().filter_map(edit).collect()
    }
}

fn is_same(one: &Path, other: &Path) -> bool {
    resolve(one) == resolve(&std::path::absolute(other).unwrap_or_default())
}

fn hook(template: &str) -> Result<Value> {
    let mut hook: Value = serde_json::from_str(template)?;
    hook["hook"]["path"] = find_program(PROGRAM)?.into();
    Ok(hook)
}

/// An existing file keeps its arguments and conditions; only the program's path is updated.
fn merge(old: &str, hook: &Value) -> Result<String> {
    if old.trim().is_empty() {
        return Ok(format!("{hook:#}\n"));
    }
    let path = parse(old)?["hook"]["path"].to_string();
    Ok(old.replacen(&path, &hook["hook"]["path"].to_string(), 1))
}

/// Deletes a hook file, with a backup if it differs from the template in more than the path.
fn delete(file: &Original, template: &str) -> Result<Option<Edit>> {
    if file.text.trim().is_empty() {
        return Ok(file.delete(false));
    }
    let (mut present, template) = (parse(&file.text)?, parse(template)?);
    present["hook"]["path"] = template["hook"]["path"].clone();
    Ok(file.delete(present != template))
}

fn parse(text: &str) -> Result<Value> {
    let hook: Value = serde_json::from_str(text).context("it is not JSON")?;
    let path = Path::new(hook["hook"]["path"].as_str().unwrap_or_default());
    ensure!(path.ends_with(PROGRAM), "it is another program's hook");
    Ok(hook)
}
