//! Architectures as a seccomp filter sees them in `struct seccomp_data`.

use libseccomp::ScmpArch;
use oci_spec::runtime::Arch;

/// `__X32_SYSCALL_BIT`. x32 has the same `arch` value as x86-64, and sets this bit in its system
/// call numbers (seccomp(2)).
pub const X32_BIT: u32 = 0x4000_0000;

/// The `AUDIT_ARCH_*` value of an architecture, and the highest system call number that can belong
/// to it.
pub fn audit_arch(architecture: ScmpArch) -> Option<(u32, u32)> {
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
