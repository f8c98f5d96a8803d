//! Resolving and creating paths inside a container's root, so that no symlink or `..` escapes it.

use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{AtFlags, Mode, OFlags, ResolveFlags, StatxFlags, statx};
use rustix::io::{Errno, Result};

/// The kernel's limit on the symlinks in one lookup (path_resolution(7)).
const MAX_SYMLINKS: u32 = 40;
const MAX_EAGAIN_ATTEMPTS: u32 = 128;

/// A container's root directory.
pub struct Root(OwnedFd);

/// What to create if a path does not exist.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum InodeKind {
    Directory,
    File,
}

impl Root {
    pub fn new(dir: OwnedFd) -> Self {
        Self(dir)
    }

    /// The absolute path, without symlinks, that `path` would lead to if this were the root. It
    /// need not exist: images often link `/etc/resolv.conf` to a file that only a mount will
    /// provide. runc does the same with `SecureJoin` (`hallucinateUnsafePath`).
    ///
    /// The result can be out of date at once. That is safe because the methods that take a resolved
    /// path follow no symlink.
    pub fn resolve(&self, path: &Path) -> Result<PathBuf> {
        let mut resolved = PathBuf::from("/");
        let mut pending = reversed_components(path);
        // Most paths contain no symlink, which one lookup can show.
        if pending.iter().all(|name| name != "..") {
            let plain = resolved.join(PathBuf::from_iter(pending.iter().rev()));
            if let Ok(_) | Err(Errno::NOENT) = self.open(&plain) {
                return Ok(plain);
            }
        }
        let mut links = 0;
        while let Some(name) = pending.pop() {
            if name == ".." {
                resolved.pop();
                continue;
            }
            resolved.push(name);
            // Read the symlink by descriptor. By path, a parent that has been replaced with a
            // symlink meanwhile could lead to one of the host's.
            let file = self.open_with(&resolved, OFlags::NOFOLLOW);
            match file.and_then(|file| rustix::fs::readlinkat(file, "", Vec::new())) {
                Err(Errno::INVAL | Errno::NOENT) => {}
                Err(error) => return Err(error),
                Ok(_) if links == MAX_SYMLINKS => return Err(Errno::LOOP),
                Ok(target) => {
                    links += 1;
                    let target = Path::new(OsStr::from_bytes(target.as_bytes()));
                    resolved.pop();
                    if target.is_absolute() {
                        resolved = "/".into();
                    }
                    pending.extend(reversed_components(target));
                }
            }
        }
        Ok(resolved)
    }

    /// An `O_PATH` descriptor of a resolved path.
    pub fn open(&self, resolved: &Path) -> Result<OwnedFd> {
        self.open_with(resolved, OFlags::empty())
    }

    fn open_with(&self, resolved: &Path, flags: OFlags) -> Result<OwnedFd> {
        let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS;
        let flags = flags | OFlags::PATH | OFlags::CLOEXEC;
        rustix::fs::openat2(&self.0, resolved, flags, Mode::empty(), resolve)
    }

    /// An `O_PATH` descriptor of what a process with this root would find at `path`.
    pub fn open_following(&self, path: &Path, flags: OFlags) -> Result<OwnedFd> {
        let flags = flags | OFlags::PATH | OFlags::CLOEXEC;
        let open =
            |_| rustix::fs::openat2(&self.0, path, flags, Mode::empty(), ResolveFlags::IN_ROOT);
        // With `RESOLVE_IN_ROOT`, a rename or a mount anywhere on the host can make a lookup that
        // contains ".." fail with EAGAIN (openat2(2)).
        let mut attempts = (0..MAX_EAGAIN_ATTEMPTS).map(open);
        attempts.find(|opened| !matches!(opened, Err(Errno::AGAIN))).unwrap_or(Err(Errno::AGAIN))
    }

