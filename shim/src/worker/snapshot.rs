//! Mounting the snapshotter's mounts on the host, at the bundle's `rootfs`.

use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use nix::mount::{MntFlags, MsFlags};

use super::Mount;
use crate::fault::unsupported;

/// The flags that snapshotters use, each with the option that turns it off.
const FLAGS: [(&str, &str, MsFlags); 11] = [
    ("ro", "rw", MsFlags::MS_RDONLY),
    ("bind", "", MsFlags::MS_BIND),
    ("rbind", "", MsFlags::MS_BIND.union(MsFlags::MS_REC)),
    ("nosuid", "suid", MsFlags::MS_NOSUID),
    ("nodev", "dev", MsFlags::MS_NODEV),
    ("noexec", "exec", MsFlags::MS_NOEXEC),
    ("noatime", "atime", MsFlags::MS_NOATIME),
    ("nodiratime", "diratime", MsFlags::MS_NODIRATIME),
    ("relatime", "norelatime", MsFlags::MS_RELATIME),
    ("strictatime", "nostrictatime", MsFlags::MS_STRICTATIME),
    ("sync", "async", MsFlags::MS_SYNCHRONOUS),
];

pub fn mount(mounts: &[Mount], rootfs: &Path) -> Result<()> {
    if !mounts.is_empty() && !rootfs.exists() {
        rustix::fs::mkdir(rootfs, 0o711.into()).with_context(|| format!("create {rootfs:?}"))?;
    }
    mounts.iter().try_for_each(|mount| {
        mount_one(mount, rootfs).with_context(|| {
            format!("mount the root filesystem ({} {:?})", mount.kind, mount.source)
        })
    })
}

fn mount_one(mount: &Mount, rootfs: &Path) -> Result<()> {
    let target = target(mount, rootfs)?;
    let mut flags = MsFlags::empty();
    let mut data = Vec::new();
    for option in mount.options.iter().filter(|option| !matches!(option.as_str(), "" | "defaults"))
    {
        if option == "loop" || option.starts_with("uidmap=") || option.starts_with("gidmap=") {
            return Err(unsupported(format_args!("the snapshot option {option:?}")).into());
        }
        match FLAGS.iter().find(|(on, off, _)| on == option || off == option) {
            Some((on, _, flag)) => flags.set(*flag, on == option),
            None => data.push(option.clone()),
        }
    }
    if mount.kind.starts_with("fuse") {
        return Err(unsupported("FUSE snapshots").into());
    }
    // The kernel cuts the options off at one page, which some fifty layers fill.
    let fits = |data: &[String]| data.join(",").len() < rustix::param::page_size();
    if !fits(&data)
        && let Some(dir) = data.iter_mut().find_map(shorten_layers)
    {
        std::env::set_current_dir(&dir).with_context(|| format!("enter {dir:?}"))?;
    }
    ensure!(fits(&data), "the options are longer than a page; the image has too many layers");

    let (source, kind, data) = (mount.source.as_str(), mount.kind.as_str(), data.join(","));
    nix::mount::mount(Some(source), &target, Some(kind), flags, Some(data.as_str()))?;
    if flags.contains(MsFlags::MS_BIND) && !(flags - MsFlags::MS_BIND - MsFlags::MS_REC).is_empty()
    {
        // A new bind mount takes no flags.
        nix::mount::mount(
            None::<&str>,
            &target,
            None::<&str>,
            flags | MsFlags::MS_REMOUNT,
            None::<&str>,
        )?;
    }
    Ok(())
}

/// A target lies inside the mounts before it, which hold the image's links.
fn target(mount: &Mount, rootfs: &Path) -> Result<PathBuf> {
    let mut target = rootfs.to_owned();
    for part in Path::new(&mount.target).components() {
        if !matches!(part, Component::RootDir | Component::CurDir) {
            target.push(part);
            let is_plain = part != Component::ParentDir && !target.is_symlink();
            ensure!(is_plain, "target {:?} could lead out of the root filesystem", mount.target);
        }
    }
    Ok(target)
}

/// Makes the layers of a `lowerdir` option relative to their common directory, and returns that.
fn shorten_layers(option: &mut String) -> Option<PathBuf> {
    let layers: Vec<&Path> = option.strip_prefix("lowerdir=")?.split(':').map(Path::new).collect();
    let holds_all = |dir: &&Path| layers.iter().all(|layer| layer.starts_with(dir) && layer != dir);
    let common =
        layers.first()?.ancestors().find(holds_all).filter(|dir| dir.is_absolute())?.to_owned();
    let relative: Option<Vec<&str>> =
        layers.iter().map(|layer| layer.strip_prefix(&common).ok()?.to_str()).collect();
    *option = format!("lowerdir={}", relative?.join(":"));
    Some(common)
}

/// Unmounts everything stacked at `rootfs`, with all that is mounted below.
pub fn unmount(rootfs: &Path) -> Result<()> {
    loop {
        match nix::mount::umount2(rootfs, MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW) {
            Ok(()) => {}
            Err(Errno::EINVAL | Errno::ENOENT) => return Ok(()),
            Err(errno) => return Err(errno).with_context(|| format!("unmount {rootfs:?}")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn layers_become_relative_to_what_they_share() {
        let mut option = "lowerdir=/s/snapshots/12/fs:/s/snapshots/1/fs".to_owned();
        assert_eq!(shorten_layers(&mut option), Some("/s/snapshots".into()));
        assert_eq!(option, "lowerdir=12/fs:1/fs");
        assert_eq!(shorten_layers(&mut "upperdir=/s/a".to_owned()), None);
    }
}
