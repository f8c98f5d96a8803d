//! What can be told of a seccomp profile without compiling it.

use anyhow::{Result, ensure};
use berth_config::Quoted;
use libseccomp::{ScmpArch, ScmpSyscall};
use oci_spec::runtime::{LinuxSeccomp, LinuxSeccompAction as Action, LinuxSyscall};

use super::recent;
use crate::engine::validate::first;

/// What berth calls to run a hook, beyond what runc does.
#[rustfmt::skip]
const HOOK_CALLS: [&str; 16] = [
    "brk", "dup2", "fcntl", "lseek", "memfd_create", "pidfd_open", "poll", "ppoll", "prctl", "read",
    "recvfrom", "rt_sigaction", "set_robust_list", "socketpair", "statx", "wait4",
];

/// The first thing about the profile that the native engine would not honour. `startContainer` hooks
/// run under it.
pub fn lacks(profile: &LinuxSeccomp, has_start_hooks: bool) -> Option<&'static str> {
    let mut actions = rules(profile).map(LinuxSyscall::action).chain([profile.default_action()]);
    let mut conditional = rules(profile).filter(|rule| has_conditions(rule));
    let is_recent = |name: &String| recent::number(name, ScmpArch::Native).is_some();
    first([
        ("SCMP_ACT_NOTIFY in linux.seccomp", actions.any(|action| action == Action::ScmpActNotify)),
        (
            "seccomp conditions on a call that is newer than its libseccomp",
            conditional.any(|rule| rule.names().iter().any(is_recent)),
        ),
        (
            "startContainer hooks under a seccomp profile that denies the calls which start them",
            has_start_hooks && !always_allows(profile, &HOOK_CALLS),
        ),
    ])
}

/// Runs at every create, whereas a profile is compiled only at the first.
pub fn validate(profile: &LinuxSeccomp) -> Result<()> {
    for rule in rules(profile) {
        ensure!(rule.names().iter().all(|name| !name.is_empty()), "a call's name is empty");
        // Profiles name the calls of the newest kernels. That matters only if one is to be denied.
        let denies = allows(profile.default_action()) && !allows(rule.action());
        for name in rule.names().iter().filter(|_| denies) {
            if ScmpSyscall::from_name(name).is_err()
                && recent::number(name, ScmpArch::Native).is_none()
            {
                log::warn!("seccomp: {} is not a known call, and is not denied", Quoted::new(name));
            }
        }
    }
    Ok(())
}

/// Whether each of `calls` is allowed whatever its arguments.
pub fn always_allows(profile: &LinuxSeccomp, calls: &[&str]) -> bool {
    calls.iter().all(|call| {
        let mut own = rules(profile).filter(|rule| rule.names().iter().any(|name| name == call));
        own.clone().all(|rule| allows(rule.action()))
            && (allows(profile.default_action()) || own.any(|rule| !has_conditions(rule)))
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
