//! The system calls that no dependency wraps safely. This is all of the shim's `unsafe` code, but
//! for the one call of [`close_all_but`].

mod bpf;
mod confine;
mod loop_device;
mod process;

use std::io;
use std::os::fd::BorrowedFd;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub use self::bpf::{Instruction, attach_device_filter};
pub use self::confine::{
    MountAttr, Schedule, join_keyring, load_seccomp, new_core_schedule, set_mount_attr,
    set_schedule,
};
pub use self::loop_device::attach_loop_device;
pub use self::process::{
    Reaped, SIGKILL, Side, clone_sibling, close_all_but, close_all_on_exec, erase_environment,
    exit_now, fork, fork_into, kill, reap, reserve_heap, reset_signals, spawn_with, tie_to_parent,
    unpin,
};

/// Registers `fd` with the event loop until the result is dropped.
pub fn register(fd: BorrowedFd<'_>, interest: Interest) -> io::Result<AsyncFd<BorrowedFd<'_>>> {
    // SAFETY: the result holds the borrow, so the descriptor stays open and the same while it lives.
    Ok(unsafe { AsyncFd::register_with_interest(fd, interest) }?)
}

/// The result of a call that returns -1 and sets `errno`.
fn check<T: Into<i64>>(result: T) -> io::Result<i64> {
    match result.into() {
        -1 => Err(io::Error::last_os_error()),
        value => Ok(value),
    }
}
