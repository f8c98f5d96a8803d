//! Making, signalling and ending processes.
//!
//! A forked child may carry on in Rust only if no lock can be held by a thread that it lacks. So the
//! functions that fork refuse a process with a second thread. The server has threads while it uses a
//! disk, and its children only execute programs.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::time::Duration;

use berth_config::CpuSet;
use nix::sched::CloneFlags;
use nix::sys::signal::SigSet;
use rustix::process::Signal;

use crate::affinity;
use crate::errno::check;

/// As [`kill`] takes it.
pub const SIGKILL: u32 = libc::SIGKILL as u32;

/// Which of the two processes a fork has returned in.
#[derive(Debug)]
pub enum Fork {
    /// The caller.
    Parent {
        /// The new process's pid.
        child: u32,
    },
    /// The new process.
    Child,
}

impl From<i64> for Fork {
    fn from(pid: i64) -> Self {
        if pid == 0 { Self::Child } else { Self::Parent { child: pid as u32 } }
    }
}

/// Fails unless the caller's is the only thread. Only that thread could start another, so the answer
/// stays true. With this flag unshare(2) makes the check, and changes nothing.
fn ensure_single_thread() -> io::Result<()> {
    match nix::sched::unshare(CloneFlags::CLONE_VM) {
        Err(nix::Error::EINVAL) => Err(io::Error::other("the process has more than one thread")),
        result => Ok(result?),
    }
}

/// fork(2).
pub fn fork() -> io::Result<Fork> {
    ensure_single_thread()?;
    // SAFETY: the process has one thread, so the child's memory is in a consistent state.
    check(unsafe { libc::fork() }).map(Fork::from)
}

/// The namespaces that [`clone_child`] and [`clone_sibling`] can create.
pub const CLONED_NAMESPACES: CloneFlags = CloneFlags::CLONE_NEWPID
    .union(CloneFlags::CLONE_NEWNS)
    .union(CloneFlags::CLONE_NEWIPC)
    .union(CloneFlags::CLONE_NEWNET)
    .union(CloneFlags::CLONE_NEWUTS);

/// Forks a process in new `namespaces` and, if one is given, born inside that v2 cgroup.
pub fn clone_child(namespaces: CloneFlags, cgroup: Option<BorrowedFd<'_>>) -> io::Result<Fork> {
    clone3(namespaces - CloneFlags::CLONE_PARENT, libc::SIGCHLD, cgroup)
}

/// The same, but its parent is the caller's parent.
pub fn clone_sibling(namespaces: CloneFlags, cgroup: Option<BorrowedFd<'_>>) -> io::Result<Fork> {
    // With CLONE_PARENT the exit signal must be 0, and is taken from the caller.
    clone3(namespaces | CloneFlags::CLONE_PARENT, 0, cgroup)
}

fn clone3(flags: CloneFlags, exit_signal: i32, cgroup: Option<BorrowedFd<'_>>) -> io::Result<Fork> {
    const CLONE_INTO_CGROUP: u64 = 1 << 33;
    ensure_single_thread()?;
    // struct clone_args: the flags come first, the exit signal fifth and the cgroup last.
    let mut arguments = [0_u64; 11];
    arguments[0] = (flags & (CloneFlags::CLONE_PARENT | CLONED_NAMESPACES)).bits() as u64;
    arguments[4] = exit_signal as u64;
    if let Some(cgroup) = cgroup {
        arguments[0] |= CLONE_INTO_CGROUP;
        arguments[10] = cgroup.as_raw_fd() as u64;
    }
    // SAFETY: the kernel reads exactly the array. The flags share no memory or descriptor table, so
    // this is a fork of a process with one thread. It bypasses libc's fork handlers, which only
    // reset locks that are free and a thread id that matters only to mutexes with an owner.
    let pid =
        unsafe { libc::syscall(libc::SYS_clone3, arguments.as_ptr(), size_of_val(&arguments)) };
    check(pid).map(Fork::from)
}

