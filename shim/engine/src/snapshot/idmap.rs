//! Idmapped mounts of a snapshot, for a container with a user namespace.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use berth_sys::mount::{MountAttr, set_mount_attr};
use berth_sys::process::Fork;
use berth_sys::{Channel, files};
use nix::sched::{CloneFlags, unshare};
use rustix::mount::{OpenTreeFlags, open_tree};

/// A snapshot's `uidmap` and `gidmap` options, as the lines of `/proc/PID/uid_map`.
#[derive(Debug, Default)]
pub struct IdMap {
    uids: String,
    gids: String,
}

impl IdMap {
    /// Stores `option` if it is `uidmap` or `gidmap`, and returns whether it was. The value is a
    /// comma-separated list of `CONTAINER:HOST:SIZE`.
    pub fn parse_option(&mut self, option: &str) -> Result<bool> {
        let (lines, ranges) = match option.split_once('=') {
            Some(("uidmap", ranges)) => (&mut self.uids, ranges),
            Some(("gidmap", ranges)) => (&mut self.gids, ranges),
            _ => return Ok(false),
        };
        let is_range =
            |range: &str| range.split(':').map(|n| n.parse::<u32>().is_ok()).eq([true; 3]);
        ensure!(ranges.split(',').all(is_range), "option {option:?} is not a list of id ranges");
        *lines = ranges.replace(':', " ").replace(',', "\n");
        Ok(true)
    }

    pub fn is_set(&self) -> bool {
        !self.uids.is_empty() || !self.gids.is_empty()
    }

    /// A detached, idmapped mount of `dir`.
    pub fn idmapped_mount(&self, dir: &Path) -> Result<OwnedFd> {
        let namespace =
            self.create_user_namespace().context("create a user namespace for the id mapping")?;
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        let mount =
            open_tree(rustix::fs::CWD, dir, flags).with_context(|| format!("open {dir:?}"))?;
        let userns_fd = namespace.as_raw_fd() as u64;
        let attributes =
            MountAttr { set: libc::MOUNT_ATTR_IDMAP, userns_fd, ..MountAttr::default() };
        set_mount_attr(mount.as_fd(), attributes, false)
            .with_context(|| format!("idmap {dir:?}"))?;
        Ok(mount)
    }

    /// mount_setattr(2) takes a mapping only as a user namespace, and creating one takes a process.
    /// See containerd's `GetUsernsFD`.
    fn create_user_namespace(&self) -> Result<File> {
        let (parent_end, child_end) = Channel::pair()?;
        let Fork::Parent { child } = berth_sys::process::fork()? else {
            drop(parent_end);
            if unshare(CloneFlags::CLONE_NEWUSER).is_ok() && child_end.sync().is_ok() {
                let _ = child_end.wait_for_sync();
            }
            berth_sys::process::exit_now(0)
        };
        drop(child_end);
        parent_end.wait_for_sync()?;
        let proc = Path::new("/proc").join(child.to_string());
        files::write(&proc.join("uid_map"), &self.uids)?;
        files::write(&proc.join("gid_map"), &self.gids)?;
        Ok(File::open(proc.join("ns/user"))?)
    }
}
