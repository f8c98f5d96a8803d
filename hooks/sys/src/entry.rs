//! The start of a program that goes without Rust's own.
//!
//! Rust's start reads `/proc/self/maps`, and maps a signal stack for every thread, all so that a
//! stack overflow can print a message. Without it, one still ends the process, by SIGSEGV.

use std::os::fd::{IntoRawFd, OwnedFd};
use std::process::ExitCode;

use rustix::fs::{Mode, OFlags};

use crate::errno::check;

/// Does the rest of what Rust does around `main`. Exits with 1 unless that returns success.
pub fn run(main: fn() -> ExitCode) -> ! {
    let is_ready = open_standard_descriptors().and_then(|()| ignore_sigpipe()).is_ok();
    std::process::exit(if is_ready && main() == ExitCode::SUCCESS { 0 } else { 1 })
}

/// If one of them were closed, the next file to be opened would get its number, and its output.
fn open_standard_descriptors() -> std::io::Result<()> {
    for number in 0..3 {
        // SAFETY: F_GETFD takes any number, and changes nothing.
        let flags = check(unsafe { libc::fcntl(number, libc::F_GETFD) });
        // `berth-check` runs under a seccomp profile, which can cause other errors.
        if flags.is_err_and(|error| error.raw_os_error() == Some(libc::EBADF)) {
            let null: OwnedFd = rustix::fs::open("/dev/null", OFlags::RDWR, Mode::empty())?;
            let _ = null.into_raw_fd();
        }
    }
    Ok(())
}

/// So that a write to a pipe without a reader fails with EPIPE.
fn ignore_sigpipe() -> std::io::Result<()> {
    use nix::sys::signal::{SigHandler, Signal, signal};
    // SAFETY: this installs no handler, and the previous disposition is not used.
    Ok(unsafe { signal(Signal::SIGPIPE, SigHandler::SigIgn) }.map(drop)?)
}
