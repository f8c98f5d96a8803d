//! Rules for system calls that are newer than the libseccomp that berth is linked with.

use libseccomp::{ScmpAction, ScmpArch, ScmpSyscall};

use super::arch::{X32_BIT, audit_arch};
use super::bpf::{ARCHITECTURE, Instruction, JUMP_IF_EQUAL, LOAD, NUMBER, RETURN};

/// Since Linux 5.1 a new call has one number on all the architectures that [`audit_arch`] knows. These
/// are the calls since libseccomp 2.5.0, in order.
const FIRST_NUMBER: u32 = 440;
#[rustfmt::skip]
const NAMES: [&str; 31] = [
    "process_madvise", "epoll_pwait2", "mount_setattr", "quotactl_fd", "landlock_create_ruleset",
    "landlock_add_rule", "landlock_restrict_self", "memfd_secret", "process_mrelease",
    "futex_waitv", "set_mempolicy_home_node", "cachestat", "fchmodat2", "map_shadow_stack",
    "futex_wake", "futex_wait", "futex_requeue", "statmount", "listmount", "lsm_get_self_attr",
    "lsm_set_self_attr", "lsm_list_modules", "mseal", "setxattrat", "getxattrat", "listxattrat",
    "removexattrat", "open_tree_attr", "file_getattr", "file_setattr", "listns",
];

/// The number of a system call that is in the table and unknown to libseccomp.
pub fn number(name: &str, architecture: ScmpArch) -> Option<u32> {
    let index = NAMES.iter().position(|known| *known == name)?;
    let abi_bit = if architecture == ScmpArch::X32 { X32_BIT } else { 0 };
    ScmpSyscall::from_name(name).is_err().then_some((FIRST_NUMBER + index as u32) | abi_bit)
}

/// Instructions to put before a filter. As in libseccomp, the first rule for a call wins.
pub fn preamble(architectures: &[ScmpArch], rules: &[(&str, ScmpAction)]) -> Vec<Instruction> {
    let mut program = Vec::new();
    for &architecture in architectures {
        for &(name, action) in rules {
            let Some(((value, _), number)) =
                audit_arch(architecture).zip(number(name, architecture))
            else {
                continue;
            };
            program.extend([
                Instruction::new(LOAD, ARCHITECTURE),
                Instruction::branch(JUMP_IF_EQUAL, value, 0, 3),
                Instruction::new(LOAD, NUMBER),
                Instruction::branch(JUMP_IF_EQUAL, number, 0, 1),
                Instruction::new(RETURN, return_value(action)),
            ]);
        }
    }
    program
}

fn return_value(action: ScmpAction) -> u32 {
    match action {
        ScmpAction::Allow => libc::SECCOMP_RET_ALLOW,
        ScmpAction::Log => libc::SECCOMP_RET_LOG,
        ScmpAction::Trace(message) => libc::SECCOMP_RET_TRACE | u32::from(message),
        ScmpAction::Errno(errno) => libc::SECCOMP_RET_ERRNO | errno as u32,
        ScmpAction::Trap => libc::SECCOMP_RET_TRAP,
        ScmpAction::KillThread => libc::SECCOMP_RET_KILL_THREAD,
        _ => libc::SECCOMP_RET_KILL_PROCESS,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_agrees_with_libseccomp_and_libc() {
        let numbered = Vec::from_iter(NAMES.into_iter().zip(FIRST_NUMBER as i32..));
        for &(name, number) in &numbered {
            let known = ScmpSyscall::from_name(name).map(ScmpSyscall::as_raw_syscall);
            assert_eq!(known.unwrap_or(number), number, "{name}");
        }
        assert!(numbered.contains(&("mseal", libc::SYS_mseal as i32)));
    }
}
