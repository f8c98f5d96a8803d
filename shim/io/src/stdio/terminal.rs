//! The master of a process's terminal.
//!
//! The event loop does not even poll it. `tty_poll` in drivers/tty/tty_io.c waits for the line
//! discipline, which a process on the terminal can keep locked.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use berth_sys::poll::wait_for;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer};
use rustix::termios::{Winsize, tcsetwinsize};
use tokio::sync::Mutex;

use super::window_size::WindowSize;
use crate::blocking;
use crate::stream_fd::StreamFd;

/// How long a wait stays on its own thread, which is enough during heavy output.
const SHORT_WAIT: Duration = Duration::from_millis(2);
const RESIZE_TIMEOUT: Duration = Duration::from_secs(5);

/// Has no master if the process has no terminal, or once that has been hung up.
#[derive(Clone)]
pub struct Terminal(Arc<Mutex<Option<StreamFd>>>);

impl Terminal {
    pub fn new(master: Option<StreamFd>) -> Self {
        Self(Arc::new(Mutex::new(master)))
    }

    /// Closes this descriptor of the master. Returns whether it was open.
    pub async fn close(&self) -> bool {
        self.0.lock().await.take().is_some()
    }

    /// Resizes run one at a time, so that a locked terminal takes only one thread.
    pub async fn resize(&self, WindowSize { rows, columns }: WindowSize) -> io::Result<()> {
        let size = Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
        let resizing = async {
            let master = Arc::clone(&self.0).lock_owned().await;
            blocking::run(move || master.iter().try_for_each(|it| tcsetwinsize(it, size))).await
        };
        Ok(tokio::time::timeout(RESIZE_TIMEOUT, resizing).await??)
    }
}

/// Opens the other side of `master`. This can block.
pub fn open_slave(master: &StreamFd) -> io::Result<StreamFd> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    Ok(ioctl_tiocgptpeer(master, flags)?.into())
}

/// Returns once `master` reports `events`, an error or a hang-up. A thread polls it meanwhile.
pub async fn ready(master: &StreamFd, events: PollFlags) -> io::Result<()> {
    if wait_for(master, events, Instant::now() + SHORT_WAIT)? {
        return Ok(());
    }
    // Dropping this future closes the pipe, which ends the poll.
    let (master, (cancelled, _cancel)) = (master.try_clone()?, io::pipe()?);
    let polling = blocking::run(move || {
        let mut fds = [(master.as_fd(), events), (cancelled.as_fd(), PollFlags::IN)]
            .map(|(fd, events)| PollFd::from_borrowed_fd(fd, events));
        rustix::io::retry_on_intr(|| poll(&mut fds, None))
    });
    Ok(polling.await.map(drop)?)
}
