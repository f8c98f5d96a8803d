//! Attributes of the calling process: its scheduling, its seccomp filter, its keyring and its heap.

use std::ffi::CStr;
use std::io;

use crate::errno::check;

/// The kernel's `struct sched_attr`, in its first size.
#[repr(C)]
#[allow(missing_docs, reason = "sched_setattr(2) describes the fields")]
#[derive(Debug, Default)]
pub struct SchedAttr {
    /// 0 stands for this struct's 48 bytes.
    pub size: u32,
    pub policy: u32,
    pub flags: u64,
    pub nice: i32,
    pub priority: u32,
    pub runtime: u64,
    pub deadline: u64,
    pub period: u64,
}

/// sched_setattr(2) for the calling thread.
pub fn set_sched_attr(schedule: SchedAttr) -> io::Result<()> {
    let mut schedule = SchedAttr { size: size_of::<SchedAttr>() as u32, ..schedule };
    // SAFETY: the kernel reads `size` bytes, the struct's own size, and writes only that field.
    check(unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw mut schedule, 0) }).map(drop)
}

/// Lets this process and its descendants share a physical core only with each other.
pub fn enable_core_scheduling() -> io::Result<()> {
    let (create, scope) = (libc::PR_SCHED_CORE_CREATE, libc::PR_SCHED_CORE_SCOPE_THREAD_GROUP);
    // SAFETY: this operation takes integers only.
    let result = unsafe {
        libc::prctl(libc::PR_SCHED_CORE, create as usize, 0_usize, scope as usize, 0_usize)
    };
    check(result).map(drop)
}

/// Installs a seccomp filter, given as the bytes of its `sock_filter` instructions.
pub fn load_seccomp(program: &[u8], flags: u32) -> io::Result<()> {
    let count = u16::try_from(program.len() / size_of::<libc::sock_filter>());
    let len = count.map_err(|_| io::Error::from_raw_os_error(libc::EINVAL))?;
    let program = libc::sock_fprog { len, filter: program.as_ptr().cast_mut().cast() };
    // SAFETY: the kernel only copies `len` instructions, which lie within the slice, and needs no
    // alignment to do so.
    let result = unsafe {
        libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const program)
    };
    check(result).map(drop)
}

/// Joins or creates the session keyring `name` and, if given, sets its permissions.
pub fn join_keyring(name: &CStr, permissions: Option<u32>) -> io::Result<()> {
    // SAFETY: the kernel reads the name up to its terminator.
    let ring = check(unsafe {
        libc::syscall(libc::SYS_keyctl, libc::KEYCTL_JOIN_SESSION_KEYRING, name.as_ptr())
    })?;
    if let Some(permissions) = permissions {
        // SAFETY: this operation takes integers only.
        check(unsafe { libc::syscall(libc::SYS_keyctl, libc::KEYCTL_SETPERM, ring, permissions) })?;
    }
    Ok(())
}

/// Has all threads share one heap. glibc would otherwise map 64 MiB for each, and keep their pages.
pub fn use_one_heap() {
    // SAFETY: this sets a tunable of the allocator, and takes no pointer.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1)
    };
}
