//! Walking and removing a cgroup directory with all that is below it.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use berth_sys::files::{FileError, unless_gone};

/// The kernel can keep a cgroup busy for a moment after its last process has left `cgroup.procs`,
/// and keep its exclusive CPUs after it has been removed. It sends no notification of either.
pub const REMOVAL_TIMEOUT: Duration = Duration::from_millis(500);

/// `dir` and every directory below it, parents first.
pub fn subtree(dir: &Path) -> Result<Vec<PathBuf>, FileError> {
    let mut dirs = vec![dir.to_owned()];
    let mut next = 0;
    while let Some(dir) = dirs.get(next).cloned() {
        next += 1;
        // A directory has two links, and one more for each child.
        if dir.metadata().is_ok_and(|meta| meta.nlink() == 2) {
            continue;
        }
        let entries = match unless_gone(fs::read_dir(&dir).map_err(FileError::at("list", &dir))) {
            // A container can nest its cgroups deeper than a path reaches.
            Err(error) if error.kind() == ErrorKind::InvalidFilename => None,
            entries => entries?,
        };
        let children = entries.into_iter().flatten().flatten();
        let children = children.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        dirs.extend(children.map(|entry| entry.path()));
    }
    Ok(dirs)
}

/// Removes `dir` and its children, if it exists.
pub fn remove_tree(dir: &Path) -> Result<(), FileError> {
    let remove = |dir: &Path| {
        unless_gone(fs::remove_dir(dir).map_err(FileError::at("remove cgroup", dir))).map(drop)
    };
    let deadline = Instant::now() + REMOVAL_TIMEOUT;
    loop {
        match remove(dir).or_else(|_| subtree(dir)?.iter().rev().try_for_each(|dir| remove(dir))) {
            Err(error) if error.kind() == ErrorKind::ResourceBusy && Instant::now() < deadline => {
                std::thread::sleep(Duration::from_millis(1));
            }
            result => return result,
        }
    }
}
