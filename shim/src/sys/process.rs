//! Making, signalling and ending processes.
//!
//! No process that calls `fork` or `clone_sibling` ever starts a thread. That is what makes it sound
//! for the child to carry on in Rust: no lock can be held by a thread that the child lacks. The
//! server has threads while it uses a disk, and its children only execute programs.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::time::Duration;

use berth_config::CpuSet;
use berth_hooks::affinity;
use nix::sched::CloneFlags;
use nix::sys::signal::SigSet;
use rustix::process::Signal;

use super::check;

/// As [`kill`] takes it.
pub const SIGKILL: u32 = libc::SIGKILL as u32;

/// Which of the two processes this is.
pub enum Side {
    Parent { child: u32 },
    Child,
}

impl From<i64> for Side {
    fn from(pid: i64) -> Self {
        if pid == 0 { Self::Child } else { Self::Parent { child: pid as u32 } }
    }
}

pub fn fork() -> io::Result<Side> {
    // SAFETY: the process has one thread, so the child's memory is in a consistent state.
    check(unsafe { libc::fork() }).map(Side::from)
}

/// Forks a process whose parent is the caller's parent, in a new PID namespace if asked and, if
/// one is given, born inside that v2 cgroup.
pub fn clone_sibling(new_pids: bool, cgroup: Option<BorrowedFd<'_>>) -> io::Result<Side> {
    const CLONE_INTO_CGROUP: u64 = 1 << 33;
    let namespaces = if new_pids { CloneFlags::CLONE_NEWPID } else { CloneFlags::empty() };
    // struct clone_args: the flags come first and the cgroup last. With CLONE_PARENT the exit
    // signal must be 0, and is taken from the caller.
    let mut arguments = [0_u64; 11];
    arguments[0] = (namespaces | CloneFlags::CLONE_PARENT).bits() as u64;
    if let Some(cgroup) = cgroup {
        arguments[0] |= CLONE_INTO_CGROUP;
        arguments[10] = cgroup.as_raw_fd() as u64;
    }
    // SAFETY: the kernel reads exactly the array. The flags share no memory or descriptor table, so
    // this is a fork of a process with one thread. It bypasses libc's fork handlers, which only
    // reset locks that are free and a thread id that matters only to mutexes with an owner.
    let pid =
        unsafe { libc::syscall(libc::SYS_clone3, arguments.as_ptr(), size_of_val(&arguments)) };
    check(pid).map(Side::from)
}

/// Ends a forked child without running what its parent registered to run at exit.
pub fn exit_now(status: i32) -> ! {
    // SAFETY: _exit touches no memory and does not return.
    unsafe { libc::_exit(status) }
}

/// Has the program that `command` starts killed if the caller dies first.
pub fn tie_to_parent(command: &mut Command) {
    let tie = || Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?);
    // SAFETY: between fork and exec, this makes one system call and neither allocates nor locks.
    unsafe { command.pre_exec(tie) };
}

/// Has the program that `command` starts ask for every CPU. The caller keeps its own mask.
pub fn unpin(command: &mut Command) {
    let every = CpuSet::every();
    // SAFETY: between fork and exec, this makes one system call and neither allocates nor locks.
    unsafe { command.pre_exec(move || affinity::set(0, &every)) };
}

/// Starts a program with `fds` as its descriptors 3, 4 and 5, and no signal blocked. Returns its
/// pid, for the caller to reap.
pub fn spawn_with(mut command: Command, fds: [OwnedFd; 3]) -> io::Result<u32> {
    // Above those numbers, so that putting one in place overwrites no other. The server's own
    // descriptors fill them, which keeps the one by which `spawn` reports a failure above too.
    let [a, b, c] = fds.map(|fd| rustix::io::fcntl_dupfd_cloexec(fd, 6));
    let fds = [a?, b?, c?];
    let arrange = move || {
        for (fd, number) in fds.iter().zip(3..) {
            // SAFETY: dup2 touches no memory. What it closes is the child's copy, which would be
            // closed by the exec that follows.
            check(unsafe { libc::dup2(fd.as_raw_fd(), number) })?;
        }
        Ok(SigSet::empty().thread_set_mask()?)
    };
    // SAFETY: between fork and exec, this makes system calls and neither allocates nor locks.
    unsafe { command.pre_exec(arrange) };
    Ok(command.spawn()?.id())
}