    /// Whether `file` is the root itself, and not another mount of the same directory.
    pub fn is_root(&self, file: &OwnedFd) -> Result<bool> {
        let mount_and_inode = |file| {
            let stat = statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID | StatxFlags::INO)?;
            Result::Ok((stat.stx_mnt_id, stat.stx_ino))
        };
        Ok(mount_and_inode(file)? == mount_and_inode(&self.0)?)
    }

    /// Opens a resolved path, creating it and its parents if they are missing.
    pub fn open_or_create(&self, resolved: &Path, kind: InodeKind) -> Result<OwnedFd> {
        match self.open(resolved) {
            Err(Errno::NOENT) => {}
            found => return found,
        }
        let (parent, name) = self.create_parent(resolved)?;
        let created = match kind {
            InodeKind::Directory => rustix::fs::mkdirat(&parent, name, Mode::from(0o755)),
            InodeKind::File => {
                let flags = OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                rustix::fs::openat(&parent, name, flags, Mode::from(0o644)).map(drop)
            }
        };
        match created {
            Ok(()) | Err(Errno::EXIST) => self.open(resolved),
            Err(error) => Err(error),
        }
    }

    /// Opens the parent of a resolved path, creating it if it is missing. Also returns the file
    /// name.
    pub fn create_parent<'a>(&self, resolved: &'a Path) -> Result<(OwnedFd, &'a OsStr)> {
        let (parent, name) = resolved.parent().zip(resolved.file_name()).ok_or(Errno::INVAL)?;
        Ok((self.open_or_create(parent, InodeKind::Directory)?, name))
    }
}

impl AsFd for Root {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn reversed_components(path: &Path) -> Vec<OsString> {
    let is_name =
        |part: &Component<'_>| matches!(part, Component::Normal(_) | Component::ParentDir);
    path.components().rev().filter(is_name).map(|part| part.as_os_str().to_owned()).collect()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use rustix::fs::RenameFlags;

    use super::*;

    #[test]
    fn swapping_a_parent_for_a_symlink_does_not_reveal_host_symlinks() {
        let outside = tempfile::tempdir().unwrap();
        let dir = outside.path().join("root");
        std::fs::create_dir_all(dir.join("parent")).unwrap();
        symlink(outside.path(), dir.join("link")).unwrap();
        symlink("/secret", outside.path().join("name")).unwrap();
        let root = Root::new(std::fs::File::open(&dir).unwrap().into());
        let swap =
            || rustix::fs::renameat_with(&root, "parent", &root, "link", RenameFlags::EXCHANGE);
        std::thread::scope(|scope| {
            let swapper = scope.spawn(|| (0..50_000).try_for_each(|_| swap()));
            while !swapper.is_finished() {
                assert_ne!(root.resolve(Path::new("/a/../parent/name")), Ok("/secret".into()));
            }
            swapper.join().unwrap().unwrap();
        });
    }

    #[test]
    fn no_symlink_escapes_the_root() {
        let outside = tempfile::tempdir().unwrap();
        let dir = outside.path().join("root");
        std::fs::create_dir(&dir).unwrap();
        symlink("../../..", dir.join("up")).unwrap();
        symlink(outside.path(), dir.join("absolute")).unwrap();
        symlink("run/missing", dir.join("dangling")).unwrap();
        symlink("loop", dir.join("loop")).unwrap();
        let root = Root::new(std::fs::File::open(&dir).unwrap().into());
        let resolve = |path: &str| root.resolve(Path::new(path));

        assert_eq!(resolve("up/a/../b"), Ok("/b".into()));
        assert_eq!(resolve("/absolute/c"), Ok(outside.path().join("c")));
        assert_eq!(resolve("/loop"), Err(Errno::LOOP));
        for path in ["up/b", "absolute/c", "dangling"] {
            root.open_or_create(&resolve(path).unwrap(), InodeKind::File).unwrap();
        }
        assert!(dir.join("run/missing").is_file());
        assert_eq!(std::fs::read_dir(outside.path()).unwrap().count(), 1);
        // As if a link had been swapped in after the path was resolved.
        assert_eq!(
            root.open_or_create(Path::new("/absolute/d"), InodeKind::File).err(),
            Some(Errno::LOOP)
        );
    }
}
