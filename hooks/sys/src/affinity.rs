//! The CPU affinity of threads. libc's `cpu_set_t`, and the wrappers that use it, stop at 1,024 CPUs.

use std::io;

use berth_config::CpuSet;

use crate::errno::check;
use crate::files::{self, FileError};

const SET_ATTEMPTS: usize = 16;

/// The CPUs that are online.
pub fn online_cpus() -> Result<CpuSet, FileError> {
    files::parse("/sys/devices/system/cpu/online".as_ref())
}

/// Asks for thread `tid` to run on `cpus`; 0 is the caller. The kernel narrows the mask by the
/// thread's cpuset, remembers it for when that changes, and passes it on to children.
pub fn set(tid: u32, cpus: &CpuSet) -> io::Result<()> {
    let (mask, size) = (cpus.words().as_ptr(), size_of_val(cpus.words()));
    // SAFETY: the kernel reads at most `size` bytes, which is the slice's size.
    let call = || check(unsafe { libc::syscall(libc::SYS_sched_setaffinity, tid, size, mask) });
    // EINVAL is the answer for a mask with no CPU of the cpuset. Since Linux 6.2 it is also the
    // answer if the cpuset loses a CPU during the call, as when another container reserves one.
    for _ in 1..SET_ATTEMPTS {
        match call() {
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {}
            result => return result.map(drop),
        }
    }
    call().map(drop)
}

/// The CPUs that thread `tid` can run on; 0 is the caller.
pub fn get(tid: u32) -> io::Result<CpuSet> {
    let mut mask = vec![0_u64; CpuSet::LIMIT as usize / 64];
    let size = size_of_val(mask.as_slice());
    // SAFETY: the kernel writes at most `size` bytes, which is the vector's length.
    check(unsafe { libc::syscall(libc::SYS_sched_getaffinity, tid, size, mask.as_mut_ptr()) })?;
    Ok(CpuSet::from_words(mask))
}

/// [`set`] for every thread of a process, beginning with the main thread, from which threads
/// that start meanwhile inherit.
pub fn set_all(pid: u32, cpus: &CpuSet) -> io::Result<()> {
    set(pid, cpus)?;
    let threads = std::fs::read_dir(format!("/proc/{pid}/task"))?;
    let threads = threads.filter_map(|thread| thread.ok()?.file_name().to_str()?.parse().ok());
    threads.filter(|&tid| tid != pid).try_for_each(|tid| match set(tid, cpus) {
        Err(error) if error.raw_os_error() == Some(libc::ESRCH) => Ok(()),
        result => result,
    })
}

/// Sets a process's affinity to every CPU, which leaves it with all of its cpuset. Since Linux 6.2
/// it would otherwise keep the mask that an ancestor asked for, as with `taskset containerd`.
pub fn reset(pid: u32) -> io::Result<()> {
    set_all(pid, &CpuSet::every())
}

/// Fails unless thread `tid` can run on exactly the `reserved` CPUs.
pub fn expect(tid: u32, reserved: &CpuSet) -> io::Result<()> {
    match get(tid)? {
        got if got == *reserved => Ok(()),
        got => Err(io::Error::other(format!(
            "the process has CPUs {got}, not the reserved {reserved}"
        ))),
    }
}
