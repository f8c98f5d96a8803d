//! Loading the eBPF program that replaces the devices controller on cgroup v2.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use crate::errno::check;

const PROG_LOAD: i32 = 5;
const PROG_ATTACH: i32 = 8;
const PROG_TYPE_CGROUP_DEVICE: u32 = 15;
const ATTACH_CGROUP_DEVICE: u32 = 6;
/// Programs of ancestors and descendants run as well, and each of them can deny.
const ALLOW_MULTI: u32 = 2;

/// The kernel's `struct bpf_insn`.
#[repr(C)]
#[allow(missing_docs, reason = "Documentation/bpf/standardization/instruction-set.rst has them")]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Instruction {
    pub opcode: u8,
    pub registers: u8,
    pub offset: i16,
    pub immediate: i32,
}

/// The leading fields of `union bpf_attr` for `PROG_LOAD`; the kernel takes the rest as zero.
#[repr(C)]
struct Load {
    program_type: u32,
    instruction_count: u32,
    instructions: u64,
    license: u64,
}

/// Attaches `program` to `cgroup` for as long as the cgroup exists.
pub fn attach_device_filter(cgroup: BorrowedFd<'_>, program: &[Instruction]) -> io::Result<()> {
    let load = Load {
        program_type: PROG_TYPE_CGROUP_DEVICE,
        instruction_count: u32::try_from(program.len()).map_err(io::Error::other)?,
        instructions: program.as_ptr() as u64,
        license: c"Apache-2.0".as_ptr() as u64,
    };
    // SAFETY: the kernel reads `load`, the slice that it describes and a terminated string, all of
    // which outlive the call, and writes to none of them.
    let fd = check(unsafe {
        libc::syscall(libc::SYS_bpf, PROG_LOAD, &raw const load, size_of::<Load>())
    })?;
    // SAFETY: PROG_LOAD returned a new descriptor, which nothing else owns.
    let loaded = unsafe { OwnedFd::from_raw_fd(fd as i32) };
    let (target, source) = (cgroup.as_raw_fd() as u32, loaded.as_raw_fd() as u32);
    let attach = [target, source, ATTACH_CGROUP_DEVICE, ALLOW_MULTI];
    // SAFETY: the kernel reads exactly the array, which holds no pointer.
    let result =
        unsafe { libc::syscall(libc::SYS_bpf, PROG_ATTACH, attach.as_ptr(), size_of_val(&attach)) };
    check(result).map(drop)
}
