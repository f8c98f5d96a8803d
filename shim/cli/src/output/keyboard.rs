//! Waiting for a key on the terminal.

use std::io::{self, Stdin};
use std::time::{Duration, Instant};

use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::SignalFd;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::termios::{self, LocalModes, OptionalActions, SpecialCodeIndex};

/// Sleeps for `time`, and returns true as soon as `q` is pressed.
pub fn is_quit_within(time: Duration) -> io::Result<bool> {
    let stdin = io::stdin();
    // Changing the terminal would stop a job that is in the background.
    let is_ours = termios::tcgetpgrp(&stdin) == Ok(rustix::process::getpgrp());
    let Some(usual) = termios::tcgetattr(&stdin).ok().filter(|_| is_ours) else {
        std::thread::sleep(time);
        return Ok(false);
    };
    let mut by_key = usual.clone();
    by_key.local_modes -= LocalModes::ICANON | LocalModes::ECHO;
    by_key.special_codes[SpecialCodeIndex::VMIN] = 1;

    // These take effect only once the terminal is as it was.
    let signals =
        SigSet::from_iter([Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM, Signal::SIGTSTP]);
    let pending = SignalFd::new(&signals)?;
    signals.thread_block()?;
    termios::tcsetattr(&stdin, OptionalActions::Now, &by_key)?;
    let is_quit = read_keys(&stdin, &pending, Instant::now() + time);
    termios::tcsetattr(&stdin, OptionalActions::Now, &usual)?;
    signals.thread_unblock()?;
    is_quit
}

fn read_keys(stdin: &Stdin, signals: &SignalFd, deadline: Instant) -> io::Result<bool> {
    loop {
        let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now())).ok();
        let mut watched = [PollFd::new(stdin, PollFlags::IN), PollFd::new(signals, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut watched, left.as_ref()))?;
        if watched[0].revents().is_empty() {
            return Ok(false);
        }
        let mut key = [0];
        if rustix::io::read(stdin, &mut key)? == 0 || key.eq_ignore_ascii_case(b"q") {
            return Ok(true);
        }
    }
}
