//! Making one mount. It has its flags before it is attached, so it is never seen without them.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use libc::{MS_BIND, MS_NODEV, MS_NOEXEC, MS_NOSUID, MS_RDONLY, MS_REC};
use nix::mount::MsFlags;
use rustix::fs::{FileType, Mode, OFlags, PROC_SUPER_MAGIC, fstat, fstatfs};
use rustix::io::Errno;
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, MountPropagationFlags as Propagation,
    MoveMountFlags, OpenTreeFlags, fsconfig_create, fsconfig_set_flag, fsconfig_set_string,
    fsmount, fsopen, move_mount, open_tree,
};

use super::options::{ATIME_FLAGS, Flags, MountOptions, remount_attributes};
use super::root::{Kind, Root};
use crate::sys::{self, MountAttr};

/// The files under `/proc` that runc lets a mount replace, mostly for lxcfs. Any other could stand
/// in for a file through which the runtime or the workload sets a security attribute.
const REPLACEABLE_IN_PROC: [&str; 10] = [
    "cpuinfo",
    "diskstats",
    "loadavg",
    "meminfo",
    "slabinfo",
    "stat",
    "swaps",
    "sys/crypto/fips_enabled",
    "sys/kernel/ns_last_pid",
    "uptime",
];

pub fn open_source(path: &Path) -> Result<OwnedFd, Errno> {
    open_with(|flags| rustix::fs::open(path, flags, Mode::empty()))
}

/// [`open_source`] among the mounts of process `pid`, which can bind no others.
pub fn open_for(pid: u32, path: &Path) -> Result<OwnedFd, Errno> {
    let root = open_source(Path::new(&format!("/proc/{pid}/root")))?;
    let root = Root::new(root);
    open_with(|flags| root.follow(path, flags))
}

fn open_with(open: impl Fn(OFlags) -> Result<OwnedFd, Errno>) -> Result<OwnedFd, Errno> {
    let open = |flags| open(flags | OFlags::PATH | OFlags::CLOEXEC);
    // Only asking for a directory triggers an automount at the end of the path.
    match open(OFlags::DIRECTORY) {
        Err(Errno::NOTDIR) => open(OFlags::empty()),
        result => result,
    }
}

/// Binds `source` at `destination`.
pub fn bind(
    root: &Root,
    source: &OwnedFd,
    destination: &Path,
    options: &MountOptions,
) -> Result<()> {
    let kind = if is_directory(source)? { Kind::Directory } else { Kind::File };
    let is_proc = || fstatfs(source).is_ok_and(|fs| fs.f_type == PROC_SUPER_MAGIC);
    let resolved = root.resolve(destination)?;
    check_destination(&resolved, is_proc)?;
    let target = root.ensure(&resolved, kind)?;
    if is_directory(&target)? != (kind == Kind::Directory) {
        return Err(Errno::NOTDIR.into());
    }
    let mount = clone_tree(source.as_fd(), options.flags & MS_REC != 0)?;
    // As with mount(8), naming any flag resets those not named.
    if options.flags & !(MS_BIND | MS_REC) != 0 || options.cleared != 0 {
        remount(mount.as_fd(), options.flags, options.cleared).context("set the mount's flags")?;
    }
    if options.recursive_attributes != MountAttr::default() {
        sys::set_mount_attr(mount.as_fd(), options.recursive_attributes, true)
            .context("set the mount's recursive attributes")?;
    }
    attach(&mount, &target)?;
    propagate(&mount, options)
}

/// Gives a mount exactly `flags`. A user namespace may not lift the host's restrictions or change
/// its atime. As under runc it then keeps them, unless `flags` or `cleared` ask otherwise.
pub fn remount(mount: BorrowedFd<'_>, flags: Flags, cleared: Flags) -> Result<()> {
    let set = |flags| sys::set_mount_attr(mount, remount_attributes(flags), false);
    let Err(error) = set(flags) else { return Ok(()) };
    let lockable = MS_RDONLY | MS_NOSUID | MS_NODEV | MS_NOEXEC | ATIME_FLAGS;
    let locked = present_flags(mount)? & lockable;
    let changes_atime = ![0, locked & ATIME_FLAGS].contains(&(flags & ATIME_FLAGS));
    if locked & cleared != 0 || changes_atime {
        return Err(error).context("the host's mount has locked them");
    }
    Ok(set(flags | locked)?)
}

/// statfs(2) has the bits of mount(2), but another for relatime, and none for strictatime.
fn present_flags(mount: BorrowedFd<'_>) -> Result<Flags, Errno> {
    let bits = fstatfs(mount)?.f_flags as Flags;
    let atime = match (bits & libc::ST_NOATIME, bits & libc::ST_RELATIME) {
        (0, 0) => libc::MS_STRICTATIME,
        (0, _) => libc::MS_RELATIME,
        _ => libc::MS_NOATIME,
    };
    Ok(bits & (MS_RDONLY | MS_NOSUID | MS_NODEV | MS_NOEXEC | libc::MS_NODIRATIME) | atime)
}

