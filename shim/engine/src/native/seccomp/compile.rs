//! Compiling a seccomp profile to a BPF program with libseccomp.

use std::io::{Read, Seek};

use anyhow::{Context, Result, bail, ensure};
use berth_sys::files;
use libseccomp::{
    ScmpAction, ScmpArch, ScmpArgCompare, ScmpCompareOp, ScmpFilterContext, ScmpSyscall,
};
use oci_spec::runtime::{LinuxSeccomp, LinuxSeccompAction, LinuxSeccompArg, LinuxSeccompOperator};

use super::bpf::{self, Instruction};
use super::{enosys, new_syscalls};

/// The value of `SCMP_FLTATR_CTL_OPTIMIZE` that sorts system calls into a binary tree
/// (seccomp_attr_set(3)).
const BINARY_TREE: u32 = 2;

pub fn compile(profile: &LinuxSeccomp) -> Result<Vec<Instruction>> {
    let default = action(profile.default_action(), profile.default_errno_ret())?;
    let mut filter = ScmpFilterContext::new(default)?;
    filter.set_ctl_optimize(BINARY_TREE)?;
    let mut architectures = vec![ScmpArch::native()];
    for name in profile.architectures().iter().flatten().map(ToString::to_string) {
        // libseccomp knows the architectures that this host can run, so one that it does not know
        // can be skipped.
        let known =
            name.parse().ok().filter(|&it| ScmpSyscall::from_name_by_arch("read", it).is_ok());
        let Some(architecture) = known else { continue };
        if !filter.is_arch_present(architecture)? {
            filter.add_arch(architecture).with_context(|| format!("architecture {name}"))?;
            architectures.push(architecture);
        }
    }

    let mut unknown_to_libseccomp = Vec::new();
    for rule in profile.syscalls().iter().flatten() {
        let action = action(rule.action(), rule.errno_ret())?;
        let alternatives = conditions(rule.args().as_deref().unwrap_or_default())?;
        for name in rule.names().iter().filter(|_| action != default) {
            let Ok(syscall) = ScmpSyscall::from_name(name) else {
                unknown_to_libseccomp
                    .extend(alternatives.concat().is_empty().then_some((name.as_str(), action)));
                continue;
            };
            for conditions in &alternatives {
                filter
                    .add_rule_conditional(action, syscall, conditions)
                    .with_context(|| format!("rule for {name:?}"))?;
            }
        }
    }

    let mut program = new_syscalls::preamble(&architectures, &unknown_to_libseccomp);
    if !is_permissive(default) && default != ScmpAction::Errno(libc::ENOSYS) {
        let names = profile.syscalls().iter().flatten().flat_map(|rule| rule.names());
        program
            .extend(enosys::preamble(&architectures, &Vec::from_iter(names.map(String::as_str))));
    }
    let mut exported = files::memfd()?;
    filter.export_bpf(&exported)?;
    exported.rewind()?;
    let mut bytes = Vec::new();
    exported.read_to_end(&mut bytes)?;
    program.extend(bpf::decode(&bytes));
    Ok(program)
}

fn is_permissive(action: ScmpAction) -> bool {
    matches!(action, ScmpAction::Allow | ScmpAction::Log | ScmpAction::Trace(_))
}

fn action(action: LinuxSeccompAction, errno: Option<u32>) -> Result<ScmpAction> {
    let errno = u16::try_from(errno.unwrap_or(libc::EPERM as u32)).context("errnoRet")?;
    Ok(match action {
        LinuxSeccompAction::ScmpActKill | LinuxSeccompAction::ScmpActKillThread => {
            ScmpAction::KillThread
        }
        LinuxSeccompAction::ScmpActKillProcess => ScmpAction::KillProcess,
        LinuxSeccompAction::ScmpActTrap => ScmpAction::Trap,
        LinuxSeccompAction::ScmpActErrno => ScmpAction::Errno(errno.into()),
        LinuxSeccompAction::ScmpActTrace => ScmpAction::Trace(errno),
        LinuxSeccompAction::ScmpActLog => ScmpAction::Log,
        LinuxSeccompAction::ScmpActAllow => ScmpAction::Allow,
        LinuxSeccompAction::ScmpActNotify => bail!("SCMP_ACT_NOTIFY has no listener"),
    })
}

/// The conditions of each libseccomp rule that `args` stands for. All of them must hold, unless two
/// are about the same argument: then any one is enough, as in runc's `matchCall`.
fn conditions(args: &[LinuxSeccompArg]) -> Result<Vec<Vec<ScmpArgCompare>>> {
    let compare = |arg: &LinuxSeccompArg| {
        ensure!(arg.index() < 6, "a system call has no argument {}", arg.index());
        let (operator, operand) = match arg.op() {
            LinuxSeccompOperator::ScmpCmpNe => (ScmpCompareOp::NotEqual, arg.value()),
            LinuxSeccompOperator::ScmpCmpLt => (ScmpCompareOp::Less, arg.value()),
            LinuxSeccompOperator::ScmpCmpLe => (ScmpCompareOp::LessOrEqual, arg.value()),
            LinuxSeccompOperator::ScmpCmpEq => (ScmpCompareOp::Equal, arg.value()),
            LinuxSeccompOperator::ScmpCmpGe => (ScmpCompareOp::GreaterEqual, arg.value()),
            LinuxSeccompOperator::ScmpCmpGt => (ScmpCompareOp::Greater, arg.value()),
            // `value` is the mask, and `valueTwo` is what the masked argument must equal.
            LinuxSeccompOperator::ScmpCmpMaskedEq => {
                (ScmpCompareOp::MaskedEqual(arg.value()), arg.value_two().unwrap_or(0))
            }
        };
        Ok(ScmpArgCompare::new(arg.index() as u32, operator, operand))
    };
    let all = args.iter().map(compare).collect::<Result<Vec<_>>>()?;
    let repeats =
        (1..args.len()).any(|at| args[..at].iter().any(|arg| arg.index() == args[at].index()));
    Ok(if repeats { all.into_iter().map(|one| vec![one]).collect() } else { vec![all] })
}
