//! A spec's read-only and masked paths. One that does not exist needs no protection.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::dev::is_null_device;
use super::mount;
use super::root::Root;
use crate::sys::{self, MountAttr};

/// Like runc's remount, this keeps nosuid, nodev and noexec, and clears nosymfollow.
const READ_ONLY: MountAttr = MountAttr {
    set: libc::MOUNT_ATTR_RDONLY,
    clear: libc::MOUNT_ATTR_NOSYMFOLLOW,
    propagation: 0,
    userns_fd: 0,
};

pub fn make_read_only(root: &Root, paths: &[String]) -> Result<()> {
    each_existing(root, paths, "make read-only", |target| {
        // Init would not see a mount on top of its root.
        if root.is(target)? {
            return Ok(sys::set_mount_attr(root.as_fd(), READ_ONLY, false)?);
        }
        let copy = mount::clone_tree(target.as_fd(), true)?;
        sys::set_mount_attr(copy.as_fd(), READ_ONLY, false)?;
        Ok(mount::attach(&copy, target)?)
    })
}

/// Covers files with the null device, and directories with an empty read-only filesystem.
pub fn mask(root: &Root, paths: &[String]) -> Result<()> {
    let mut null = None;
    let mut empty: Option<OwnedFd> = None;
    each_existing(root, paths, "mask", |target| {
        if mount::is_directory(target)? {
            let cover = match &empty {
                Some(first) => mount::clone_tree(first.as_fd(), false)?,
                None => mount::new_filesystem("tmpfs", true)?,
            };
            mount::attach(&cover, target)?;
            empty.get_or_insert(cover);
            return Ok(());
        }
        let null = match &null {
            Some(null) => null,
            None => null.insert(open_null(root)?),
        };
        Ok(mount::attach(&mount::clone_tree(null.as_fd(), false)?, target)?)
    })
}

/// Were this a link to a file under `/proc/sys`, masking would bind that file writable.
fn open_null(root: &Root) -> Result<OwnedFd> {
    let null = root.follow(Path::new("/dev/null"), OFlags::empty()).context("open /dev/null")?;
    ensure!(is_null_device(null.as_fd()), "the container's /dev/null is not the null device");
    Ok(null)
}

fn each_existing(
    root: &Root,
    paths: &[String],
    action: &str,
    mut protect: impl FnMut(&OwnedFd) -> Result<()>,
) -> Result<()> {
    paths.iter().try_for_each(|path| {
        match root.follow(Path::new(path), OFlags::empty()) {
            Err(Errno::NOENT) => Ok(()),
            target => target.map_err(Into::into).and_then(|target| protect(&target)),
        }
        .with_context(|| format!("{action} {path:?}"))
    })
}
