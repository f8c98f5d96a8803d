//! Checks of a seccomp profile that do not need it compiled.

use anyhow::{Result, ensure};
use berth_config::Quoted;
use libseccomp::{ScmpArch, ScmpSyscall};
use oci_spec::runtime::{LinuxSeccomp, LinuxSeccompAction as Action, LinuxSyscall};

use super::new_syscalls;
use crate::validate::first_true;

/// The system calls that berth makes to run a hook, beyond those that runc makes.
#[rustfmt::skip]
const HOOK_SYSCALLS: [&str; 16] = [
    "brk", "dup2", "fcntl", "lseek", "memfd_create", "pidfd_open", "poll", "ppoll", "prctl", "read",
    "recvfrom", "rt_sigaction", "set_robust_list", "socketpair", "statx", "wait4",
];

/// The first feature of the profile that the native engine does not support. `has_start_hooks`
/// matters because `startContainer` hooks are started under the filter.
pub fn unsupported_feature(profile: &LinuxSeccomp, has_start_hooks: bool) -> Option<&'static str> {
    let mut actions = rules(profile).map(LinuxSyscall::action).chain([profile.default_action()]);
    let mut conditional = rules(profile).filter(|rule| has_conditions(rule));
    let is_new = |name: &String| new_syscalls::number(name, ScmpArch::Native).is_some();
    first_true([
        ("SCMP_ACT_NOTIFY in linux.seccomp", actions.any(|action| action == Action::ScmpActNotify)),
        (
            "seccomp conditions on a system call that is newer than its libseccomp",
            conditional.any(|rule| rule.names().iter().any(is_new)),
        ),
        (
            "startContainer hooks under a seccomp profile that denies the system calls which start them",
            has_start_hooks && !always_allows(profile, &HOOK_SYSCALLS),
        ),
    ])
}

/// Runs at every create, whereas a profile is compiled only at the first.
pub fn validate(profile: &LinuxSeccomp) -> Result<()> {
    for rule in rules(profile) {
        ensure!(rule.names().iter().all(|name| !name.is_empty()), "a system call's name is empty");
        // Profiles list the system calls of the newest kernels. An unknown name matters only if the
        // rule denies it.
        let denies = allows(profile.default_action()) && !allows(rule.action());
        for name in rule.names().iter().filter(|_| denies) {
            if ScmpSyscall::from_name(name).is_err()
                && new_syscalls::number(name, ScmpArch::Native).is_none()
            {
                log::warn!(
                    "seccomp: {} is not a known system call, and is not denied",
                    Quoted::new(name)
                );
            }
        }
    }
    Ok(())
}

/// Whether each of `syscalls` is allowed whatever its arguments.
pub fn always_allows(profile: &LinuxSeccomp, syscalls: &[&str]) -> bool {
    syscalls.iter().all(|syscall| {
        let mut matching =
            rules(profile).filter(|rule| rule.names().iter().any(|name| name == syscall));
        matching.clone().all(|rule| allows(rule.action()))
            && (allows(profile.default_action()) || matching.any(|rule| !has_conditions(rule)))
    })
}

fn rules(profile: &LinuxSeccomp) -> impl Iterator<Item = &LinuxSyscall> + Clone {
    profile.syscalls().iter().flatten()
}

fn has_conditions(rule: &LinuxSyscall) -> bool {
    rule.args().as_ref().is_some_and(|args| !args.is_empty())
}

fn allows(action: Action) -> bool {
    matches!(action, Action::ScmpActAllow | Action::ScmpActLog)
}
