//! berth's own log files: `DIR/NAMESPACE/ID/`.
//!
//! A shim locks a container's folder for as long as it writes there. That holds through crashes
//! and reboots as no record could, and tells a follower when the output has ended.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use berth_config::{Logs, Quoted};
use rustix::fs::{AtFlags, FlockOperation, Mode, OFlags, flock};
use rustix::io::Errno;

use super::Stream;
use super::series::Naming;

/// What a folder counts as at the least, so that `logs.keep` bounds their number too.
const MIN_FOLDER_BYTES: u64 = 1 << 20;
/// An empty file that tells berth's folders from others, where `20270115.log` could be found too.
const MARK: &str = ".berth";
/// Readers and pruning hold a lock only for a moment.
const LOCK_ATTEMPTS: u32 = 200;

/// One container's folder.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Folder {
    pub namespace: String,
    pub id: String,
    pub path: PathBuf,
}

pub fn path(dir: &Path, namespace: &str, id: &str) -> anyhow::Result<PathBuf> {
    for name in [namespace, id] {
        let is_plain = !["", ".", ".."].contains(&name) && !name.contains('/');
        anyhow::ensure!(is_plain, "{} cannot be the name of a log folder", Quoted::new(name));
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

/// Creates a folder, and locks it until the result is closed.
pub fn occupy(path: &Path) -> io::Result<OwnedFd> {
    for _ in 0..LOCK_ATTEMPTS {
        create_dir(path)?;
        let locked = open(path).and_then(|dir| {
            flock(&dir, FlockOperation::NonBlockingLockExclusive)?;
            if rustix::fs::fstat(&dir)?.st_nlink == 0 { Err(Errno::NOENT) } else { Ok(dir) }
        });
        match locked {
            Err(Errno::WOULDBLOCK | Errno::NOENT) => std::thread::sleep(Duration::from_millis(10)),
            locked => {
                // On a full disk this fails, and the files are merely never pruned.
                let _ = fs::File::create(path.join(MARK));
                return Ok(locked?);
            }
        }
    }
    Err(io::Error::other("another container with this namespace and id is writing there"))
}

/// Whether a shim still writes to a folder.
pub fn is_occupied(dir: impl AsFd) -> io::Result<bool> {
    match flock(&dir, FlockOperation::NonBlockingLockShared) {
        Err(Errno::WOULDBLOCK) => Ok(true),
        free => Ok(free.and_then(|()| flock(&dir, FlockOperation::Unlock)).map(|()| false)?),
    }
}

/// Every folder in `dir`, sorted. Other things may be there too.
pub fn list(dir: &Path) -> io::Result<Vec<Folder>> {
    let children = |dir: &Path| {
        let entries = fs::read_dir(dir)?.flatten();
        let dirs = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        io::Result::Ok(
            dirs.filter_map(|dir| Some((dir.file_name().into_string().ok()?, dir.path()))),
        )
    };
    let mut folders = Vec::new();
    for (namespace, path) in children(dir)? {
        let ids = children(&path).into_iter().flatten();
        folders.extend(ids.map(|(id, path)| Folder { namespace: namespace.clone(), id, path }));
    }
    folders.sort();
    Ok(folders)
}

/// Removes the files of containers that have ended, those last written longest ago first, until
/// the rest fit in `logs.keep`. Only files with the names that berth gives are touched.
pub fn prune(logs: &Logs) -> io::Result<()> {
    let mut ended = Vec::new();
    for Folder { path, .. } in list(&logs.dir)? {
        if path.join(MARK).exists()
            && let Ok(dir) = open(&path)
            && !is_occupied(&dir)?
        {
            let files =
                log_files(&dir)?.into_iter().filter_map(|name| path.join(name).metadata().ok());
            let files: Vec<_> = files.collect();
            let written: Option<SystemTime> =
                files.iter().filter_map(|it| it.modified().ok()).max();
            let size = files.iter().map(fs::Metadata::len).sum::<u64>().max(MIN_FOLDER_BYTES);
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
        // Its container may have been started again, or another shim be at the same job.
        if let Ok(dir) = open(&path)
            && flock(&dir, FlockOperation::NonBlockingLockExclusive).is_ok()
        {
            for name in log_files(&dir)?.iter().map(String::as_str).chain([MARK]) {
                match rustix::fs::unlinkat(&dir, name, AtFlags::empty()) {
                    Ok(()) | Err(Errno::NOENT) => {}
                    Err(errno) => return Err(errno.into()),
                }
            }
            // Whatever else someone keeps there stays.
            let _ = fs::remove_dir(&path);
        }
    }
    Ok(())
}

fn log_files(dir: &OwnedFd) -> io::Result<Vec<String>> {
    let mut names = Vec::new();
    for naming in Stream::BOTH.map(Naming::raw).into_iter().chain([Naming::framed()]) {
        names.extend(naming.numbers(dir.as_fd())?.map(|number| naming.name(number)));
    }
    Ok(names)
}
