//! `linux.readonlyPaths` and `linux.maskedPaths`. A path that does not exist is skipped.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use berth_sys::mount::{MountAttr, set_mount_attr};
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::dev::is_null_device;
use super::mount;
use super::root::Root;

/// Like the remount in runc's `readonlyPath`, this keeps nosuid, nodev and noexec, and clears
/// nosymfollow.
const READ_ONLY: MountAttr = MountAttr {
    set: libc::MOUNT_ATTR_RDONLY,
    clear: libc::MOUNT_ATTR_NOSYMFOLLOW,
    propagation: 0,
    userns_fd: 0,
};

pub fn make_read_only(root: &Root, paths: &[String]) -> Result<()> {
    for_each_existing(root, paths, "make read-only", |target| {
        // Init would not see a mount on top of its root.
        if root.is_root(target)? {
            return Ok(set_mount_attr(root.as_fd(), READ_ONLY, false)?);
        }
        let copy = mount::clone_tree(target.as_fd(), true)?;
        set_mount_attr(copy.as_fd(), READ_ONLY, false)?;
        Ok(mount::attach(&copy, target)?)
    })
}

/// Mounts the null device on files, and an empty read-only tmpfs on directories, as runc's
/// `maskPaths` does.
pub fn mask(root: &Root, paths: &[String]) -> Result<()> {
    let mut null = None;
    let mut first_tmpfs: Option<OwnedFd> = None;
    for_each_existing(root, paths, "mask", |target| {
        if mount::is_directory(target)? {
            let tmpfs = match &first_tmpfs {
                Some(first) => mount::clone_tree(first.as_fd(), false)?,
                None => mount::new_filesystem("tmpfs", true)?,
            };
            mount::attach(&tmpfs, target)?;
            first_tmpfs.get_or_insert(tmpfs);
            return Ok(());
        }
        let null = match &null {
            Some(null) => null,
            None => null.insert(open_null(root)?),
        };
        Ok(mount::attach(&mount::clone_tree(null.as_fd(), false)?, target)?)
    })
}

/// If `/dev/null` were a symlink to a file under `/proc/sys`, masking would create a writable mount
/// of that file (CVE-2025-31133).
fn open_null(root: &Root) -> Result<OwnedFd> {
    let null =
        root.open_following(Path::new("/dev/null"), OFlags::empty()).context("open /dev/null")?;
    ensure!(is_null_device(null.as_fd()), "the container's /dev/null is not the null device");
    Ok(null)
}

fn for_each_existing(
    root: &Root,
    paths: &[String],
    action: &str,
    mut apply: impl FnMut(&OwnedFd) -> Result<()>,
) -> Result<()> {
    paths.iter().try_for_each(|path| {
        match root.open_following(Path::new(path), OFlags::empty()) {
            Err(Errno::NOENT) => Ok(()),
            target => target.map_err(Into::into).and_then(|target| apply(&target)),
        }
        .with_context(|| format!("{action} {path:?}"))
    })
}
