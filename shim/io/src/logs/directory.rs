//! berth's own log directories: `DIR/NAMESPACE/ID/`.
//!
//! A shim holds a flock(2) on a container's directory for as long as it writes there. Unlike a
//! state file, the lock cannot go stale after a crash or a reboot. It also tells a follower when
//! the output has ended.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use berth_config::Quoted;
use berth_config::settings::Logs;
use rustix::fs::{AtFlags, FlockOperation, Mode, OFlags, flock};
use rustix::io::Errno;

use super::rotation::FileNames;
use super::stream::Stream;
use crate::error::Error;

/// The least size that a directory counts as, so that `logs.keep` also bounds their number.
const MIN_DIR_BYTES: u64 = 1 << 20;
/// The file that marks a directory as berth's. Another program's directory could also hold a name
/// such as `20270115.log`. It has the name by which users know the container, or is empty.
const MARKER_FILE: &str = ".berth";
/// Attempts to take the lock, 10 ms apart. Readers and pruning hold it only briefly.
const LOCK_ATTEMPTS: u32 = 200;

/// One container's log directory.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct LogDir {
    /// The containerd namespace.
    pub namespace: String,
    /// The container's id.
    pub id: String,
    /// `DIR/NAMESPACE/ID`.
    pub path: PathBuf,
}

impl LogDir {
    /// The name by which users knew its container, and when that last started.
    pub fn user_name(&self) -> Option<(String, SystemTime)> {
        let marker = self.path.join(MARKER_FILE);
        let name = fs::read_to_string(&marker).ok().filter(|name| !name.is_empty())?;
        Some((name, marker.metadata().ok()?.modified().ok()?))
    }
}

/// On a full disk this fails, and the directory is then found only by its container's id.
pub fn write_user_name(path: &Path, name: &str) {
    let _ = fs::write(path.join(MARKER_FILE), name);
}

pub fn path(dir: &Path, namespace: &str, id: &str) -> Result<PathBuf, Error> {
    for name in [namespace, id] {
        let is_plain = !["", ".", ".."].contains(&name) && !name.contains('/');
        if !is_plain {
            let name = Quoted::new(name);
            return Err(Error::other(format_args!("{name} cannot be the name of a log directory")));
        }
    }
    Ok(dir.join(namespace).join(id))
}

pub fn create_dir(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o750).create(path)
}

pub fn open(path: &Path) -> Result<OwnedFd, Errno> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    rustix::fs::open(path, flags, Mode::empty())
}

/// Creates a log directory, and locks it until the returned descriptor is closed.
pub fn create_and_lock(path: &Path) -> io::Result<OwnedFd> {
    for _ in 0..LOCK_ATTEMPTS {
        create_dir(path)?;
        let locked = open(path).and_then(|dir| {
            flock(&dir, FlockOperation::NonBlockingLockExclusive)?;
            if rustix::fs::fstat(&dir)?.st_nlink == 0 { Err(Errno::NOENT) } else { Ok(dir) }
        });
        match locked {
            Err(Errno::WOULDBLOCK | Errno::NOENT) => std::thread::sleep(Duration::from_millis(10)),
            locked => {
                // On a full disk this fails. The only effect is that the files are never pruned.
                let _ = fs::File::create(path.join(MARKER_FILE));
                return Ok(locked?);
            }
        }
    }
    Err(io::Error::other("another container with this namespace and id is writing there"))
}

/// Whether a shim still writes to the directory.
pub fn is_locked(dir: impl AsFd) -> io::Result<bool> {
    match flock(&dir, FlockOperation::NonBlockingLockShared) {
        Err(Errno::WOULDBLOCK) => Ok(true),
        free => Ok(free.and_then(|()| flock(&dir, FlockOperation::Unlock)).map(|()| false)?),
    }
}

/// Every `NAMESPACE/ID` directory in `dir`, sorted. The list may include directories that are not
/// berth's.
pub fn list_dirs(dir: &Path) -> io::Result<Vec<LogDir>> {
    let children = |dir: &Path| {
        let entries = fs::read_dir(dir)?.flatten();
        let dirs = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        io::Result::Ok(
            dirs.filter_map(|dir| Some((dir.file_name().into_string().ok()?, dir.path()))),
        )
    };
    let mut log_dirs = Vec::new();
    for (namespace, path) in children(dir)? {
        let ids = children(&path).into_iter().flatten();
        log_dirs.extend(ids.map(|(id, path)| LogDir { namespace: namespace.clone(), id, path }));
    }
    log_dirs.sort();
    Ok(log_dirs)
}

/// Removes the files of containers that have ended, least recently written first, until the rest
/// fit in `logs.keep`. Only files with berth's name patterns are removed.
pub fn prune(logs: &Logs) -> io::Result<()> {
    let mut ended = Vec::new();
    for LogDir { path, .. } in list_dirs(&logs.dir)? {
        if path.join(MARKER_FILE).exists()
            && let Ok(dir) = open(&path)
            && !is_locked(&dir)?
        {
            let files =
                log_files(&dir)?.into_iter().filter_map(|name| path.join(name).metadata().ok());
            let files: Vec<_> = files.collect();
            let written: Option<SystemTime> =
                files.iter().filter_map(|it| it.modified().ok()).max();
            let size = files.iter().map(fs::Metadata::len).sum::<u64>().max(MIN_DIR_BYTES);
            ended.push((written, size, path));
        }
    }
    ended.sort();
    let mut total: u64 = ended.iter().map(|(_, size, _)| size).sum();
    for (_, size, path) in ended {
        if total <= logs.keep.0 {
            break;
        }
        total -= size;
        // The container may have restarted since, or another shim may be pruning too.
        if let Ok(dir) = open(&path)
            && flock(&dir, FlockOperation::NonBlockingLockExclusive).is_ok()
        {
            for name in log_files(&dir)?.iter().map(String::as_str).chain([MARKER_FILE]) {
                match rustix::fs::unlinkat(&dir, name, AtFlags::empty()) {
                    Ok(()) | Err(Errno::NOENT) => {}
                    Err(errno) => return Err(errno.into()),
                }
            }
            // This fails if the directory holds other files, which are kept.
            let _ = fs::remove_dir(&path);
        }
    }
    Ok(())
}

fn log_files(dir: &OwnedFd) -> io::Result<Vec<String>> {
    let mut names = Vec::new();
    for pattern in Stream::BOTH.map(FileNames::raw).into_iter().chain([FileNames::records()]) {
        names.extend(pattern.numbers(dir.as_fd())?.map(|number| pattern.name(number)));
    }
    Ok(names)
}