/// Mounts a new filesystem of type `kind` at `destination`.
pub fn filesystem(
    root: &Root,
    kind: &str,
    source: &str,
    destination: &Path,
    options: &MountOptions,
) -> Result<()> {
    let resolved = root.resolve(destination)?;
    check_destination(&resolved, || kind == "proc")?;
    if let ("proc" | "sysfs", Some((parent, name))) =
        (kind, destination.parent().zip(destination.file_name()))
    {
        // Masked and read-only paths name these by where the spec put them.
        let is_direct = resolved == root.resolve(parent)?.join(name);
        ensure!(is_direct, "{kind} must be mounted on a directory, not through a link");
    }
    let mut data = Vec::new();
    if let ("tmpfs", Ok(existing)) = (kind, root.open(&resolved)) {
        data.push(format!("mode={:o}", fstat(existing)?.st_mode & 0o7777));
    }
    data.extend_from_slice(&options.data);
    let data = data.join(",");
    // The kernel would cut them off.
    ensure!(data.len() < rustix::param::page_size(), "the options are longer than a page");
    // Not fsconfig(2), which takes at most 255 bytes in a value and leaves out the filesystem's own
    // parser of lists. The host's /proc is still in place.
    let target = root.ensure(&resolved, Kind::Directory)?;
    let by_descriptor = format!("/proc/self/fd/{}", target.as_raw_fd());
    let (flags, list) =
        (MsFlags::from_bits_retain(options.flags), Some(&*data).filter(|it| !it.is_empty()));
    nix::mount::mount(Some(source), &*by_descriptor, Some(kind), flags, list)
        .with_context(|| objection(kind, &data).unwrap_or_else(|| format!("create {kind:?}")))?;
    if options.propagation.is_empty() { Ok(()) } else { propagate(&root.open(&resolved)?, options) }
}

/// The kernel's reason against one of the options, which it gives only through fsconfig(2).
fn objection(kind: &str, data: &str) -> Option<String> {
    let context = fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC).ok()?;
    let mut options = data.split(',').filter(|option| !option.is_empty());
    let configured = options.try_for_each(|option| match option.split_once('=') {
        Some((key, value)) => fsconfig_set_string(&context, key, value),
        None => fsconfig_set_flag(&context, option),
    });
    configured.err()?;
    // It follows a letter for the severity.
    let mut reason = [0; 256];
    let length = rustix::io::read(&context, &mut reason).ok()?;
    Some(String::from_utf8_lossy(reason.get(2..length)?).trim().to_owned())
}

/// A mount of a new filesystem that is attached nowhere.
pub fn new_filesystem(kind: &str, read_only: bool) -> Result<OwnedFd> {
    let create = || {
        let context = fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
        fsconfig_set_string(&context, "source", kind)?;
        let mut attributes = MountAttrFlags::empty();
        if read_only {
            fsconfig_set_flag(&context, "ro")?;
            attributes = MountAttrFlags::MOUNT_ATTR_RDONLY;
        }
        fsconfig_create(&context)?;
        fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)
    };
    create().with_context(|| format!("create {kind}"))
}

/// A bind mount of `source` that is attached nowhere.
pub fn clone_tree(source: BorrowedFd<'_>, recursive: bool) -> Result<OwnedFd, Errno> {
    let mut flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_EMPTY_PATH;
    flags.set(OpenTreeFlags::AT_RECURSIVE, recursive);
    open_tree(source, "", flags)
}

pub fn attach(mount: &OwnedFd, target: &OwnedFd) -> Result<(), Errno> {
    let by_descriptor =
        MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    move_mount(mount, "", target, "", by_descriptor)
}

pub fn is_directory(file: &OwnedFd) -> Result<bool, Errno> {
    Ok(FileType::from_raw_mode(fstat(file)?.st_mode) == FileType::Directory)
}

fn propagate(mount: &OwnedFd, options: &MountOptions) -> Result<()> {
    for flags in &options.propagation {
        let propagation = (*flags - Propagation::REC).bits().into();
        let attributes = MountAttr { propagation, ..MountAttr::default() };
        sys::set_mount_attr(mount.as_fd(), attributes, flags.contains(Propagation::REC))
            .context("set the mount's propagation")?;
    }
    Ok(())
}

fn check_destination(resolved: &Path, is_proc: impl FnOnce() -> bool) -> Result<()> {
    ensure!(resolved != Path::new("/"), "a mount cannot replace the root");
    match resolved.strip_prefix("/proc").map(Path::to_str) {
        Err(_) => Ok(()),
        Ok(Some("")) if is_proc() => Ok(()),
        Ok(Some("")) => bail!("only a procfs may be mounted on /proc"),
        Ok(Some(file)) if REPLACEABLE_IN_PROC.contains(&file) => Ok(()),
        Ok(_) => bail!("the destination is {resolved:?}, inside /proc"),
    }
}
