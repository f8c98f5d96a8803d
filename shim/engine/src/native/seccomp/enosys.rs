//! Returning `ENOSYS` for system calls that are newer than a profile, as runc's
//! `generateEnosysStub` does.
//!
//! A libc falls back to an older system call only on `ENOSYS`. If the default action applied to
//! calls that the profile's authors could not have known, programs would break when their libc is
//! upgraded.

use libseccomp::{ScmpArch, ScmpSyscall};

use super::arch::audit_arch;
use super::bpf::{ARCHITECTURE, Instruction, JUMP_IF_ABOVE, JUMP_IF_EQUAL, LOAD, NUMBER, RETURN};
use super::new_syscalls;

/// Instructions to put before a filter. For each architecture they return `ENOSYS` for numbers
/// above the highest among `names`, and otherwise fall through to the filter.
pub fn preamble(architectures: &[ScmpArch], names: &[&str]) -> Vec<Instruction> {
    let mut program = Vec::new();
    for &architecture in architectures {
        let numbers = names.iter().filter_map(|name| {
            let known = ScmpSyscall::from_name_by_arch(name, architecture).ok();
            let from_table =
                || new_syscalls::number(name, architecture).map(|number| number as i32);
            known.map(ScmpSyscall::as_raw_syscall).or_else(from_table)
        });
        let (Some(highest @ 1..), Some((value, last))) = (numbers.max(), audit_arch(architecture))
        else {
            continue;
        };
        program.extend([
            Instruction::new(LOAD, ARCHITECTURE),
            Instruction::branch(JUMP_IF_EQUAL, value, 0, 4),
            Instruction::new(LOAD, NUMBER),
            Instruction::branch(JUMP_IF_ABOVE, last, 2, 0),
            Instruction::branch(JUMP_IF_ABOVE, highest as u32, 0, 1),
            Instruction::new(RETURN, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32),
        ]);
    }
    program
}
