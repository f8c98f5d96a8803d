//! Setting up a process's standard streams: the server's pipes, or a new pseudoterminal.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;

use anyhow::{Context, Result, ensure};
use berth_sys::Channel;
use oci_spec::runtime::Process;
use rustix::fs::{CWD, FsWord, Mode, OFlags, ResolveFlags, Uid, fchown, fstatfs, openat2};
use rustix::io::Errno;
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, unlockpt};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};
use rustix::termios::{Winsize, tcsetwinsize};

use super::rootfs::is_null_device;
use crate::interface::StdioFds;

const DEVPTS_MAGIC: FsWord = 0x1cd1;

/// What the container's process attaches its standard streams to.
pub enum Console {
    Pipes(StdioFds),
    /// The console socket, over which the pty master is sent to the worker.
    Terminal(Channel),
}

/// The worker's end of the console socket, if the process has a terminal.
pub struct MasterReceiver(Option<Channel>);

impl Console {
    pub fn new(stdio: StdioFds, process: &Process) -> Result<(Self, MasterReceiver)> {
        if process.terminal() != Some(true) {
            return Ok((Self::Pipes(stdio), MasterReceiver(None)));
        }
        let (worker_end, process_end) = Channel::pair()?;
        Ok((Self::Terminal(process_end), MasterReceiver(Some(worker_end))))
    }

    /// Runs inside the container's root. Returns the pty slave, if the process has a terminal.
    pub fn attach(self, process: &Process) -> Result<Option<OwnedFd>> {
        match self {
            Self::Pipes(stdio) => {
                attach_pipes(stdio).map(|()| None).context("attach standard streams")
            }
            Self::Terminal(socket) => {
                attach_terminal(&socket, process).map(Some).context("create a terminal")
            }
        }
    }
}

impl MasterReceiver {
    /// Receives the pty master. Call it once the process is created.
    pub fn take(self) -> Result<Option<OwnedFd>> {
        let Some(channel) = self.0 else { return Ok(None) };
        let (_, mut fds) = channel.receive_bytes(&mut [0; 64])?;
        fds.pop().context("the process sent no terminal").map(Some)
    }
}

fn attach_pipes(stdio: StdioFds) -> Result<()> {
    let null = if stdio.iter().any(Option::is_none) { Some(open_null()?) } else { None };
    let [stdin, stdout, stderr] = stdio.each_ref().map(|fd| fd.as_ref().or(null.as_ref()));
    stdin.map(dup2_stdin).transpose()?;
    stdout.map(dup2_stdout).transpose()?;
    stderr.map(dup2_stderr).transpose()?;
    Ok(())
}

/// Opens the container's `/dev/null`. Through a descriptor of the host's, the container could
/// change that file's mode (runc has `reOpenDevNull` for this). If the container's is not the null
/// device, a pipe without a writer is used instead.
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

/// The container can replace `/dev/ptmx`, and merely opening some files has side effects. So `ptmx`
/// is opened in a directory that is first verified to be a devpts.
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
        // runc also truncates the size to 16 bits (`newProcess`).
        let (ws_row, ws_col) = (size.height() as u16, size.width() as u16);
        tcsetwinsize(&slave, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 })?;
    }
    match fchown(&slave, Some(Uid::from_raw_unchecked(process.user().uid())), None) {
        // The process can still use the descriptor that it inherits.
        Ok(()) | Err(Errno::ROFS | Errno::PERM) => {}
        Err(errno) => return Err(errno.into()),
    }
    socket.send(&(), &[master.as_fd()])?;
    rustix::process::ioctl_tiocsctty(&slave)?;
    dup2_stdin(&slave).and(dup2_stdout(&slave)).and(dup2_stderr(&slave))?;
    Ok(slave)
}
