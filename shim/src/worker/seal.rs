//! A view of berth's own executable that nobody can write through.
//!
//! A process that enters a container exposes its executable there as `/proc/self/exe`. An image
//! can keep hold of that and overwrite it later, and so replace the host's runtime (CVE-2019-5736).
//! A read-only bind mount would not do: whoever has `CAP_SYS_ADMIN` can make it writable again.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustix::fs::{MemfdFlags, Mode, OFlags, SealFlags};
use rustix::io::Errno;
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags};

const SELF: &str = "/proc/self/exe";

/// The executable through an overlay that has no upper layer. It costs no memory, since it shares
/// the file's page cache, and it stays this version when the file is replaced.
///
/// Such an overlay needs two lower layers that do not overlap; `filler` is any other directory.
pub fn overlay(filler: &Path) -> Result<OwnedFd> {
    let path = std::fs::read_link(SELF)?;
    let (dir, name) = path.parent().zip(path.file_name()).context("no directory")?;
    let layer = |dir: &Path| {
        anyhow::Ok(
            dir.to_str().context("a path is not UTF-8")?.replace('\\', r"\\").replace(':', r"\:"),
        )
    };
    let context = mount::fsopen("overlay", FsOpenFlags::FSOPEN_CLOEXEC)?;
    mount::fsconfig_set_string(
        &context,
        "lowerdir",
        format!("{}:{}", layer(dir)?, layer(filler)?),
    )?;
    // Keeps the file's inode number, and the kernel from logging its choice on every mount.
    mount::fsconfig_set_string(&context, "xino", "off")?;
    mount::fsconfig_create(&context)?;
    let attributes = MountAttrFlags::MOUNT_ATTR_RDONLY
        | MountAttrFlags::MOUNT_ATTR_NOSUID
        | MountAttrFlags::MOUNT_ATTR_NODEV;
    let root = mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?;
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let view = File::from(rustix::fs::openat(&root, name, flags, Mode::empty())?);

    let identity =
        |meta: std::fs::Metadata| (meta.ino(), meta.len(), meta.mtime(), meta.mtime_nsec());
    ensure!(
        identity(view.metadata()?) == identity(std::fs::metadata(SELF)?),
        "{path:?} has been replaced"
    );
    Ok(view.into())
}

/// A sealed copy of the executable in memory, for hosts where [`overlay`] fails.
pub fn copy() -> Result<OwnedFd> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let copy = match rustix::fs::memfd_create("berth", flags | MemfdFlags::EXEC) {
        Err(Errno::INVAL) => rustix::fs::memfd_create("berth", flags), // Before Linux 6.3.
        result => result,
    };
    let mut copy = File::from(copy?);
    io::copy(&mut File::open(SELF)?, &mut copy)?;
    let seals = SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK | SealFlags::SEAL;
    rustix::fs::fcntl_add_seals(&copy, seals)?;
    Ok(copy.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_copy_is_whole_and_cannot_be_changed() {
        let copy = File::from(copy().unwrap());
        assert_eq!(copy.metadata().unwrap().len(), std::fs::metadata(SELF).unwrap().len());
        assert_eq!(rustix::io::pwrite(&copy, b"x", 0), Err(Errno::PERM));
        assert_eq!(rustix::fs::ftruncate(&copy, 0), Err(Errno::PERM));
    }
}
