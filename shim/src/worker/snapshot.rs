//! Mounting the snapshotter's mounts on the host, at the bundle's `rootfs`.

use std::fs::File;
use std::io::{Read, Seek};
use std::os::fd::OwnedFd;
use std::path::{Component, Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use nix::mount::{MntFlags, MsFlags};
use rustix::fs::CWD;
use rustix::mount::{MoveMountFlags, move_mount};

use super::Mount;
use super::idmap::IdMap;
use crate::engine::scratch_file;
use crate::sys;

/// Beside `rootfs`, where idmapped layers are mounted for a moment.
const LAYERS: &str = "berth.layers";

/// The flags that snapshotters use, each with the option that turns it off.
const FLAGS: [(&str, &str, MsFlags); 14] = [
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
    ("dirsync", "", MsFlags::MS_DIRSYNC),
    ("mand", "nomand", MsFlags::MS_MANDLOCK),
    ("remount", "", MsFlags::MS_REMOUNT),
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
    if let Some((helper @ ("fuse" | "fuse3"), subtype)) = mount.kind.split_once('.') {
        return mount_fuse(helper, subtype, mount, &target);
    }
    let (mut flags, mut is_loop) = (MsFlags::empty(), false);
    let mut data = Vec::new();
    let mut idmap = IdMap::default();
    for option in mount.options.iter().filter(|option| !matches!(option.as_str(), "" | "defaults"))
    {
        if option == "loop" {
            is_loop = true;
            continue;
        }
        if idmap.take_option(option)? {
            continue;
        }
        match FLAGS.iter().find(|(on, off, _)| on == option || off == option) {
            Some((on, _, flag)) => flags.set(*flag, on == option),
            None => data.push(option.clone()),
        }
    }
    // The kernel cuts the options off at one page, which some fifty layers fill.
    let fits = |data: &[String]| data.join(",").len() < rustix::param::page_size();
    let is_overlay = mount.kind == "overlay";
    let mut mapped_layers = None;
    if is_overlay
        && (!fits(&data) || idmap.is_set())
        && let Some(dir) = data.iter_mut().find_map(shorten_layers)
    {
        // The overlay takes copies of its layers' mounts, so this one is needed only for the call.
        if idmap.is_set() {
            mapped_layers = Some(Attached::new(&idmap.view(&dir)?, rootfs.with_file_name(LAYERS))?);
        }
        let dir = mapped_layers.as_ref().map_or(&dir, |layers| &layers.0);
        std::env::set_current_dir(dir).with_context(|| format!("enter {dir:?}"))?;
    }
    if idmap.is_set() && mapped_layers.is_none() {
        ensure!(
            flags.contains(MsFlags::MS_BIND),
            "only overlay and bind snapshots can be idmapped"
        );
    }
    ensure!(fits(&data), "the options are longer than a page; the image has too many layers");

    let device = is_loop.then(|| {
        let read_only = flags.contains(MsFlags::MS_RDONLY);
        let file = File::options().read(true).write(!read_only).open(&mount.source)?;
        sys::attach_loop_device(&file, read_only)
    });
    let device = device.transpose().context("attach it to a loop device")?;
    let source = device.as_ref().map_or(&mount.source, |(_, path)| path).as_str();
    let (kind, data) = (mount.kind.as_str(), data.join(","));
    if idmap.is_set() && !is_overlay {
        attach(&idmap.view(Path::new(source))?, &target)?;
    } else {
        nix::mount::mount(Some(source), &target, Some(kind), flags, Some(data.as_str()))?;
    }
    if flags.contains(MsFlags::MS_BIND) && !(flags - MsFlags::MS_BIND - MsFlags::MS_REC).is_empty()
    {
        // A new bind mount takes no flags.
        let remount = |flags| {
            let none = None::<&str>;
            nix::mount::mount(none, &target, none, flags | MsFlags::MS_REMOUNT, none)
        };
        if remount(flags).is_err() {
            // A user namespace may not lift these from a mount of the host's.
            let lockable = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
            let present = MsFlags::from_bits_retain(rustix::fs::statvfs(&target)?.f_flag.bits());
            remount(flags | present & lockable)?;
        }
    }
    Ok(())
}

/// Runs `mount.fuse` or `mount.fuse3` with the arguments that containerd gives it.
fn mount_fuse(helper: &str, subtype: &str, mount: &Mount, target: &Path) -> Result<()> {
    let helper = format!("mount.{helper}");
    // A file rather than a pipe, which the filesystem's daemon would keep open.
    let mut output = scratch_file()?;
    let mut command = Command::new(&helper);
    command.arg(&mount.source).arg(target);
    command.args(mount.options.iter().flat_map(|option| ["-o", option])).args(["-t", subtype]);
    command.stdout(output.try_clone()?).stderr(output.try_clone()?);
    let status = command.status().with_context(|| format!("run {helper}"))?;
    let mut reason = Vec::new();
    output.rewind().and_then(|()| output.take(1024).read_to_end(&mut reason))?;
    ensure!(
        status.success(),
        "{helper}: {status}, output {:?}",
        String::from_utf8_lossy(&reason).trim()
    );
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

/// A mount that goes away again.
struct Attached(PathBuf);

impl Attached {
    fn new(mount: &OwnedFd, dir: PathBuf) -> Result<Self> {
        berth_hooks::files::private_dir(&dir)?;
        attach(mount, &dir)?;
        Ok(Self(dir))
    }
}

impl Drop for Attached {
    fn drop(&mut self) {
        let _ = unmount_all(&self.0);
    }
}

fn attach(mount: &OwnedFd, target: &Path) -> Result<()> {
    Ok(move_mount(mount, "", CWD, target, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}

/// Undoes [`mount`], however far it got.
pub fn unmount(rootfs: &Path) -> Result<()> {
    unmount_all(&rootfs.with_file_name(LAYERS)).and(unmount_all(rootfs))
}

/// Unmounts everything stacked at `rootfs`, with all that is mounted below.
fn unmount_all(rootfs: &Path) -> Result<()> {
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
