//! Showing a snapshot's files under other owners, for a container with a user namespace.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use berth_hooks::files;
use nix::sched::{CloneFlags, unshare};
use rustix::mount::{OpenTreeFlags, open_tree};

use crate::channel::Channel;
use crate::sys::{self, MountAttr, Side};

/// A snapshot's `uidmap` and `gidmap` options, as the lines of `/proc/PID/uid_map`.
#[derive(Debug, Default)]
pub struct IdMap {
    uids: String,
    gids: String,
}

impl IdMap {
    /// Whether `option` was one of the two: ranges of `CONTAINER:HOST:SIZE`, between commas.
    pub fn take_option(&mut self, option: &str) -> Result<bool> {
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

    /// An idmapped mount of `dir` that is attached nowhere.
    pub fn view(&self, dir: &Path) -> Result<OwnedFd> {
        let namespace = self.namespace().context("make a user namespace for the id mapping")?;
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        let mount =
            open_tree(rustix::fs::CWD, dir, flags).with_context(|| format!("open {dir:?}"))?;
        let userns_fd = namespace.as_raw_fd() as u64;
        let attributes =
            MountAttr { set: libc::MOUNT_ATTR_IDMAP, userns_fd, ..MountAttr::default() };
        sys::set_mount_attr(mount.as_fd(), attributes, false)
            .with_context(|| format!("idmap {dir:?}"))?;
        Ok(mount)
    }

    /// The kernel takes a mapping only as a user namespace, and only a process can make one.
    fn namespace(&self) -> Result<File> {
        let (ours, theirs) = Channel::pair()?;
        let Side::Parent { child } = sys::fork()? else {
            drop(ours);
            if unshare(CloneFlags::CLONE_NEWUSER).is_ok() && theirs.go().is_ok() {
                let _ = theirs.await_go();
            }
            sys::exit_now(0)
        };
        drop(theirs);
        ours.await_go()?;
        let proc = Path::new("/proc").join(child.to_string());
        files::write(&proc.join("uid_map"), &self.uids)?;
        files::write(&proc.join("gid_map"), &self.gids)?;
        Ok(File::open(proc.join("ns/user"))?)
    }
}
