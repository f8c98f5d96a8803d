//! Giving a process its standard streams: the server's pipes, or a new terminal.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, IntoRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;

use anyhow::{Context, Result};
use libcontainer::syscall::syscall::create_syscall;
use oci_spec::runtime::{Linux, Process};
use rustix::fs::{Uid, fchown};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};
use rustix::termios::{Winsize, tcsetwinsize};

use super::confine::Role;
use super::namespaces::host_id;
use super::rootfs::is_null_device;
use crate::channel::Channel;
use crate::stdio::ChildEnds;

/// The process's side.
pub enum Console {
    Pipes(ChildEnds),
    /// The terminal's master goes back over this socket.
    Terminal(OwnedFd),
}

/// The worker's side.
pub struct Masters(Option<Channel>);

impl Console {
    /// Runs on the host. The pipes become the user's, who could not otherwise open `/dev/stdout`.
    pub fn new(ends: ChildEnds, process: &Process, linux: &Linux) -> Result<(Self, Masters)> {
        if process.terminal() == Some(true) {
            let (ours, theirs) = Channel::pair()?;
            return Ok((Self::Terminal(theirs.into()), Masters(Some(ours))));
        }
        let uid = process.user().uid();
        let owner = host_id(linux.uid_mappings(), uid).unwrap_or(uid);
        if owner != 0 {
            for pipe in ends.iter().flatten() {
                fchown(pipe, Some(Uid::from_raw_unchecked(owner)), None)
                    .context("give away a pipe")?;
            }
        }
        Ok((Self::Pipes(ends), Masters(None)))
    }

    /// Runs inside the container's root.
    pub fn attach(self, process: &Process, role: Role) -> Result<()> {
        match self {
            Self::Pipes(ends) => attach_pipes(ends).context("attach standard streams"),
            Self::Terminal(socket) => {
                attach_terminal(socket, process, role).context("create a terminal")
            }
        }
    }
}

impl Masters {
    /// The terminal's master, once the process has parked.
    pub fn take(self) -> Result<Option<OwnedFd>> {
        let Some(channel) = self.0 else { return Ok(None) };
        let (_, mut fds) = channel.receive_bytes(&mut [0; 64])?;
        fds.pop().context("the process sent no terminal").map(Some)
    }
}

fn attach_pipes(ends: ChildEnds) -> Result<()> {
    let null = if ends.iter().any(Option::is_none) { Some(open_null()?) } else { None };
    let [stdin, stdout, stderr] = ends.each_ref().map(|end| end.as_ref().or(null.as_ref()));
    stdin.map(dup2_stdin).transpose()?;
    stdout.map(dup2_stdout).transpose()?;
    stderr.map(dup2_stderr).transpose()?;
    Ok(())
}

/// The container's own `/dev/null`: through the host's, it could change that file's mode. If the
/// container has broken its own, a pipe without a writer serves.
fn open_null() -> Result<OwnedFd> {
    let flags = libc::O_NONBLOCK | libc::O_NOCTTY | libc::O_NOFOLLOW;
    match File::options().read(true).write(true).custom_flags(flags).open("/dev/null") {
        Ok(null) if is_null_device(null.as_fd()) => {
            rustix::io::ioctl_fionbio(&null, false)?;
            Ok(null.into())
        }
        _ => Ok(io::pipe()?.0.into()),
    }
}

fn attach_terminal(socket: OwnedFd, process: &Process, role: Role) -> Result<()> {
    let as_console = role == Role::Init;
    libcontainer::tty::setup_console(create_syscall().as_ref(), socket.into_raw_fd(), as_console)?;
    if let Some(size) = process.console_size() {
        let cells = |count: u64| u16::try_from(count).context("process.consoleSize is too large");
        let (ws_row, ws_col) = (cells(size.height())?, cells(size.width())?);
        tcsetwinsize(io::stdin(), Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 })?;
    }
    Ok(fchown(io::stdin(), Some(Uid::from_raw_unchecked(process.user().uid())), None)?)
}
