//! Creating one mount. Its flags are set before it is attached, so it is never visible without
//! them.

use std::ffi::CString;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use berth_sys::mount::{MountAttr, set_mount_attr};
use libc::{MS_BIND, MS_NODEV, MS_NOEXEC, MS_NOSUID, MS_RDONLY, MS_REC};
use rustix::fs::{FileType, Mode, OFlags, PROC_SUPER_MAGIC, fstat, fstatfs};
use rustix::io::Errno;
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags, MountPropagationFlags as Propagation,
    MoveMountFlags, OpenTreeFlags, fsconfig_create, fsconfig_set_flag, fsconfig_set_string,
    fsmount, fsopen, move_mount, open_tree,
};

use super::options::{ATIME_FLAGS, Flags, MountOptions, remount_attributes};
use super::root::{InodeKind, Root};

/// The files under `/proc` that runc allows a mount on (`checkProcMount`), mostly for lxcfs. A
/// mount on any other could replace a file through which the runtime or the workload sets a
/// security attribute.
const ALLOWED_PROC_MOUNTS: [&str; 10] = [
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

/// The context of an error from mount(2), as opposed to one from preparing the mount point.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct MountFailed(String);

/// An `O_PATH` descriptor of the source of a bind mount.
pub fn open_source(path: &Path) -> Result<OwnedFd, Errno> {
    open_with(|flags| rustix::fs::open(path, flags, Mode::empty()))
}

/// Like [`open_source`], in the mount namespace of process `pid`. A process can bind-mount only
/// from its own namespace.
pub fn open_source_in_namespace_of(pid: u32, path: &Path) -> Result<OwnedFd, Errno> {
    let root = open_source(Path::new(&format!("/proc/{pid}/root")))?;
    let root = Root::new(root);
    open_with(|flags| root.open_following(path, flags))
}

fn open_with(open: impl Fn(OFlags) -> Result<OwnedFd, Errno>) -> Result<OwnedFd, Errno> {
    let open = |flags| open(flags | OFlags::PATH | OFlags::CLOEXEC);
    // With `O_PATH`, only `O_DIRECTORY` triggers an automount at the last component.
    match open(OFlags::DIRECTORY) {
        Err(Errno::NOTDIR) => open(OFlags::empty()),
        result => result,
    }
}

/// Bind-mounts `source` at `destination`. `prepare` is called with the mount while that is detached.
pub fn bind(
    root: &Root,
    source: &OwnedFd,
    destination: &Path,
    options: &MountOptions,
    prepare: impl FnOnce(BorrowedFd<'_>) -> Result<()>,
) -> Result<()> {
    let kind = if is_directory(source)? { InodeKind::Directory } else { InodeKind::File };
    let is_proc = || fstatfs(source).is_ok_and(|fs| fs.f_type == PROC_SUPER_MAGIC);
    let resolved = root.resolve(destination)?;
    check_destination(&resolved, is_proc)?;
    let target = root.open_or_create(&resolved, kind)?;
    if is_directory(&target)? != (kind == InodeKind::Directory) {
        return Err(Errno::NOTDIR.into());
    }
    let mount = clone_tree(source.as_fd(), options.flags & MS_REC != 0)?;
    prepare(mount.as_fd())?;
    // As in runc's `mountToRootfs`, giving any flag resets those that are not given.
    if options.flags & !(MS_BIND | MS_REC) != 0 || options.cleared != 0 {
        remount(mount.as_fd(), options.flags, options.cleared).context("set the mount's flags")?;
    }
    if options.recursive_attributes != MountAttr::default() {
        set_mount_attr(mount.as_fd(), options.recursive_attributes, true)
            .context("set the mount's recursive attributes")?;
    }
    attach(&mount, &target)?;
    set_propagation(&mount, options)
}

/// Gives a mount exactly `flags`. In a user namespace, the restricting flags and the atime flags of
/// a mount from the host are locked (mount_namespaces(7)). As in runc's `mountToRootfs`, they are
/// then kept, unless `flags` or `cleared` contradict them.
pub fn remount(mount: BorrowedFd<'_>, flags: Flags, cleared: Flags) -> Result<()> {
    let set = |flags| set_mount_attr(mount, remount_attributes(flags), false);
    let Err(error) = set(flags) else { return Ok(()) };
    let lockable = MS_RDONLY | MS_NOSUID | MS_NODEV | MS_NOEXEC | ATIME_FLAGS;
    let locked = current_flags(mount)? & lockable;
    let changes_atime = ![0, locked & ATIME_FLAGS].contains(&(flags & ATIME_FLAGS));
    if locked & cleared != 0 || changes_atime {
        return Err(error).context("they are locked on the host's mount");
    }
    Ok(set(flags | locked)?)
}

/// The mount's flags as mount(2) takes them. statfs(2) uses the same bits, except that it has a
/// different one for relatime and none for strictatime.
fn current_flags(mount: BorrowedFd<'_>) -> Result<Flags, Errno> {
    let bits = fstatfs(mount)?.f_flags as Flags;
    let atime = match (bits & libc::ST_NOATIME, bits & libc::ST_RELATIME) {
        (0, 0) => libc::MS_STRICTATIME,
        (0, _) => libc::MS_RELATIME,
        _ => libc::MS_NOATIME,
    };
    Ok(bits & (MS_RDONLY | MS_NOSUID | MS_NODEV | MS_NOEXEC | libc::MS_NODIRATIME) | atime)
}

/// Mounts a new filesystem of type `kind` at `destination`.
pub fn mount_filesystem(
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
        // Masked and read-only paths rely on these being exactly where the spec says. runc's
        // `mountToRootfs` refuses a symlink too.
        let is_direct = resolved == root.resolve(parent)?.join(name);
        ensure!(is_direct, "{kind} must be mounted on a directory, not through a link");
    }
    let mut data = Vec::new();
    if let ("tmpfs", Ok(existing)) = (kind, root.open(&resolved)) {
        data.push(format!("mode={:o}", fstat(existing)?.st_mode & 0o7777));
    }
    data.extend_from_slice(&options.data);
    let data = data.join(",");
    // mount(2) would truncate them.
    ensure!(data.len() < rustix::param::page_size(), "the options are longer than a page");
    // This uses mount(2), because fsconfig(2) takes at most 255 bytes in a value and bypasses the
    // filesystem's own parser of option lists. /proc is still the host's at this point.
    let target = root.open_or_create(&resolved, InodeKind::Directory)?;
    let by_descriptor = format!("/proc/self/fd/{}", target.as_raw_fd());
    let flags = MountFlags::from_bits_retain(options.flags as _);
    let mounted = CString::new(data.as_str()).map_err(|_| Errno::INVAL).and_then(|data| {
        let data = Some(data.as_c_str()).filter(|data| !data.is_empty());
        rustix::mount::mount(source, &by_descriptor, kind, flags, data)
    });
    mounted.with_context(|| {
        MountFailed(explain_bad_option(kind, &data).unwrap_or_else(|| format!("create {kind:?}")))
    })?;
    if options.propagation.is_empty() {
        Ok(())
    } else {
        set_propagation(&root.open(&resolved)?, options)
    }
}

/// Whether [`mount_filesystem`] failed because mount(2) itself returned EPERM.
pub fn is_mount_denied(error: &anyhow::Error) -> bool {
    error.is::<MountFailed>() && error.downcast_ref() == Some(&Errno::PERM)
}

/// The kernel's message about an invalid option, which it gives only through fsconfig(2).
fn explain_bad_option(kind: &str, data: &str) -> Option<String> {
    let context = fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC).ok()?;
    let mut options = data.split(',').filter(|option| !option.is_empty());
    let configured = options.try_for_each(|option| match option.split_once('=') {
        Some((key, value)) => fsconfig_set_string(&context, key, value),
        None => fsconfig_set_flag(&context, option),
    });
    configured.err()?;
    // The message follows a letter for the severity and a space.
    let mut reason = [0; 256];
    let length = rustix::io::read(&context, &mut reason).ok()?;
    Some(String::from_utf8_lossy(reason.get(2..length)?).trim().to_owned())
}

