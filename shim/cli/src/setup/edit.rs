//! Edits configuration files, with backups. Either all of the edits are applied, or none.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::fs::{XattrFlags, fsetxattr, getxattr, listxattr};

const MAX_BYTES: u64 = 4 << 20;
/// Linux's limit on an extended attribute, and on the list of their names.
const MAX_XATTR_BYTES: usize = 64 << 10;
const BOM: &str = "\u{feff}";
pub const BACKUP: &str = "before-berth";

/// A text file as it was read. A missing file reads as empty.
#[derive(Clone)]
pub struct Original {
    pub path: PathBuf,
    /// The content, without a BOM and with LF line ends.
    pub text: String,
    /// The path that backups are named after; by default the file's own, with symlinks resolved.
    pub backup_stem: PathBuf,
    raw: String,
    metadata: Option<Metadata>,
}

/// A change to one file.
pub struct Edit {
    pub file: Original,
    /// `None` deletes it.
    pub text: Option<String>,
    keep_backup: bool,
}

/// An edit whose new file and backup are on disk.
struct Prepared<'a> {
    edit: &'a Edit,
    new_file: Option<PendingFile>,
    backup: Option<PendingFile>,
}

/// A file that is removed again unless it is kept.
struct PendingFile(PathBuf);

impl Original {
    pub fn read(path: &Path) -> Result<Self> {
        let path = std::path::absolute(path)?;
        let metadata = match path.metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                ensure!(!path.is_symlink(), "it is a link to a file that does not exist");
                None
            }
            metadata => Some(metadata?),
        };
        let mut bytes = Vec::new();
        if let Some(metadata) = &metadata {
            ensure!(metadata.is_file(), "it is not a regular file");
            ensure!(metadata.len() <= MAX_BYTES, "it is larger than {MAX_BYTES} bytes");
            File::open(&path)?.take(MAX_BYTES).read_to_end(&mut bytes)?;
        }
        let raw = String::from_utf8(bytes).map_err(|error| {
            let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
            let line = valid.split(|&byte| byte == b'\n').count();
            anyhow!("line {line} is not UTF-8; save the file in that encoding")
        })?;
        let text = raw.trim_start_matches(BOM).replace("\r\n", "\n");
        Ok(Self { backup_stem: resolve(&path), path, text, raw, metadata })
    }

    pub fn exists(&self) -> bool {
        self.metadata.is_some()
    }

    pub fn has_bom(&self) -> bool {
        self.raw.starts_with(BOM)
    }

    /// The texts of its backups, the newest first.
    pub fn backups(&self) -> Vec<String> {
        let first = numbered(&self.backup_stem, BACKUP, 1);
        let prefix = first.file_name().unwrap_or_default().as_encoded_bytes();
        let entries = first.parent().and_then(|dir| fs::read_dir(dir).ok()).into_iter().flatten();
        let entries = entries.flatten();
        let entries = entries.filter(|it| it.file_name().as_encoded_bytes().starts_with(prefix));
        let mut backups = Vec::from_iter(entries.filter_map(|it| Self::read(&it.path()).ok()));
        backups.sort_by_key(|it| {
            let modified = it.metadata.as_ref().and_then(|metadata| metadata.modified().ok());
            (modified, it.path.as_os_str().len(), it.path.clone())
        });
        backups.into_iter().rev().map(|it| it.text).collect()
    }

    /// `None` if the file has that text already.
    pub fn replace(&self, text: String) -> Option<Edit> {
        (text != self.text).then(|| Edit {
            file: self.clone(),
            text: Some(text),
            keep_backup: true,
        })
    }

    /// `None` if there is no such file.
    pub fn delete(&self, keep_backup: bool) -> Option<Edit> {
        self.exists().then(|| Edit { file: self.clone(), text: None, keep_backup })
    }

    /// `text`, with the BOM and the line ends that the file has.
    pub fn encode(&self, text: &str) -> String {
        let line_end = if self.raw.contains("\r\n") { "\r\n" } else { "\n" };
        format!("{}{}", if self.has_bom() { BOM } else { "" }, text.replace('\n', line_end))
    }
}

/// Resolves the symlinks in the longest prefix of `path` that exists.
pub fn resolve(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| match (path.parent(), path.file_name()) {
        (Some(dir), Some(name)) => resolve(dir).join(name),
        _ => path.to_owned(),
    })
}

/// Applies the edits, and returns a message for each file. A file keeps its owner, mode and
/// extended attributes, and a symlink to it stays a symlink.
pub fn apply(edits: &[Edit]) -> Result<Vec<String>> {
    let prepare = |edit| Prepared::new(edit).with_context(|| format!("write {:?}", edit.file.path));
    let prepared = edits.iter().map(prepare).collect::<Result<Vec<_>>>()?;
    for (done, it) in prepared.iter().enumerate() {
        if let Err(error) = it.commit() {
            for earlier in &prepared[..done] {
                if let Err(error) = earlier.undo() {
                    log::error!("{:?} could not be put back: {error}", earlier.edit.file.path);
                }
            }
            return Err(error).with_context(|| format!("replace {:?}", it.edit.file.path));
        }
    }
    Ok(prepared.into_iter().map(Prepared::finish).collect())
}

