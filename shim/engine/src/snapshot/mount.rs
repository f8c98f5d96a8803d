//! Mounting the snapshotter's mounts on the host, at the bundle's `rootfs`.

use std::ffi::CString;
use std::fs::File;
use std::io::{Read, Seek};
use std::path::{Component, Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use berth_sys::files;
use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags, mount_remount};
use serde::{Deserialize, Serialize};

use super::idmapped::{self, IdmappedLayers};
use crate::error::Error;
use crate::idmap::IdMap;

/// The flags that snapshotters use, each with the option that sets it and the one that clears it.
/// See containerd's `parseMountOptions`.
const FLAGS: [(&str, &str, MountFlags); 14] = [
    ("ro", "rw", MountFlags::RDONLY),
    ("bind", "", MountFlags::BIND),
    ("rbind", "", MountFlags::BIND.union(MountFlags::REC)),
    ("nosuid", "suid", MountFlags::NOSUID),
    ("nodev", "dev", MountFlags::NODEV),
    ("noexec", "exec", MountFlags::NOEXEC),
    ("noatime", "atime", MountFlags::NOATIME),
    ("nodiratime", "diratime", MountFlags::NODIRATIME),
    ("relatime", "norelatime", MountFlags::RELATIME),
    ("strictatime", "nostrictatime", MountFlags::STRICTATIME),
    ("sync", "async", MountFlags::SYNCHRONOUS),
    ("dirsync", "", MountFlags::DIRSYNC),
    ("mand", "nomand", MountFlags::PERMIT_MANDATORY_FILE_LOCKING),
    ("remount", "", MountFlags::from_bits_retain(libc::MS_REMOUNT as _)),
];

/// One of the snapshotter's mounts: containerd's `types.Mount`.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Mount {
    /// The filesystem type.
    pub kind: String,
    /// As mount(2) takes it.
    pub source: String,
    /// Below the root filesystem; empty for the root itself.
    pub target: String,
    /// As mount(8) takes them.
    pub options: Vec<String>,
}

/// Mounts each of `mounts` at or below `rootfs`, in order.
pub fn mount(mounts: &[Mount], rootfs: &Path) -> Result<(), Error> {
    if !mounts.is_empty() && !rootfs.exists() {
        rustix::fs::mkdir(rootfs, 0o711.into()).with_context(|| format!("create {rootfs:?}"))?;
    }
    for mount in mounts {
        mount_one(mount, rootfs).with_context(|| {
            format!("mount the root filesystem ({} {:?})", mount.kind, mount.source)
        })?;
    }
    Ok(())
}

