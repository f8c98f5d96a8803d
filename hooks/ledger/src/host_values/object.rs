//! What has a value on the host.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::claim::Claim;

/// In the order in which they are written. The value is a list of CPUs, except for a latency.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Object {
    /// The CPUs that the irqbalance with this pid leaves alone.
    Irqbalance(u32),
    /// The affinity that a new interrupt gets.
    DefaultAffinity,
    Interrupt(u32),
    /// The CPUs of the unbound workqueues.
    Workqueues,
    KernelThread {
        pid: u32,
        start_time: u64,
    },
    /// A CPU's `pm_qos_resume_latency_us`.
    WakeLatency(u32),
}

impl Object {
    /// Whether `claim` must fail if this cannot be set. A host has many of the other kinds, and they
    /// come and go.
    pub fn is_essential_to(&self, claim: &Claim) -> bool {
        match self {
            Self::DefaultAffinity | Self::Workqueues => claim.terms.quiet,
            Self::WakeLatency(cpu) => {
                claim.terms.wake_latency.is_some() && claim.own_cpus().contains(*cpu)
            }
            Self::Irqbalance(_) | Self::Interrupt(_) | Self::KernelThread { .. } => false,
        }
    }

    pub fn comes_and_goes(&self) -> bool {
        matches!(self, Self::Irqbalance(_) | Self::Interrupt(_) | Self::KernelThread { .. })
    }
}

impl fmt::Display for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Irqbalance(pid) => write!(f, "the ban of irqbalance {pid}"),
            Self::DefaultAffinity => f.write_str("the default affinity of interrupts"),
            Self::Interrupt(number) => write!(f, "the affinity of interrupt {number}"),
            Self::Workqueues => f.write_str("the affinity of the unbound workqueues"),
            Self::KernelThread { pid, .. } => write!(f, "the affinity of kernel thread {pid}"),
            Self::WakeLatency(cpu) => write!(f, "the wake-up latency of CPU {cpu}"),
        }
    }
}