impl<'a> Prepared<'a> {
    fn new(edit: &'a Edit) -> Result<Self> {
        let Edit { file, text, keep_backup } = edit;
        let is_unchanged = Original::read(&file.path)?.raw == file.raw;
        ensure!(is_unchanged, "another program has changed it meanwhile; try again");
        let real = resolve(&file.path);
        fs::create_dir_all(real.parent().context("it has no directory")?)?;
        let new_file = text.as_ref().map(|it| create(&real, "berth-new", &file.encode(it), file));
        let new_file = new_file.transpose()?;
        let backup = file.exists() && *keep_backup;
        let backup = backup.then(|| create(&file.backup_stem, BACKUP, &file.raw, file));
        Ok(Self { edit, new_file, backup: backup.transpose()? })
    }

    fn commit(&self) -> io::Result<()> {
        match &self.new_file {
            Some(new_file) => fs::rename(&new_file.0, resolve(&self.edit.file.path)),
            None => fs::remove_file(&self.edit.file.path),
        }
    }

    fn undo(&self) -> io::Result<()> {
        let (file, real) = (&self.edit.file, resolve(&self.edit.file.path));
        match file.exists() {
            true => fs::rename(&create(&real, "berth-new", &file.raw, file)?.0, real),
            false => fs::remove_file(real),
        }
    }

    fn finish(self) -> String {
        let Edit { file, text, .. } = self.edit;
        let verb = match (text, file.exists()) {
            (Some(_), true) => "changed",
            (Some(_), false) => "wrote",
            (None, _) => "removed",
        };
        self.new_file.map(PendingFile::keep);
        match self.backup.map(PendingFile::keep) {
            Some(backup) => format!("{verb} {:?}, and kept {backup:?}", file.path),
            None => format!("{verb} {:?}", file.path),
        }
    }
}

impl PendingFile {
    fn keep(mut self) -> PathBuf {
        std::mem::take(&mut self.0)
    }
}

impl Drop for PendingFile {
    fn drop(&mut self) {
        if !self.0.as_os_str().is_empty() {
            let _ = fs::remove_file(&self.0);
        }
    }
}

/// `STEM.SUFFIX`, then `STEM.SUFFIX.2` and so on.
pub fn numbered(stem: &Path, suffix: &str, number: u32) -> PathBuf {
    let mut name = stem.as_os_str().to_owned();
    name.push(if number == 1 { format!(".{suffix}") } else { format!(".{suffix}.{number}") });
    name.into()
}

/// Writes `text` to the first [`numbered`] path that does not exist.
fn create(stem: &Path, suffix: &str, text: &str, original: &Original) -> io::Result<PendingFile> {
    // The file may contain registry credentials, so it is private until it has the original's mode.
    let mode = if original.exists() { 0o600 } else { 0o644 };
    let mut number = 1;
    loop {
        let path = numbered(stem, suffix, number);
        match File::options().write(true).create_new(true).mode(mode).open(&path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => number += 1,
            file => {
                let (file, created) = (file?, PendingFile(path));
                return write_like(file, text, original).map(|()| created);
            }
        }
    }
}

fn write_like(mut file: File, text: &str, original: &Original) -> io::Result<()> {
    if let Some(metadata) = &original.metadata {
        fchown(&file, Some(metadata.uid()), Some(metadata.gid()))?;
        file.set_permissions(metadata.permissions())?;
        copy_xattrs(&original.path, &file);
    }
    file.write_all(text.as_bytes()).and_then(|()| file.sync_all())
}

/// Preserves the SELinux label and the ACL, among others. The IMA and EVM attributes are skipped,
/// since they sign the old content.
fn copy_xattrs(from: &Path, to: &File) {
    let (mut names, mut value) = (vec![0; MAX_XATTR_BYTES], vec![0; MAX_XATTR_BYTES]);
    let length = listxattr(from, &mut names[..]).unwrap_or(0);
    let is_copied = |name: &&[u8]| !matches!(*name, b"" | b"security.ima" | b"security.evm");
    for name in names[..length].split(|&byte| byte == 0).filter(is_copied) {
        let copied = getxattr(from, name, &mut value[..])
            .and_then(|length| fsetxattr(to, name, &value[..length], XattrFlags::empty()));
        if let Err(error) = copied {
            log::warn!("the attribute {} of {from:?} is not kept: {error}", name.escape_ascii());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn replace(path: &Path, text: &str) -> Edit {
        Original::read(path).unwrap().replace(text.into()).unwrap()
    }

    #[test]
    fn a_link_a_bom_and_crlf_are_kept_and_backups_come_newest_first() {
        let dir = tempfile::tempdir().unwrap();
        let (real, link) = (dir.path().join("real"), dir.path().join("link"));
        fs::write(&real, "\u{feff}0\r\n").unwrap();
        std::os::unix::fs::symlink(&real, &link).unwrap();
        for round in 1..=11 {
            apply(&[replace(&link, &format!("{round}\n"))]).unwrap();
        }
        assert!(link.is_symlink());
        assert_eq!(fs::read_to_string(&real).unwrap(), "\u{feff}11\r\n");
        assert_eq!(Original::read(&link).unwrap().backups()[..3], ["10\n", "9\n", "8\n"]);
    }

    #[test]
    fn a_file_that_has_changed_since_it_was_read_stops_every_edit() {
        let dir = tempfile::tempdir().unwrap();
        let paths = ["a", "b"].map(|name| dir.path().join(name));
        paths.iter().for_each(|path| fs::write(path, "old").unwrap());
        let edits = paths.each_ref().map(|path| replace(path, "new"));
        fs::write(&paths[1], "theirs").unwrap();
        assert!(format!("{:#}", apply(&edits).unwrap_err()).contains("changed it meanwhile"));
        assert_eq!(paths.map(|path| fs::read_to_string(path).unwrap()), ["old", "theirs"]);
        assert_eq!(fs::read_dir(&dir).unwrap().count(), 2);
    }
}