fn mount_one(mount: &Mount, rootfs: &Path) -> Result<()> {
    let target = target(mount, rootfs)?;
    if let Some((helper @ ("fuse" | "fuse3"), subtype)) = mount.kind.split_once('.') {
        return mount_fuse(helper, subtype, mount, &target);
    }
    let mut flags = MountFlags::empty();
    let mut is_loop = false;
    let mut data = Vec::new();
    let mut idmap = IdMap::default();
    for option in mount.options.iter().filter(|option| !matches!(option.as_str(), "" | "defaults"))
    {
        if option == "loop" {
            is_loop = true;
            continue;
        }
        if idmap.parse_option(option)? {
            continue;
        }
        match FLAGS.iter().find(|(on, off, _)| on == option || off == option) {
            Some((on, _, flag)) => flags.set(*flag, on == option),
            None => data.push(option.clone()),
        }
    }
    // mount(2) truncates the options at one page, which about fifty layers fill.
    let fits_in_page = |data: &[String]| data.join(",").len() < rustix::param::page_size();
    let is_idmapped = idmap != IdMap::default();
    ensure!(!is_idmapped || idmap.is_complete(), "it needs both uidmap and gidmap, or neither");
    let mut namespace = is_idmapped.then(|| idmap.user_namespace()).transpose()?;
    let is_too_long = !fits_in_page(&data);
    let lowerdir =
        data.iter_mut().find(|it| mount.kind == "overlay" && it.starts_with("lowerdir="));
    let mut layers = None;
    if let Some(lowerdir) = lowerdir {
        let dir = match namespace.take() {
            Some(namespace) => {
                Some(layers.insert(IdmappedLayers::new(lowerdir, &namespace, rootfs)?).dir().into())
            }
            None => is_too_long.then(|| compact_lowerdir(lowerdir)).flatten(),
        };
        if let Some(dir) = dir {
            std::env::set_current_dir(&dir).with_context(|| format!("enter {dir:?}"))?;
        }
    }
    ensure!(
        fits_in_page(&data),
        "the options are longer than a page; the image has too many layers"
    );

    let device = is_loop.then(|| {
        let read_only = flags.contains(MountFlags::RDONLY);
        let file = File::options().read(true).write(!read_only).open(&mount.source)?;
        berth_sys::loop_device::attach_loop_device(&file, read_only)
    });
    let device = device.transpose().context("attach it to a loop device")?;
    let source = device.as_ref().map_or(&mount.source, |(_, path)| path).as_str();
    let data = CString::new(data.join(",")).map_err(|_| Errno::INVAL)?;
    rustix::mount::mount(source, &target, mount.kind.as_str(), flags, data.as_c_str())?;
    if flags.contains(MountFlags::BIND) && !(flags - MountFlags::BIND - MountFlags::REC).is_empty()
    {
        // mount(2) ignores the other flags when it creates a bind mount.
        let remount = |flags| mount_remount(&target, flags, "");
        if remount(flags).is_err() {
            // In a user namespace these are locked on a mount from the host (mount_namespaces(7)).
            let lockable = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
            let current =
                MountFlags::from_bits_retain(rustix::fs::statvfs(&target)?.f_flag.bits() as _);
            remount(flags | current & lockable)?;
        }
    }
    // Any other filesystem gets an idmapped mount on top, as in containerd's `IDMapMount`.
    namespace.map_or(Ok(()), |namespace| idmapped::bind(&target, &target, &namespace, 0))
}

/// Runs `mount.fuse` or `mount.fuse3` with the arguments that containerd's `mountWithHelper` gives
/// it.
fn mount_fuse(helper: &str, subtype: &str, mount: &Mount, target: &Path) -> Result<()> {
    let helper = format!("mount.{helper}");
    // A file rather than a pipe, which the filesystem's daemon would keep open.
    let mut output = files::memfd()?;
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

/// The path to mount on. It lies inside the earlier mounts, where the image controls the symlinks,
/// so symlinks and `..` are refused.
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
/// See containerd's `compactLowerdirOption`.
fn compact_lowerdir(option: &mut String) -> Option<PathBuf> {
    let layers: Vec<&Path> = option.strip_prefix("lowerdir=")?.split(':').map(Path::new).collect();
    let contains_all =
        |dir: &&Path| layers.iter().all(|layer| layer.starts_with(dir) && layer != dir);
    let common =
        layers.first()?.ancestors().find(contains_all).filter(|dir| dir.is_absolute())?.to_owned();
    let relative: Option<Vec<&str>> =
        layers.iter().map(|layer| layer.strip_prefix(&common).ok()?.to_str()).collect();
    *option = format!("lowerdir={}", relative?.join(":"));
    Some(common)
}

/// Undoes [`mount`], however far it got.
pub fn unmount(rootfs: &Path) -> Result<(), Error> {
    Ok(unmount_all(&rootfs.with_file_name(idmapped::LAYERS_DIR)).and(unmount_all(rootfs))?)
}

/// Unmounts everything stacked at `rootfs`, with all that is mounted below.
fn unmount_all(rootfs: &Path) -> Result<()> {
    loop {
        match rustix::mount::unmount(rootfs, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW) {
            Ok(()) => {}
            Err(Errno::INVAL | Errno::NOENT) => return Ok(()),
            Err(errno) => return Err(errno).with_context(|| format!("unmount {rootfs:?}")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn layers_become_relative_to_their_common_directory() {
        let mut option = "lowerdir=/s/snapshots/12/fs:/s/snapshots/1/fs".to_owned();
        assert_eq!(compact_lowerdir(&mut option), Some("/s/snapshots".into()));
        assert_eq!(option, "lowerdir=12/fs:1/fs");
        assert_eq!(compact_lowerdir(&mut "upperdir=/s/a".to_owned()), None);
    }
}
