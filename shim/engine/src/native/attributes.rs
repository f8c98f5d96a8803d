//! The process attributes in a spec other than credentials: rlimits, scheduling, personality,
//! memory policy and umask.

use anyhow::{Context, Result};
use berth_config::CpuSet;
use berth_sys::attributes::SchedAttr;
use libcontainer::config::PersonalityDomain;
use libcontainer::syscall::Syscall;
use libcontainer::syscall::syscall::create_syscall;
use oci_spec::runtime::{
    IOPriorityClass, Linux, LinuxMemoryPolicy, LinuxPersonalityDomain, LinuxSchedulerFlag,
    LinuxSchedulerPolicy, MemoryPolicyFlagType, MemoryPolicyModeType, PosixRlimitType, Process,
    Scheduler,
};
use rustix::fs::Mode;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit, umask};

use super::role::Role;

/// Sets everything but the resource limits.
pub fn apply(process: &Process, linux: &Linux, role: Role) -> Result<()> {
    let syscall = create_syscall();
    // An exec without a umask keeps the shim's, as in runc's `linuxSetnsInit.Init`. Init defaults
    // to 022 (`finalizeRootfs`).
    if let Some(mask) = process.user().umask().or((role == Role::Init).then_some(0o022)) {
        umask(Mode::from_bits_truncate(mask));
    }
    if let Some(scheduler) = process.scheduler() {
        berth_sys::attributes::set_sched_attr(sched_attr(scheduler))
            .context("set process.scheduler")?;
    }
    if let Some(priority) = process.io_priority() {
        let class = match priority.class() {
            IOPriorityClass::IoprioClassRt => 1,
            IOPriorityClass::IoprioClassBe => 2,
            IOPriorityClass::IoprioClassIdle => 3,
        };
        syscall.set_io_priority(class, priority.priority()).context("set process.ioPriority")?;
    }
    if let Some(personality) = linux.personality() {
        let domain = match personality.domain() {
            LinuxPersonalityDomain::PerLinux => PersonalityDomain::Linux,
            LinuxPersonalityDomain::PerLinux32 => PersonalityDomain::Linux32,
        };
        syscall.personality(domain).context("set linux.personality")?;
    }
    let mut policy = linux.memory_policy().iter();
    policy.try_for_each(|it| set_memory_policy(it, &*syscall)).context("set linux.memoryPolicy")
}

/// The numbers are those of set_mempolicy(2). The kernel refuses invalid combinations.
fn set_memory_policy(policy: &LinuxMemoryPolicy, syscall: &dyn Syscall) -> Result<()> {
    let mode = match policy.mode() {
        MemoryPolicyModeType::MpolDefault => 0,
        MemoryPolicyModeType::MpolPreferred => 1,
        MemoryPolicyModeType::MpolBind => 2,
        MemoryPolicyModeType::MpolInterleave => 3,
        MemoryPolicyModeType::MpolLocal => 4,
        MemoryPolicyModeType::MpolPreferredMany => 5,
        MemoryPolicyModeType::MpolWeightedInterleave => 6,
    };
    let flags = policy.flags().iter().flatten().map(|flag| match flag {
        MemoryPolicyFlagType::MpolFNumaBalancing => 1 << 13,
        MemoryPolicyFlagType::MpolFRelativeNodes => 1 << 14,
        MemoryPolicyFlagType::MpolFStaticNodes => 1 << 15,
    });
    let nodes: CpuSet = policy.nodes().as_deref().unwrap_or_default().parse()?;
    // The kernel reads `maxnode - 1` bits (`get_nodes` in mm/mempolicy.c).
    let bits = nodes.words().len() as u64 * 64 + 1;
    Ok(syscall.set_mempolicy(flags.fold(mode, |all, bit| all | bit), nodes.words(), bits)?)
}

/// Raising a hard limit needs CAP_SYS_RESOURCE on the host (setrlimit(2)), so it is done early.
/// Lowering is left to [`set_rlimits`], so that it cannot make the container's setup fail.
pub fn raise_hard_limits(process: &Process) -> Result<()> {
    for limit in process.rlimits().iter().flatten() {
        let (resource, kind) = (resource(limit.typ()), limit.typ());
        let current = getrlimit(resource);
        if current.maximum.is_some_and(|maximum| maximum < limit.hard()) {
            setrlimit(resource, Rlimit { maximum: Some(limit.hard()), ..current })
                .with_context(|| format!("raise {kind} to {}", limit.hard()))?;
        }
    }
    Ok(())
}

