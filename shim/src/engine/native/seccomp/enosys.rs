//! Answering `ENOSYS` to system calls that are newer than a profile.
//!
//! A libc falls back to an older call only on `ENOSYS`. If a profile's default action met a call
//! that its authors could not have known, programs would break as their libc moved on.

use libseccomp::{ScmpArch, ScmpSyscall};
use oci_spec::runtime::Arch;

use super::bpf::{ARCHITECTURE, Instruction, JUMP_IF_ABOVE, JUMP_IF_EQUAL, LOAD, NUMBER, RETURN};
use super::recent;

/// x32 shares x86-64's architecture value, and marks its calls with this bit.
pub const X32_BIT: u32 = 0x4000_0000;

/// Instructions to put before a filter. For each architecture they return `ENOSYS` above the
/// highest call among `names`, and otherwise run on into the filter.
pub fn preamble(architectures: &[ScmpArch], names: &[&str]) -> Vec<Instruction> {
    let mut program = Vec::new();
    for &architecture in architectures {
        let numbers = names.iter().filter_map(|name| {
            let known = ScmpSyscall::from_name_by_arch(name, architecture).ok();
            let recent = || recent::number(name, architecture).map(|number| number as i32);
            known.map(ScmpSyscall::as_raw_syscall).or_else(recent)
        });
        let (Some(highest @ 1..), Some((value, last))) = (numbers.max(), audit(architecture))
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

/// The kernel's value for an architecture, and the last call number that can belong to it.
pub fn audit(architecture: ScmpArch) -> Option<(u32, u32)> {
    let value = match architecture {
        ScmpArch::X8664 => return Some((Arch::ScmpArchX86_64 as u32, X32_BIT - 1)),
        ScmpArch::X32 => Arch::ScmpArchX86_64,
        ScmpArch::X86 => Arch::ScmpArchX86,
        ScmpArch::Aarch64 => Arch::ScmpArchAarch64,
        ScmpArch::Arm => Arch::ScmpArchArm,
        ScmpArch::Ppc64 => Arch::ScmpArchPpc64,
        ScmpArch::Ppc64Le => Arch::ScmpArchPpc64le,
        ScmpArch::Riscv64 => Arch::ScmpArchRiscv64,
        ScmpArch::S390 => Arch::ScmpArchS390,
        ScmpArch::S390X => Arch::ScmpArchS390x,
        _ => return None,
    };
    Some((value as u32, u32::MAX))
}
