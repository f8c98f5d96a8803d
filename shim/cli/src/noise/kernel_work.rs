//! The interrupts and softirqs that a CPU handled, and the remedy for each source.

use std::cmp::Reverse;

use berth_sys::interrupts::Source;
use serde::Serialize;

use crate::inventory::Container;

const QUIET: &str = "use berth.isolation=quiet";

#[derive(Clone, Serialize)]
pub struct Interrupt {
    /// Its number, or a label such as `LOC`.
    pub source: String,
    pub name: String,
    pub count: u64,
    /// Whether it is a device's, with an affinity that can be written.
    pub movable: bool,
    pub remedy: &'static str,
}

#[derive(Clone, Serialize)]
pub struct Softirq {
    pub name: String,
    pub count: u64,
    pub remedy: &'static str,
}

/// The most frequent first.
pub fn interrupts(readings: &[Vec<Source>; 2], cpu: u32, owner: &Container) -> Vec<Interrupt> {
    let describe = |(source, count): (&Source, u64)| {
        let movable = source.irq().is_some_and(|irq| irq.is_movable());
        let remedy = match (source.irq(), &*source.label) {
            (Some(_), _) if movable && owner.claim.terms.quiet => "run berth doctor",
            (Some(_), _) if source.name.contains("timer") && !movable => "boot with nohz_full",
            (Some(_), _) if movable => QUIET,
            (Some(_), _) => {
                "boot with isolcpus=managed_irq; I/O that this CPU submits still completes on it"
            }
            (_, "LOC" | "HVS") => "boot with nohz_full, and run one thread on this CPU",
            (_, "RES" | "CAL" | "IPI0" | "IPI1") => {
                "other CPUs send these, mostly to wake a thread here"
            }
            (_, "TLB") => "the application's other threads cause these when they unmap memory",
            _ => "none",
        };
        Interrupt {
            source: source.label.clone(),
            name: source.name.clone(),
            count,
            movable,
            remedy,
        }
    };
    differences(readings, cpu).into_iter().map(describe).collect()
}

pub fn softirqs(readings: &[Vec<Source>; 2], cpu: u32, owner: &Container) -> Vec<Softirq> {
    let describe = |(source, count): (&Source, u64)| {
        let remedy = match &*source.label {
            "RCU" => "boot with rcu_nocbs",
            "TIMER" | "HRTIMER" => "boot with nohz_full",
            "SCHED" => "use berth.balance=off",
            _ if owner.claim.terms.quiet => "these follow the application's own I/O",
            _ => QUIET,
        };
        Softirq { name: source.label.clone(), count, remedy }
    };
    differences(readings, cpu).into_iter().map(describe).collect()
}

fn differences([before, after]: &[Vec<Source>; 2], cpu: u32) -> Vec<(&Source, u64)> {
    let since = |now: &Source| {
        let then =
            before.iter().find(|it| it.label == now.label).and_then(|it| it.counts.get(&cpu));
        // The kernel's counters have 32 bits.
        Some(now.counts.get(&cpu)?.wrapping_sub(*then.unwrap_or(&0)) & u64::from(u32::MAX))
    };
    let mut rows = Vec::from_iter(
        after.iter().filter_map(|it| Some((it, since(it).filter(|&count| count > 0)?))),
    );
    rows.sort_by_key(|&(_, count)| Reverse(count));
    rows
}