/// Sets the rlimits that `wanted` selects. If a resource is listed twice, only the last entry is
/// applied, since an earlier, lower hard limit could make it fail.
pub fn set_rlimits(process: &Process, wanted: fn(PosixRlimitType) -> bool) -> Result<()> {
    let limits = process.rlimits().as_deref().unwrap_or_default();
    let is_last =
        |index: usize| limits[index + 1..].iter().all(|later| later.typ() != limits[index].typ());
    let last = (0..limits.len()).filter(|&index| is_last(index)).map(|index| &limits[index]);
    last.filter(|limit| wanted(limit.typ())).try_for_each(|limit| {
        let (soft, hard) = (limit.soft(), limit.hard());
        setrlimit(resource(limit.typ()), Rlimit { current: Some(soft), maximum: Some(hard) })
            .with_context(|| format!("set {} to {soft}:{hard}", limit.typ()))
    })
}

fn resource(kind: PosixRlimitType) -> Resource {
    match kind {
        PosixRlimitType::RlimitCpu => Resource::Cpu,
        PosixRlimitType::RlimitFsize => Resource::Fsize,
        PosixRlimitType::RlimitData => Resource::Data,
        PosixRlimitType::RlimitStack => Resource::Stack,
        PosixRlimitType::RlimitCore => Resource::Core,
        PosixRlimitType::RlimitRss => Resource::Rss,
        PosixRlimitType::RlimitNproc => Resource::Nproc,
        PosixRlimitType::RlimitNofile => Resource::Nofile,
        PosixRlimitType::RlimitMemlock => Resource::Memlock,
        PosixRlimitType::RlimitAs => Resource::As,
        PosixRlimitType::RlimitLocks => Resource::Locks,
        PosixRlimitType::RlimitSigpending => Resource::Sigpending,
        PosixRlimitType::RlimitMsgqueue => Resource::Msgqueue,
        PosixRlimitType::RlimitNice => Resource::Nice,
        PosixRlimitType::RlimitRtprio => Resource::Rtprio,
        PosixRlimitType::RlimitRttime => Resource::Rttime,
    }
}

/// The numbers are those of sched_setattr(2).
fn sched_attr(scheduler: &Scheduler) -> SchedAttr {
    let flag = |flag: &LinuxSchedulerFlag| match flag {
        LinuxSchedulerFlag::SchedResetOnFork => 0x01,
        LinuxSchedulerFlag::SchedFlagReclaim => 0x02,
        LinuxSchedulerFlag::SchedFlagDLOverrun => 0x04,
        LinuxSchedulerFlag::SchedFlagKeepPolicy => 0x08,
        LinuxSchedulerFlag::SchedFlagKeepParams => 0x10,
        LinuxSchedulerFlag::SchedFlagUtilClampMin => 0x20,
        LinuxSchedulerFlag::SchedFlagUtilClampMax => 0x40,
    };
    SchedAttr {
        policy: match scheduler.policy() {
            LinuxSchedulerPolicy::SchedOther => 0,
            LinuxSchedulerPolicy::SchedFifo => 1,
            LinuxSchedulerPolicy::SchedRr => 2,
            LinuxSchedulerPolicy::SchedBatch => 3,
            LinuxSchedulerPolicy::SchedIso => 4,
            LinuxSchedulerPolicy::SchedIdle => 5,
            LinuxSchedulerPolicy::SchedDeadline => 6,
        },
        flags: scheduler.flags().iter().flatten().map(flag).fold(0, |all, bit| all | bit),
        nice: scheduler.nice().unwrap_or(0),
        priority: scheduler.priority().unwrap_or(0) as u32,
        runtime: scheduler.runtime().unwrap_or(0),
        deadline: scheduler.deadline().unwrap_or(0),
        period: scheduler.period().unwrap_or(0),
        ..SchedAttr::default()
    }
}
