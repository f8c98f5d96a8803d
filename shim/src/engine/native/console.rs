//! Giving a process its standard streams: the server's pipes, or a new terminal.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;

use anyhow::{Context, Result, ensure};
use oci_spec::runtime::Process;
use rustix::fs::{CWD, FsWord, Mode, OFlags, ResolveFlags, Uid, fchown, fstatfs, openat2};
use rustix::io::Errno;
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, unlockpt};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};
use rustix::termios::{Winsize, tcsetwinsize};

use super::rootfs::is_null_device;
use crate::channel::Channel;
use crate::stdio::ChildEnds;

const DEVPTS_MAGIC: FsWord = 0x1cd1;

/// The process's side.
pub enum Console {
    Pipes(ChildEnds),
    /// The terminal's master goes back over this socket.
    Terminal(Channel),
}

/// The worker's side.
pub struct Masters(Option<Channel>);

impl Console {
    pub fn new(ends: ChildEnds, process: &Process) -> Result<(Self, Masters)> {
        if process.terminal() != Some(true) {
            return Ok((Self::Pipes(ends), Masters(None)));
        }
        let (ours, theirs) = Channel::pair()?;
        Ok((Self::Terminal(theirs), Masters(Some(ours))))
    }

    /// Runs inside the container's root. Returns the terminal, if the process has one.
    pub fn attach(self, process: &Process) -> Result<Option<OwnedFd>> {
        match self {
            Self::Pipes(ends) => {
                attach_pipes(ends).map(|()| None).context("attach standard streams")
            }
            Self::Terminal(socket) => {
                attach_terminal(&socket, process).map(Some).context("create a terminal")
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

/// `/dev/ptmx` is the container's to replace, and opening whatever it leads to would already be too
/// much. So the multiplexer is taken from a directory that is first shown to be a devpts.
fn attach_terminal(socket: &Channel, process: &Process) -> Result<OwnedFd> {
    let open = |dir, path: &str, flags, resolve| {
        openat2(
            dir,
            path,
            flags | OFlags::CLOEXEC,
            Mode::empty(),
            resolve | ResolveFlags::NO_SYMLINKS,
        )
    };
    let pts =
        open(CWD, "/dev/pts", OFlags::PATH, ResolveFlags::empty()).context("open /dev/pts")?;
    ensure!(fstatfs(&pts)?.f_type == DEVPTS_MAGIC, "/dev/pts is not a devpts");
    let master = open(pts.as_fd(), "ptmx", OFlags::RDWR | OFlags::NOCTTY, ResolveFlags::NO_XDEV)?;
    unlockpt(&master)?;
    let slave =
        ioctl_tiocgptpeer(&master, OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
    if let Some(size) = process.console_size() {
        // runc too keeps only the low bits.
        let (ws_row, ws_col) = (size.height() as u16, size.width() as u16);
        tcsetwinsize(&slave, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 })?;
    }
    match fchown(&slave, Some(Uid::from_raw_unchecked(process.user().uid())), None) {
        // The process has the terminal open all the same.
        Ok(()) | Err(Errno::ROFS | Errno::PERM) => {}
        Err(errno) => return Err(errno.into()),
    }
    socket.send(&(), &[master.as_fd()])?;
    rustix::process::ioctl_tiocsctty(&slave)?;
    dup2_stdin(&slave).and(dup2_stdout(&slave)).and(dup2_stderr(&slave))?;
    Ok(slave)
}
