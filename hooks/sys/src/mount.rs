//! mount_setattr(2).

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use crate::errno::check;

/// The kernel's `struct mount_attr`.
#[repr(C)]
#[allow(missing_docs, reason = "mount_setattr(2) describes the fields")]
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct MountAttr {
    pub set: u64,
    pub clear: u64,
    pub propagation: u64,
    pub userns_fd: u64,
}

/// Changes the mount whose root is `mount` and, if `recursive`, all below it.
pub fn set_mount_attr(mount: BorrowedFd<'_>, attr: MountAttr, recursive: bool) -> io::Result<()> {
    let flags = libc::AT_EMPTY_PATH | if recursive { libc::AT_RECURSIVE } else { 0 };
    let (fd, path, size) = (mount.as_raw_fd(), c"".as_ptr(), size_of::<MountAttr>());
    // SAFETY: the kernel reads the empty path and `size` bytes of `attr`, its own size.
    let result =
        unsafe { libc::syscall(libc::SYS_mount_setattr, fd, path, flags, &raw const attr, size) };
    check(result).map(drop)
}
