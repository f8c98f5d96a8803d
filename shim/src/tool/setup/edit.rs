//! Changing someone's configuration file, whole or not at all.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

const MAX_BYTES: u64 = 4 << 20;
const BOM: &str = "\u{feff}";

pub enum Outcome {
    Unchanged,
    Created,
    Replaced { backup: PathBuf },
}

/// `change` sees no BOM and only LF; the file keeps those that it had. So does it keep its owner
/// and its mode, and a link to it stays a link.
pub fn edit(path: &Path, change: impl FnOnce(&str) -> Result<String>) -> Result<Outcome> {
    let (path, metadata) = match path.canonicalize() {
        Ok(real) => (real.clone(), Some(real.metadata()?)),
        Err(error) if error.kind() == ErrorKind::NotFound && !path.is_symlink() => {
            (std::path::absolute(path)?, None)
        }
        Err(error) => return Err(error.into()),
    };
    let mut old = String::new();
    if let Some(metadata) = &metadata {
        ensure!(metadata.is_file(), "it is not a regular file");
        ensure!(metadata.len() <= MAX_BYTES, "it is larger than {MAX_BYTES} bytes");
        File::open(&path)?.read_to_string(&mut old)?;
    }
    let plain = old.trim_start_matches(BOM).replace("\r\n", "\n");
    let mut new = change(&plain)?;
    if new == plain {
        return Ok(Outcome::Unchanged);
    }
    if old.contains("\r\n") {
        new = new.replace('\n', "\r\n");
    }
    if old.starts_with(BOM) {
        new.insert_str(0, BOM);
    }
    fs::create_dir_all(path.parent().context("it has no directory")?)?;
    let draft = create_beside(&path, "berth-new", &new, metadata.as_ref())?;
    let backup =
        metadata.map(|like| create_beside(&path, "before-berth", &old, Some(&like))).transpose();
    let replaced = backup.and_then(|backup| match fs::rename(&draft, &path) {
        Ok(()) => Ok(backup),
        Err(error) => backup.map_or(Ok(()), fs::remove_file).and(Err(error)),
    });
    match replaced.inspect_err(|_| drop(fs::remove_file(&draft)))? {
        Some(backup) => Ok(Outcome::Replaced { backup }),
        None => Ok(Outcome::Created),
    }
}

/// Writes `PATH.SUFFIX`, or if that exists, the first of `PATH.SUFFIX.2` and so on that does not.
fn create_beside(
    path: &Path,
    suffix: &str,
    text: &str,
    like: Option<&Metadata>,
) -> io::Result<PathBuf> {
    let mut number = 1;
    loop {
        let mut name = path.as_os_str().to_owned();
        name.push(if number == 1 { format!(".{suffix}") } else { format!(".{suffix}.{number}") });
        // The file may hold a registry's password.
        let mode = if like.is_some() { 0o600 } else { 0o644 };
        match File::options().write(true).create_new(true).mode(mode).open(&name) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => number += 1,
            file => {
                let filled = fill(file?, text, like);
                return filled.inspect_err(|_| drop(fs::remove_file(&name))).map(|()| name.into());
            }
        }
    }
}

fn fill(mut file: File, text: &str, like: Option<&Metadata>) -> io::Result<()> {
    if let Some(like) = like {
        fchown(&file, Some(like.uid()), Some(like.gid()))?;
        file.set_permissions(like.permissions())?;
    }
    file.write_all(text.as_bytes()).and_then(|()| file.sync_all())
}
