//! The messages that a forked process sends to the worker while it is being set up. They correspond
//! to the `syncType` constants in runc's `libcontainer/sync.go`.

use std::os::fd::{BorrowedFd, OwnedFd};

use anyhow::{Context, Result, bail};
use berth_sys::{Channel, describe};
use serde::{Deserialize, Serialize};

use super::rootfs::Worker;

/// A message to the worker from the intermediate process, init or an exec.
#[derive(Debug, Serialize, Deserialize)]
pub enum SyncMessage {
    /// The sender waits for a step that only the worker can do: writing id mappings and time
    /// offsets for the intermediate process, or running hooks for init (runc's `procHooks`).
    HostSetup,
    /// Init waits for a descriptor of the source of the spec's mount with this index (runc's
    /// `procMountPlease`).
    OpenMountSource(usize),
    /// Init has sent the detached mount with this index, and waits until it has been idmapped.
    IdmapMount(usize),
    /// The intermediate process has forked the container's process, which has this pid.
    Forked(u32),
    /// For the worker to log.
    Warning(String),
    /// The process is confined, and waits on the start socket (runc's `procReady`).
    Created,
    /// The setup failed, and the sender exits (runc's `procError`).
    Error(String),
}

impl SyncMessage {
    /// Receives the next message. Logs warnings on the way, and returns an `Error` message as an
    /// error.
    pub fn receive(channel: &Channel) -> Result<Self> {
        Ok(Self::receive_with_fds(channel)?.0)
    }

    /// [`receive`](Self::receive), with the descriptors that came with the message.
    pub fn receive_with_fds(channel: &Channel) -> Result<(Self, Vec<OwnedFd>)> {
        loop {
            match channel.receive()? {
                Some((Self::Warning(warning), _)) => log::warn!("{warning}"),
                Some((Self::Error(reason), _)) => bail!(reason),
                Some(received) => return Ok(received),
                None => bail!("the process died while it was being set up"),
            }
        }
    }

    /// Sends [`HostSetup`](Self::HostSetup), and waits until the worker has done it.
    pub fn request_host_setup(channel: &Channel) -> Result<()> {
        channel.send(&Self::HostSetup, &[])?;
        Ok(channel.wait_for_sync()?)
    }

    /// Sends `error` to the worker, and exits.
    pub fn exit_with_error(channel: &Channel, error: &anyhow::Error) -> ! {
        let _ = channel.send(&Self::Error(describe(error.as_ref())), &[]);
        berth_sys::process::exit_now(1)
    }
}

impl Worker for Channel {
    fn open_source(&self, index: usize) -> Result<OwnedFd> {
        self.send(&SyncMessage::OpenMountSource(index), &[])?;
        match self.receive::<Option<i32>>()?.context("the worker has exited")? {
            (Some(errno), _) => Err(std::io::Error::from_raw_os_error(errno).into()),
            (None, mut fds) => fds.pop().context("the worker sent no descriptor"),
        }
    }

    fn idmap(&self, index: usize, mount: BorrowedFd<'_>) -> Result<()> {
        self.send(&SyncMessage::IdmapMount(index), &[mount])?;
        Ok(self.wait_for_sync()?)
    }
}
