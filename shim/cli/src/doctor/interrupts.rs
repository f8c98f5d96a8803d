//! Finds the devices' interrupts that reach reserved CPUs, and the host's values that have drifted.

use anyhow::Result;
use berth_config::CpuSet;
use berth_ledger::Snapshot;
use berth_sys::interrupts::Source;

use super::finding::{Check, Finding, key_of};
use crate::host::process::Process;
use crate::inventory::Container;
use crate::noise::CpuReport;
use crate::output::text::short_list;

const CHECK: Check = Check("interrupts");
/// Without host isolation, an interrupt is worth a warning from this many a second.
const MIN_RATE: f64 = 1000.0;

pub fn check(
    snapshot: &Snapshot<'_>,
    owners: &[&Container],
    others: &[Process],
    noise: &[CpuReport],
) -> Result<Vec<Finding>> {
    let sources = Source::hardware()?;
    let mut findings =
        Vec::from_iter(owners.iter().filter_map(|owner| movable(owner, &sources, noise)));
    let wrong = snapshot.wrong_host_values()?;
    if !wrong.is_empty() {
        let fix = "run berth doctor --repair; if this recurs, find what else writes it";
        findings.push(CHECK.warn(short_list(wrong.clone()), fix).with_keys(wrong));
    }
    let quiet: CpuSet =
        owners.iter().filter(|it| it.claim.terms.quiet).map(|it| &it.claim.placement.cpus).sum();
    if !quiet.is_empty() {
        let has_no_socket = |it: &&Process| {
            it.name == "irqbalance"
                && !std::fs::exists(format!("/run/irqbalance/irqbalance{}.sock", it.pid))
                    .unwrap_or(false)
        };
        findings.extend(others.iter().filter(has_no_socket).map(|it| {
            let message = format!("irqbalance ({}) has no socket in /run/irqbalance, so it keeps moving interrupts to CPUs {quiet}", it.pid);
            CHECK.warn(message, format!("create that directory and restart it, or give it IRQBALANCE_BANNED_CPULIST={quiet}"))
        }));
        findings.push(CHECK.ok(format!("no movable interrupt can reach CPUs {quiet}")));
    }
    Ok(findings)
}

/// The interrupts that are sent to any of `cpus`, and can be moved or cannot.
pub fn sent_to(sources: &[Source], cpus: &CpuSet, are_movable: bool) -> Vec<String> {
    let is_sent = |source: &&Source| {
        source.irq().is_some_and(|irq| {
            irq.is_movable() == are_movable && irq.target().is_some_and(|it| it.intersects(cpus))
        })
    };
    sources.iter().filter(is_sent).map(|it| format!("{} ({})", it.label, it.name)).collect()
}

fn movable(owner: &Container, sources: &[Source], noise: &[CpuReport]) -> Option<Finding> {
    let (cpus, terms) = (&owner.claim.placement.cpus, &owner.claim.terms);
    let frequent = |report: &CpuReport| {
        let frequent = report
            .interrupts
            .iter()
            .filter(|it| it.movable && it.count as f64 >= MIN_RATE * report.seconds);
        Vec::from_iter(frequent.map(|it| format!("{} ({})", it.source, it.name)))
    };
    let names = match terms.partition {
        true => sent_to(sources, cpus, true),
        false => noise.iter().filter(|it| cpus.contains(it.cpu)).flat_map(frequent).collect(),
    };
    let fix = match terms.quiet {
        true => {
            "run berth doctor --repair; if they stay, the kernel manages them: boot with isolcpus=managed_irq"
        }
        false => "use berth.isolation=quiet",
    };
    let message = |names| {
        format!("interrupts are sent to CPUs {cpus} of {}: {}", owner.title(), short_list(names))
    };
    (!names.is_empty()).then(|| CHECK.warn(message(names), fix).with_keys([key_of(&owner.claim)]))
}
