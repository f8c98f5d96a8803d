//! Small files of the kernel and of berth, with errors that name them.

use std::fmt::Display;
use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use berth_config::Quoted;

/// Most files that are read whole are shorter.
const USUAL_BYTES: usize = 1024;

/// An operation on a file that failed.
#[derive(Debug, thiserror::Error)]
#[error("{action} {path:?}")]
pub struct FileError {
    action: String,
    path: PathBuf,
    source: io::Error,
}

impl FileError {
    /// For `map_err`: says that `action` on `path` failed.
    pub fn at<E: Into<io::Error>>(action: &str, path: &Path) -> impl FnOnce(E) -> Self {
        move |error| Self { action: action.to_owned(), path: path.to_owned(), source: error.into() }
    }

    /// The kind of the underlying error.
    pub fn kind(&self) -> io::ErrorKind {
        self.source.kind()
    }

    /// Whether the file does not exist. A cgroup that is being removed answers `ENODEV`, and a
    /// process that has gone `ESRCH`.
    pub fn is_gone(&self) -> bool {
        use rustix::io::Errno;
        matches!(
            Errno::from_io_error(&self.source),
            Some(Errno::NOENT | Errno::NODEV | Errno::SRCH)
        )
    }
}

/// Turns "the file is gone" into `None`.
pub fn unless_gone<T>(result: Result<T, FileError>) -> Result<Option<T>, FileError> {
    match result {
        Err(error) if error.is_gone() => Ok(None),
        other => other.map(Some),
    }
}

/// Reads a text file.
pub fn read(path: &Path) -> Result<String, FileError> {
    let mut text = String::with_capacity(USUAL_BYTES);
    open_unsized(path)
        .and_then(|mut file| file.read_to_string(&mut text))
        .map_err(FileError::at("read", path))?;
    Ok(text)
}

/// Reads a small file that need not be text.
pub fn read_bytes(path: &Path) -> Result<Vec<u8>, FileError> {
    let mut bytes = Vec::with_capacity(USUAL_BYTES);
    open_unsized(path)
        .and_then(|mut file| file.read_to_end(&mut bytes))
        .map_err(FileError::at("read", path))?;
    Ok(bytes)
}

/// Kernel files report a false size, so asking for it, as `File` does, would only cost system calls.
fn open_unsized(path: &Path) -> io::Result<impl Read> {
    Ok(File::open(path)?.take(u64::MAX))
}

/// Reads a file, and fails if that is larger than `max_bytes` bytes.
pub fn read_bounded(path: &Path, max_bytes: u64) -> Result<Vec<u8>, FileError> {
    File::open(path)
        .and_then(|file| read_to_end_bounded(file, max_bytes))
        .map_err(FileError::at("read", path))
}

/// Reads `source` to its end, and fails if that is more than `max_bytes` bytes.
pub fn read_to_end_bounded(source: impl Read, max_bytes: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(16 << 10);
    if source.take(max_bytes.saturating_add(1)).read_to_end(&mut bytes)? as u64 > max_bytes {
        return Err(io::Error::other(format!("it is larger than {max_bytes} bytes")));
    }
    Ok(bytes)
}

/// Reads a file that holds one value.
pub fn parse<T: FromStr<Err: Display>>(path: &Path) -> Result<T, FileError> {
    read(path)?.trim().parse().map_err(|error: T::Err| {
        FileError::at("parse", path)(io::Error::new(io::ErrorKind::InvalidData, error.to_string()))
    })
}

/// Writes `value` to a kernel file in a single call.
pub fn write(path: &Path, value: impl Display) -> Result<(), FileError> {
    write_each(path, [value])
}

/// Writes each of `values` to a kernel file in a call of its own.
pub fn write_each(path: &Path, values: impl IntoIterator<Item: Display>) -> Result<(), FileError> {
    let mut opened = None;
    values.into_iter().try_for_each(|value| {
        let value = value.to_string();
        let file = opened.take().map_or_else(|| OpenOptions::new().write(true).open(path), Ok);
        file.and_then(|file| opened.insert(file).write_all(value.as_bytes())).map_err(|error| {
            FileError::at(&format!("write {} to", Quoted::new(&value)), path)(error)
        })
    })
}

/// Replaces `path` by renaming, so that a reader sees the old content or the new, never a part.
/// The caller ensures that there is one writer at a time.
pub fn replace(path: &Path, content: &[u8], mode: u32) -> Result<(), FileError> {
    let temporary = temporary_path(path);
    OpenOptions::new()
        .write(true)
        .create(true)
        .truncate(true)
        .mode(mode)
        .open(&temporary)
        .and_then(|mut file| file.write_all(content))
        .and_then(|()| fs::rename(&temporary, path))
        .inspect_err(|_| drop(fs::remove_file(&temporary)))
        .map_err(FileError::at("write", path))
}

/// Removes what [`replace`] wrote, or had begun to write when it was killed.
pub fn remove_replaced(path: &Path) -> Result<(), FileError> {
    remove(&temporary_path(path)).and_then(|()| remove(path))
}

fn temporary_path(path: &Path) -> PathBuf {
    let mut name = std::ffi::OsString::from(".");
    name.push(path.file_name().unwrap_or_default());
    path.with_file_name(name)
}

/// An empty file in memory.
pub fn memfd() -> io::Result<File> {
    Ok(rustix::fs::memfd_create("berth", rustix::fs::MemfdFlags::CLOEXEC)?.into())
}

/// Removes a file if it exists.
pub fn remove(path: &Path) -> Result<(), FileError> {
    unless_gone(fs::remove_file(path).map_err(FileError::at("remove", path))).map(drop)
}

/// Creates a directory, and its parents, that only the owner can enter.
pub fn private_dir(path: &Path) -> Result<(), FileError> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(path)
        .map_err(FileError::at("create", path))
}

/// Takes an exclusive `fcntl` lock, and holds it until the file is closed. The wait has no bound,
/// so berth itself uses [`lock::acquire`](crate::lock::acquire).
pub fn lock(path: &Path) -> Result<File, FileError> {
    let file = OpenOptions::new()
        .write(true)
        .create(true)
        .truncate(false)
        .mode(0o600)
        .open(path)
        .map_err(FileError::at("open", path))?;
    let exclusive = rustix::fs::FlockOperation::LockExclusive;
    rustix::io::retry_on_intr(|| rustix::fs::fcntl_lock(&file, exclusive))
        .map_err(FileError::at("lock", path))?;
    Ok(file)
}