/// A detached mount of a new filesystem.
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

/// A detached bind mount of `source`.
pub fn clone_tree(source: BorrowedFd<'_>, recursive: bool) -> Result<OwnedFd, Errno> {
    let mut flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_EMPTY_PATH;
    flags.set(OpenTreeFlags::AT_RECURSIVE, recursive);
    open_tree(source, "", flags)
}

/// Attaches a detached mount on top of `target`.
pub fn attach(mount: &OwnedFd, target: &OwnedFd) -> Result<(), Errno> {
    let by_descriptor =
        MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    move_mount(mount, "", target, "", by_descriptor)
}

pub fn is_directory(file: &OwnedFd) -> Result<bool, Errno> {
    Ok(FileType::from_raw_mode(fstat(file)?.st_mode) == FileType::Directory)
}

fn set_propagation(mount: &OwnedFd, options: &MountOptions) -> Result<()> {
    for flags in &options.propagation {
        let propagation = (*flags - Propagation::REC).bits().into();
        let attributes = MountAttr { propagation, ..MountAttr::default() };
        set_mount_attr(mount.as_fd(), attributes, flags.contains(Propagation::REC))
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
        Ok(Some(file)) if ALLOWED_PROC_MOUNTS.contains(&file) => Ok(()),
        Ok(_) => bail!("the destination is {resolved:?}, inside /proc"),
    }
}