/// Empties the environment, and overwrites the memory that `/proc/PID/environ` shows.
pub fn erase_environment() -> io::Result<()> {
    ensure_single_thread()?;
    for (name, _) in std::env::vars_os() {
        let name = CString::new(name.into_vec())?;
        // SAFETY: getenv reads the name up to its terminator, and no other thread changes the
        // environment.
        let value = unsafe { libc::getenv(name.as_ptr()) };
        if !value.is_null() {
            // SAFETY: `value` is the end of a terminated string `NAME=value`.
            let length = name.count_bytes() + 1 + unsafe { libc::strlen(value) };
            // SAFETY: berth never calls putenv, so that string lies on the stack where the kernel
            // put it, which is writable. Nothing holds a reference to it, for std returns copies.
            unsafe { value.wrapping_sub(name.count_bytes() + 1).write_bytes(0, length) };
        }
    }
    // SAFETY: no other thread reads the environment.
    check(unsafe { libc::clearenv() }).map(drop)
}

/// Has libc serve the next allocations from memory that it holds already, and give none back. It
/// would otherwise call `brk`, which a seccomp profile written for runc may forbid.
pub fn reserve_heap() {
    const BYTES: usize = 64 << 10;
    // SAFETY: mallopt takes two integers, and takes the allocator's lock itself.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_TRIM_THRESHOLD, i32::MAX)
    };
    drop(std::hint::black_box(Vec::<u8>::with_capacity(BYTES)));
}

/// Ends a forked child without running what its parent registered to run at exit.
pub fn exit_now(status: i32) -> ! {
    // SAFETY: _exit touches no memory and does not return.
    unsafe { libc::_exit(status) }
}

/// Has the program that `command` starts killed if the caller dies first.
pub fn set_parent_death_signal(command: &mut Command) {
    let set = || Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?);
    // SAFETY: between fork and exec, this makes one system call and neither allocates nor locks.
    unsafe { command.pre_exec(set) };
}

/// Sets the affinity of the program that `command` starts to every CPU. The caller keeps its own.
pub fn reset_affinity_on_exec(command: &mut Command) {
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
#[derive(Debug)]
#[non_exhaustive]
pub struct Reaped {
    /// Its pid, which the kernel may reuse from now on.
    pub pid: u32,
    /// Its exit code, or the signal that killed it.
    pub status: ExitStatus,
    /// User and system time together.
    pub cpu: Duration,
    /// Its largest resident set.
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

/// Keeps every descriptor above 2 from the programs that this process executes.
pub fn close_all_on_exec() -> io::Result<()> {
    // SAFETY: with this flag the call closes nothing, and it touches no memory.
    check(unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) })
        .map(drop)
}

/// Closes every descriptor above 2 except those in `keep`, which may be the same. Then runs `rest`,
/// and exits with the status it returns.
///
/// # Safety
///
/// `rest` must not use or drop a descriptor that was open before, other than those. It is a plain
/// function, so it can reach one only through `context` or a static.
pub unsafe fn close_all_but<C: Copy>(
    keep: [BorrowedFd<'_>; 2],
    context: C,
    rest: fn(C, io::Result<()>) -> i32,
) -> ! {
    let close = |first: u32, last: u32| {
        ensure_single_thread()?;
        // SAFETY: the values that own these descriptors live in our callers' frames, for there is no
        // other thread. This function neither returns nor unwinds, and `rest` leaves them alone.
        check(unsafe { libc::syscall(libc::SYS_close_range, first, last, 0) }).map(drop)
    };
    let [a, b] = keep.map(|fd| (fd.as_raw_fd() as u32).max(2));
    let (low, high) = (a.min(b), a.max(b));
    let gaps = [(3, low - 1), (low + 1, high - 1), (high + 1, u32::MAX)].into_iter();
    let closed =
        gaps.filter(|(first, last)| first <= last).try_for_each(|(first, last)| close(first, last));
    let status = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| rest(context, closed)));
    exit_now(status.unwrap_or(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_with_threads_is_not_forked() {
        let attempts = || {
            [
                fork().err(),
                clone_sibling(CloneFlags::empty(), None).err(),
                erase_environment().err(),
            ]
        };
        for error in std::thread::spawn(attempts).join().unwrap() {
            assert_eq!(error.unwrap().to_string(), "the process has more than one thread");
        }
    }
}
