//! Making one mount. It gets its attributes while it is detached, so it is never seen without them.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{FileType, Mode, OFlags, PROC_SUPER_MAGIC, ResolveFlags, fstat, fstatfs, openat2};
use rustix::io::Errno;
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, MountPropagationFlags as Propagation,
    MoveMountFlags, OpenTreeFlags, fsconfig_create, fsconfig_set_flag, fsconfig_set_string,
    fsmount, fsopen, move_mount, open_tree,
};

use super::options::MountOptions;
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
    let open = |flags| openat2(&root, path, flags, Mode::empty(), ResolveFlags::IN_ROOT);
    // A rename or a mount anywhere on the host can cut short a lookup that meets "..".
    let mut attempts = (0..32).map(|_| open_with(open));
    attempts.find(|opened| !matches!(opened, Err(Errno::AGAIN))).unwrap_or(Err(Errno::AGAIN))
}

fn open_with(open: impl Fn(OFlags) -> Result<OwnedFd, Errno>) -> Result<OwnedFd, Errno> {
    let open = |flags| open(flags | OFlags::PATH | OFlags::CLOEXEC);
    // Only asking for a directory triggers an automount at the end of the path.
    match open(OFlags::DIRECTORY) {
        Err(Errno::NOTDIR) => open(OFlags::empty()),
        result => result,
    }
}

/// Binds `source` at `destination`, and returns the new mount.
pub fn bind(
    root: &Root,
    source: &OwnedFd,
    destination: &Path,
    options: &MountOptions,
) -> Result<OwnedFd> {
    let kind = if is_directory(source)? { Kind::Directory } else { Kind::File };
    let is_proc = || fstatfs(source).is_ok_and(|fs| fs.f_type == PROC_SUPER_MAGIC);
    let resolved = root.resolve(destination)?;
    check_destination(&resolved, is_proc)?;
    let target = root.ensure(&resolved, kind)?;
    if is_directory(&target)? != (kind == Kind::Directory) {
        return Err(Errno::NOTDIR.into());
    }
    let mount = clone_tree(source.as_fd(), options.bind_submounts)?;
    if options.attributes != MountAttr::default() {
        // As with mount(8), naming any attribute resets those not named. A user namespace may not
        // lift the host's restrictions, and then keeps them.
        let restrictions = libc::MOUNT_ATTR_RDONLY
            | libc::MOUNT_ATTR_NOSUID
            | libc::MOUNT_ATTR_NODEV
            | libc::MOUNT_ATTR_NOEXEC;
        let exact =
            MountAttr { clear: options.attributes.clear | restrictions, ..options.attributes };
        sys::set_mount_attr(mount.as_fd(), exact, false)
            .or_else(|_| sys::set_mount_attr(mount.as_fd(), options.attributes, false))
            .context("set the mount's attributes")?;
    }
    finish(mount, &target, options)
}

/// Mounts a new filesystem of type `kind` at `destination`, and returns the new mount.
pub fn filesystem(
    root: &Root,
    kind: &str,
    source: &str,
    destination: &Path,
    options: &MountOptions,
) -> Result<OwnedFd> {
    let resolved = root.resolve(destination)?;
    check_destination(&resolved, || kind == "proc")?;
    if matches!(kind, "proc" | "sysfs") {
        // Masked and read-only paths name these by where the spec put them.
        let is_direct = resolved == Path::new("/").join(destination);
        ensure!(is_direct, "{kind} must be mounted on a directory, not through a link");
    }
    let mut data = Vec::new();
    if let ("tmpfs", Ok(existing)) = (kind, root.open(&resolved)) {
        data.push(format!("mode={:o}", fstat(existing)?.st_mode & 0o7777));
    }
    data.extend(options.is_read_only().then(|| "ro".to_owned()));
    data.extend_from_slice(&options.data);
    let target = root.ensure(&resolved, Kind::Directory)?;
    if !is_directory(&target)? {
        return Err(Errno::NOTDIR.into());
    }
    finish(new_filesystem(kind, source, &data, options.attributes.set)?, &target, options)
}

/// A mount of a new filesystem that is attached nowhere.
pub fn new_filesystem(
    kind: &str,
    source: &str,
    data: &[String],
    attributes: u64,
) -> Result<OwnedFd> {
    let context = fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)
        .with_context(|| format!("filesystem type {kind:?}"))?;
    let configure = || {
        fsconfig_set_string(&context, "source", source)?;
        for option in data.iter().flat_map(|list| split_options(list)) {
            match option.split_once('=') {
                // A value may have 255 bytes, so from Linux 6.8 layers can be given one by one.
                Some(("lowerdir", layers)) if layers.len() > 255 => {
                    layers
                        .split(':')
                        .try_for_each(|layer| fsconfig_set_string(&context, "lowerdir+", layer))?;
                }
                Some((key, value)) => fsconfig_set_string(&context, key, value.trim_matches('"'))?,
                None => fsconfig_set_flag(&context, option)?,
            }
        }
        fsconfig_create(&context)?;
        let attributes = MountAttrFlags::from_bits_retain(attributes as u32);
        fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)
    };
    configure().with_context(|| {
        // The kernel leaves its reason in the context, after a letter for the severity.
        let mut reason = [0; 256];
        let length = rustix::io::read(&context, &mut reason).unwrap_or(0);
        match reason.get(2..length) {
            Some(reason) => String::from_utf8_lossy(reason).trim().to_owned(),
            None => format!("create {kind}"),
        }
    })
}

/// Engines sometimes pass several options as one; a comma inside quotes separates nothing.
fn split_options(list: &str) -> impl Iterator<Item = &str> {
    let mut quoted = false;
    let options = list.split(move |c| {
        quoted ^= c == '"';
        c == ',' && !quoted
    });
    options.filter(|option| !option.is_empty())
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

pub fn set_read_only(mount: BorrowedFd<'_>) -> std::io::Result<()> {
    sys::set_mount_attr(
        mount,
        MountAttr { set: libc::MOUNT_ATTR_RDONLY, ..MountAttr::default() },
        false,
    )
}

pub fn is_directory(file: &OwnedFd) -> Result<bool, Errno> {
    Ok(FileType::from_raw_mode(fstat(file)?.st_mode) == FileType::Directory)
}

fn finish(mount: OwnedFd, target: &OwnedFd, options: &MountOptions) -> Result<OwnedFd> {
    if options.recursive_attributes != MountAttr::default() {
        sys::set_mount_attr(mount.as_fd(), options.recursive_attributes, true)
            .context("set the mount's recursive attributes")?;
    }
    attach(&mount, target)?;
    for flags in &options.propagation {
        let propagation = (*flags - Propagation::REC).bits().into();
        let attributes = MountAttr { propagation, ..MountAttr::default() };
        sys::set_mount_attr(mount.as_fd(), attributes, flags.contains(Propagation::REC))
            .context("set the mount's propagation")?;
    }
    Ok(mount)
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
