//! Walking and removing a cgroup directory with all that is below it.
//!
//! A container can nest its cgroups deeper than `PATH_MAX` reaches, and deeper than a process has
//! descriptors. So a walk keeps only its current directory open, and goes back up through `..`,
//! which is safe because the kernel never moves a cgroup to another parent.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use berth_sys::files::{FileError, unless_gone};

/// The kernel can keep a cgroup busy for a moment after its last process has left `cgroup.procs`,
/// and keep its exclusive CPUs after it has been removed. It sends no notification of either.
pub const REMOVAL_TIMEOUT: Duration = Duration::from_millis(500);
/// A running container can create cgroups as fast as a walk visits them.
pub const WALK_TIMEOUT: Duration = Duration::from_secs(20);
/// Longer paths are replaced by ones through `/proc/self/fd`, which are quick to resolve but say
/// less in a message.
const MAX_PATH_BYTES: usize = 512;

/// Whether a cgroup's directory exists and has another below it.
pub fn has_children(dir: &Path) -> bool {
    // A directory has two links, and one more for each child.
    dir.metadata().is_ok_and(|meta| meta.nlink() != 2)
}

/// Calls `visit` with `root` and each directory below it, parents first, for as long as it returns
/// true. Each path is valid only during the call.
pub fn for_each(
    root: &Path,
    mut visit: impl FnMut(&Path) -> Result<bool, FileError>,
) -> Result<(), FileError> {
    let mut goes_on = true;
    let enter = |dir: &Path, _: Option<&()>| {
        goes_on = goes_on && visit(dir)?;
        Ok(goes_on.then_some(()))
    };
    walk(root, WALK_TIMEOUT, enter, |_, ()| Ok(()))
}

/// Calls `enter` with each directory before its children, and `leave` after them. What `enter`
/// returns is passed to `enter` for the children, and then to `leave`. `None` skips all of that.
pub fn walk<T>(
    root: &Path,
    timeout: Duration,
    mut enter: impl FnMut(&Path, Option<&T>) -> Result<Option<T>, FileError>,
    leave: impl FnMut(&Path, T) -> Result<(), FileError>,
) -> Result<(), FileError> {
    let deadline = Instant::now() + timeout;
    let in_time = |dir: &Path, parent: Option<&T>| {
        if Instant::now() > deadline {
            let reason = format!("its child cgroups take more than {timeout:?}");
            return Err(FileError::at("walk", root)(io::Error::new(ErrorKind::TimedOut, reason)));
        }
        enter(dir, parent)
    };
    walk_to_end(root, in_time, leave)
}

/// Removes `dir` and its children, if it exists. They must have no processes.
pub fn remove_tree(dir: &Path) -> Result<(), FileError> {
    let remove = |dir: &Path, ()| {
        unless_gone(fs::remove_dir(dir).map_err(FileError::at("remove cgroup", dir))).map(drop)
    };
    let deadline = Instant::now() + REMOVAL_TIMEOUT;
    loop {
        match remove(dir, ()).or_else(|_| walk_to_end(dir, |_, _| Ok(Some(())), remove)) {
            Err(error) if error.kind() == ErrorKind::ResourceBusy && Instant::now() < deadline => {
                std::thread::sleep(Duration::from_millis(1));
            }
            result => return result,
        }
    }
}

fn walk_to_end<T>(
    root: &Path,
    mut enter: impl FnMut(&Path, Option<&T>) -> Result<Option<T>, FileError>,
    mut leave: impl FnMut(&Path, T) -> Result<(), FileError>,
) -> Result<(), FileError> {
    let Some(value) = enter(root, None)? else { return Ok(()) };
    let Some((dir, children)) = open_parent(root)? else { return leave(root, value) };
    let mut cursor = Cursor { dir, path: root.to_owned() };
    // For each directory from the root to the cursor: its value, and the children still to visit.
    let mut levels = vec![(value, children)];
    while let Some((value, mut children)) = levels.pop() {
        let Some(name) = children.pop() else {
            let dir = if levels.is_empty() { root.to_owned() } else { cursor.ascend()? };
            leave(&dir, value)?;
            continue;
        };
        let child = cursor.join(&name);
        let entered = enter(&child, Some(&value))?;
        levels.push((value, children));
        let Some(value) = entered else { continue };
        match open_parent(&child)? {
            Some((dir, children)) => {
                cursor.dir = dir;
                cursor.path.push(name);
                levels.push((value, children));
            }
            None => leave(&child, value)?,
        }
    }
    Ok(())
}

/// Opens and lists a directory, unless it has no children or is gone.
fn open_parent(dir: &Path) -> Result<Option<(File, Vec<OsString>)>, FileError> {
    if !has_children(dir) {
        return Ok(None);
    }
    let open = || {
        let entries = fs::read_dir(dir)?.flatten();
        let children = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        io::Result::Ok((File::open(dir)?, children.map(|entry| entry.file_name()).collect()))
    };
    unless_gone(open().map_err(FileError::at("list", dir)))
}

/// The directory whose children a walk is visiting.
struct Cursor {
    dir: File,
    /// Of any length.
    path: PathBuf,
}

impl Cursor {
    fn join(&self, name: &OsStr) -> PathBuf {
        match self.path.as_os_str().len() {
            ..MAX_PATH_BYTES => self.path.join(name),
            _ => PathBuf::from(format!("/proc/self/fd/{}", self.dir.as_raw_fd())).join(name),
        }
    }

    /// Returns a path of the directory that it has left.
    fn ascend(&mut self) -> Result<PathBuf, FileError> {
        use rustix::fs::{Mode, OFlags, openat};
        let name = self.path.file_name().unwrap_or_default().to_owned();
        let parent = openat(&self.dir, "..", OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        self.dir = parent.map_err(FileError::at("open the parent of", &self.join(&name)))?.into();
        self.path.pop();
        Ok(self.join(&name))
    }
}

#[cfg(test)]
mod tests {
    use rustix::fs::{Mode, OFlags, mkdirat, openat};

    use super::*;

    #[test]
    fn a_tree_past_path_max_is_walked_in_order_and_removed() {
        let temporary = tempfile::tempdir().unwrap();
        let root = temporary.path().join("root");
        fs::create_dir(&root).unwrap();
        let (mut dir, long) = (File::open(&root).unwrap(), "n".repeat(200));
        for _ in 0..100 {
            ["leaf", &long].iter().for_each(|name| mkdirat(&dir, *name, Mode::RWXU).unwrap());
            dir = openat(&dir, &long, OFlags::PATH, Mode::empty()).unwrap().into();
        }

        let inode = |dir: &Path| dir.metadata().unwrap().ino();
        let enter = |dir: &Path, parent: Option<&u64>| {
            assert!(parent.is_none_or(|&parent| parent == inode(&dir.join(".."))));
            Ok(Some(inode(dir)))
        };
        let mut left = Vec::new();
        let leave = |dir: &Path, entered| {
            assert_eq!(inode(dir), entered);
            left.push(entered);
            Ok(())
        };
        walk(&root, WALK_TIMEOUT, enter, leave).unwrap();
        assert_eq!((left.len(), left.last()), (201, Some(&inode(&root))));

        remove_tree(&root).unwrap();
        assert!(!root.exists());
    }
}
