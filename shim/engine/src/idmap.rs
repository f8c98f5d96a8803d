//! Id mappings of mounts, for a snapshot and for the spec's volumes.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use berth_sys::mount::{MountAttr, set_mount_attr};
use berth_sys::process::Fork;
use berth_sys::{Channel, files};
use nix::sched::{CloneFlags, unshare};
use oci_spec::runtime::LinuxIdMapping;

/// A mapping of users and one of groups, as the lines of `/proc/PID/uid_map`.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct IdMap {
    uids: String,
    gids: String,
}

impl IdMap {
    /// From a spec's `uidMappings` and `gidMappings`.
    pub fn new(uids: &Option<Vec<LinuxIdMapping>>, gids: &Option<Vec<LinuxIdMapping>>) -> Self {
        let line =
            |it: &LinuxIdMapping| format!("{} {} {}\n", it.container_id(), it.host_id(), it.size());
        let [uids, gids] = [uids, gids].map(|map| map.iter().flatten().map(line).collect());
        Self { uids, gids }
    }

    /// Stores a snapshot's `option` if it is `uidmap` or `gidmap`, and returns whether it was. The
    /// value is a comma-separated list of `CONTAINER:HOST:SIZE`.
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

    /// Whether it maps both users and groups.
    pub fn is_complete(&self) -> bool {
        !self.uids.is_empty() && !self.gids.is_empty()
    }

    /// mount_setattr(2) takes a mapping only as a user namespace, and creating one takes a process.
    /// See containerd's `GetUsernsFD`.
    pub fn user_namespace(&self) -> Result<File> {
        let create = || {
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
            anyhow::Ok(File::open(proc.join("ns/user"))?)
        };
        create().context("create a user namespace for the id mapping")
    }
}

/// Gives a detached mount the mappings of a user namespace.
pub fn set_idmap(mount: BorrowedFd<'_>, namespace: &File, recursive: bool) -> Result<()> {
    let userns_fd = namespace.as_raw_fd() as u64;
    let attributes = MountAttr { set: libc::MOUNT_ATTR_IDMAP, userns_fd, ..MountAttr::default() };
    set_mount_attr(mount, attributes, recursive).map_err(|error| {
        let context = match error.kind() {
            io::ErrorKind::InvalidInput => {
                "set the id mapping, which the filesystem may not support"
            }
            _ => "set the id mapping",
        };
        anyhow::Error::new(error).context(context)
    })
}
