//! A spec's read-only and masked paths. One that does not exist needs no protection.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustix::io::Errno;

use super::dev::is_null_device;
use super::mount;
use super::root::Root;

pub fn make_read_only(root: &Root, paths: &[String]) -> Result<()> {
    each_existing(root, paths, "make read-only", |target| {
        let copy = mount::clone_tree(target.as_fd(), true)?;
        mount::set_read_only(copy.as_fd())?;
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
                None => mount::new_filesystem(
                    "tmpfs",
                    "tmpfs",
                    &["ro".into()],
                    libc::MOUNT_ATTR_RDONLY,
                )?,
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
    let null = root.open(&root.resolve(Path::new("/dev/null"))?).context("open /dev/null")?;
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
        match root.resolve(Path::new(path)).and_then(|resolved| root.open(&resolved)) {
            Err(Errno::NOENT | Errno::NOTDIR) => Ok(()),
            target => target.map_err(Into::into).and_then(|target| protect(&target)),
        }
        .with_context(|| format!("{action} {path:?}"))
    })
}
