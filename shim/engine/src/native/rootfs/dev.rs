//! The container's `/dev`.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use libcontainer::rootfs::utils::default_devices;
use oci_spec::runtime::{Linux, LinuxDevice, LinuxDeviceType};
use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Uid};
use rustix::io::Errno;

use super::mount;
use super::root::{InodeKind, Root};

const SYMLINKS: [(&str, &str); 6] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("core", "/proc/kcore"),
    ("ptmx", "pts/ptmx"),
];

/// Creates the spec's devices, and the default devices and symlinks of the runtime specification
/// (config-linux.md and runtime-linux.md). See runc's `createDevices` and `setupDevSymlinks`.
pub fn populate(root: &Root, linux: &Linux, in_userns: bool) -> Result<()> {
    let listed = linux.devices().as_deref().unwrap_or_default();
    let mut defaults = default_devices();
    defaults.retain(|device| listed.iter().all(|listed| listed.path() != device.path()));
    // A ptmx device node could allocate the host's terminals, so it is always a symlink.
    for device in
        defaults.iter().chain(listed).filter(|device| device.path() != Path::new("/dev/ptmx"))
    {
        create(root, device, in_userns)
            .with_context(|| format!("create device {:?}", device.path()))?;
    }

    let dev = root
        .open_or_create(&root.resolve(Path::new("/dev"))?, InodeKind::Directory)
        .context("open /dev")?;
    match fs::unlinkat(&dev, "ptmx", AtFlags::empty()) {
        Ok(()) | Err(Errno::NOENT) => {}
        Err(error) => return Err(error).context("replace /dev/ptmx"),
    }
    let wanted = |(name, target): &(&str, &str)| *name != "core" || Path::new(target).exists();
    for (name, target) in SYMLINKS.into_iter().filter(wanted) {
        match fs::symlinkat(target, &dev, name) {
            Ok(()) | Err(Errno::EXIST) => {}
            Err(error) => return Err(error).with_context(|| format!("create /dev/{name}")),
        }
    }
    Ok(())
}

fn create(root: &Root, device: &LinuxDevice, in_userns: bool) -> Result<()> {
    let kind = match device.typ() {
        LinuxDeviceType::B => FileType::BlockDevice,
        LinuxDeviceType::C | LinuxDeviceType::U => FileType::CharacterDevice,
        LinuxDeviceType::P => FileType::Fifo,
        LinuxDeviceType::A => bail!("type a is not a kind of device"),
    };
    let number = fs::makedev(device.major().try_into()?, device.minor().try_into()?);
    let (dir, name) = device
        .path()
        .parent()
        .zip(device.path().file_name())
        .context("the path has no file name")?;
    let resolved = root.resolve(dir)?.join(name);

    let is_same_device = |file: &OwnedFd| {
        let stat = fs::fstat(file)?;
        let has_number = kind == FileType::Fifo || stat.st_rdev == number;
        anyhow::Ok(FileType::from_raw_mode(stat.st_mode) == kind && has_number)
    };
    let bind_from_host = || {
        let source = mount::open_source(device.path())?;
        ensure!(is_same_device(&source)?, "the host's file of that name is not the same device");
        let node = mount::clone_tree(source.as_fd(), false)?;
        Ok(mount::attach(&node, &root.open_or_create(&resolved, InodeKind::File)?)?)
    };
    // In a user namespace, mknod(2) may not create devices. runc's `createDeviceNode` also binds
    // them.
    if in_userns && kind != FileType::Fifo {
        return bind_from_host();
    }
    let (parent, name) = root.create_parent(&resolved)?;
    let mode = Mode::from_bits_truncate(device.file_mode().unwrap_or(0o666) & 0o7777);
    match fs::mknodat(&parent, name, kind, mode, number) {
        Err(Errno::EXIST) => return Ok(()),
        Err(Errno::PERM | Errno::ACCESS) => return bind_from_host(),
        result => result?,
    }
    let owner = device.uid().filter(|&uid| uid != 0).map(Uid::from_raw_unchecked);
    let group = device.gid().filter(|&gid| gid != 0).map(Gid::from_raw_unchecked);
    if owner.is_some() || group.is_some() {
        // In a shared volume, another container can replace the node before it is chowned.
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let node = fs::openat(&parent, name, flags, Mode::empty())?;
        ensure!(is_same_device(&node)?, "it was replaced while it was being created");
        fs::chownat(&node, "", owner, group, AtFlags::EMPTY_PATH)?;
    }
    Ok(())
}

/// Whether `file` is the real null device, whatever its name.
pub fn is_null_device(file: BorrowedFd<'_>) -> bool {
    fs::fstat(file).is_ok_and(|stat| {
        FileType::from_raw_mode(stat.st_mode) == FileType::CharacterDevice
            && stat.st_rdev == fs::makedev(1, 3)
    })
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{MetadataExt, PermissionsExt};

    use super::*;

    #[test]
    fn a_file_that_replaces_a_new_device_node_is_not_chowned() {
        let dir = tempfile::tempdir().unwrap();
        let [victim, spare, node] = ["victim", "spare", "node"].map(|name| dir.path().join(name));
        std::fs::write(&victim, "").unwrap();
        // Any chown clears the setuid bit, so this takes no privilege.
        std::fs::set_permissions(&victim, std::fs::Permissions::from_mode(0o4755)).unwrap();
        let uid = rustix::process::geteuid().as_raw().max(1);
        let device = serde_json::json!({"path": "/node", "type": "p", "uid": uid});
        let device = serde_json::from_value(device).unwrap();
        let root = Root::new(std::fs::File::open(dir.path()).unwrap().into());
        std::thread::scope(|scope| {
            let swapper = scope.spawn(|| {
                for _ in 0..20_000 {
                    let _ = std::fs::hard_link(&victim, &spare);
                    let _ = std::fs::rename(&spare, &node);
                }
            });
            while !swapper.is_finished() {
                let _ = std::fs::remove_file(&node);
                let _ = create(&root, &device, false);
            }
        });
        assert_eq!(victim.metadata().unwrap().mode() & 0o7777, 0o4755);
    }
}