/// Sends any signal, the real-time ones included, to one process.
pub fn kill(pid: u32, signal: u32) -> io::Result<()> {
    let (Ok(pid @ 1..), Ok(signal)) = (i32::try_from(pid), i32::try_from(signal)) else {
        return Err(io::Error::from_raw_os_error(libc::EINVAL));
    };
    // SAFETY: kill takes two integers and touches no memory.
    check(unsafe { libc::kill(pid, signal) }).map(drop)
}

/// A child that has ended. Its usage includes that of the children that it waited for.
pub struct Reaped {
    pub pid: u32,
    pub status: ExitStatus,
    pub cpu: Duration,
    pub peak_bytes: u64,
}

/// Takes any child that has ended, without waiting.
pub fn reap() -> Option<Reaped> {
    let mut status = 0;
    // SAFETY: the structure holds only integers, for which zero is a value.
    let mut usage: libc::rusage = unsafe { std::mem::zeroed() };
    // SAFETY: the kernel writes only to the two variables, which have the types that it expects.
    let pid = unsafe { libc::wait4(-1, &raw mut status, libc::WNOHANG, &raw mut usage) };
    let time = |time: libc::timeval| {
        Duration::from_secs(time.tv_sec as u64) + Duration::from_micros(time.tv_usec as u64)
    };
    (pid > 0).then(|| Reaped {
        pid: pid as u32,
        status: ExitStatus::from_raw(status),
        cpu: time(usage.ru_utime) + time(usage.ru_stime),
        peak_bytes: usage.ru_maxrss as u64 * 1024,
    })
}

/// Gives every signal its default action and unblocks it. Ignored and blocked signals would
/// otherwise survive `execve`.
pub fn reset_signals() -> io::Result<()> {
    // struct sigaction, all zeros: SIG_DFL, no flags, an empty mask. libc's wrapper refuses the
    // signals that it keeps for threads, and posix_spawn can leave just those ignored.
    let default = [0_u64; 4];
    for signal in (1..=64).filter(|signal| ![libc::SIGKILL, libc::SIGSTOP].contains(signal)) {
        // SAFETY: the kernel reads at most the 32 bytes given and, with a null third argument,
        // writes nothing. The default action runs none of our code.
        check(unsafe {
            libc::syscall(libc::SYS_rt_sigaction, signal, default.as_ptr(), 0_usize, 8_usize)
        })?;
    }
    Ok(SigSet::empty().thread_set_mask()?)
}

/// Closes every descriptor above 2 except `keep`, runs `rest`, and exits with the status it returns.
///
/// `rest` is a plain function so that it can own nothing that has been closed; `context` must hold
/// no descriptor but `keep`.
pub fn close_all_but<C: Copy>(
    keep: BorrowedFd<'_>,
    context: C,
    rest: fn(C, io::Result<()>) -> i32,
) -> ! {
    let close = |first: u32, last: u32| {
        // SAFETY: the values that own these descriptors live in our callers' frames. This function
        // neither returns nor unwinds, and nothing that is `Copy` can drop one, so none is closed twice.
        check(unsafe { libc::syscall(libc::SYS_close_range, first, last, 0) }).map(drop)
    };
    let keep = keep.as_raw_fd() as u32;
    let below = if keep > 3 { close(3, keep - 1) } else { Ok(()) };
    let closed = below.and_then(|()| close(keep.max(2) + 1, u32::MAX));
    let status = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| rest(context, closed)));
    exit_now(status.unwrap_or(1))
}
