//! Measuring what disturbs the reserved CPUs.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use berth_config::CpuSet;
use berth_sys::interrupts::Source;
use berth_sys::{affinity, files, online_cpus};
use serde::Serialize;

use super::intruder::{Context, Intruder};
use super::kernel_work::{self, Interrupt, Softirq};
use super::tasks;
use crate::host::cpu_counters::{self, Times};
use crate::host::process;
use crate::inventory::Container;

/// Shares are of the interval, from 0 to 1. `None` stands for what was not measured.
#[derive(Serialize)]
pub struct CpuReport {
    pub cpu: u32,
    pub owner: String,
    pub seconds: f64,
    pub intruders: Vec<Intruder>,
    pub interrupts: Vec<Interrupt>,
    pub softirqs: Vec<Softirq>,
    pub interrupt_share: Option<f64>,
    pub softirq_share: Option<f64>,
    pub steal_share: Option<f64>,
    /// The time for which the owner's threads waited for this CPU. Several can wait at once.
    pub waiting_share: Option<f64>,
    pub unseen: Vec<String>,
}

/// Takes `interval`, and first moves the calling thread off every reserved CPU.
pub fn measure(
    context: &Context<'_>,
    owners: &[&Container],
    interval: Duration,
) -> Result<Vec<CpuReport>> {
    let online = online_cpus()?;
    let reserved = Vec::from_iter(context.containers.iter().map(|it| it.claim.reserved_cpus()));
    let cpus = &owners.iter().map(|it| &it.claim.placement.cpus).sum::<CpuSet>() & &online;
    let has_left = affinity::set(0, &(&online - &reserved.iter().sum())).is_ok();

    let began = Instant::now();
    let (waits, times) = (waiting(owners), cpu_counters::times());
    let (hardware, software) = (Source::hardware()?, Source::software()?);
    let mut tasks = tasks::measure(&cpus, &online, interval);
    let (hardware, software) = ([hardware, Source::hardware()?], [software, Source::software()?]);
    let (seconds, times_now, waits_now) =
        (began.elapsed().as_secs_f64(), cpu_counters::times(), waiting(owners));

    // Without `CONFIG_IRQ_TIME_ACCOUNTING`, a tick almost never finds a CPU in an interrupt handler.
    let counts_interrupt_time = times_now.values().any(|it| it.interrupts > 0.0);
    tasks.unseen.extend((!counts_interrupt_time).then(|| {
        "the time in interrupt handlers: it counts for the task that they interrupt".to_owned()
    }));
    tasks.unseen.extend(
        (!has_left)
            .then(|| "the CPUs without this program on them: it can run on no others".to_owned()),
    );
    let report = |cpu| {
        let owner = owners.iter().find(|it| it.claim.placement.cpus.contains(cpu))?;
        let shares = tasks.shares.get(&cpu).into_iter().flatten();
        let mut intruders = Vec::from_iter(
            shares.filter_map(|(&pid, &share)| context.identify(pid, share.min(1.0), owner)),
        );
        intruders.sort_by(|a, b| b.share.total_cmp(&a.share));
        let share = |field: fn(&Times) -> f64| {
            Some(
                ((field(times_now.get(&cpu)?) - field(times.get(&cpu)?)) / seconds).clamp(0.0, 1.0),
            )
        };
        let waited = |(tid, (_, now)): (&u32, &(u32, Duration))| {
            now.saturating_sub(waits.get(tid).map_or(Duration::ZERO, |it| it.1))
        };
        let waited: Duration = waits_now.iter().filter(|(_, it)| it.0 == cpu).map(waited).sum();
        let mut unseen = tasks.unseen.clone();
        unseen.extend(
            waits_now
                .is_empty()
                .then(|| "the owner's waiting: no thread of it has a schedstat file".to_owned()),
        );
        Some(CpuReport {
            cpu,
            owner: owner.title(),
            seconds,
            intruders,
            interrupts: kernel_work::interrupts(&hardware, cpu, owner),
            softirqs: kernel_work::softirqs(&software, cpu, owner),
            interrupt_share: share(|it| it.interrupts).filter(|_| counts_interrupt_time),
            softirq_share: share(|it| it.softirqs),
            steal_share: share(|it| it.steal),
            waiting_share: (!waits_now.is_empty()).then(|| waited.as_secs_f64() / seconds),
            unseen,
        })
    };
    Ok(cpus.iter().filter_map(report).collect())
}

/// For each of the owners' threads, the CPU that it was last on and how long it has waited for any.
/// See Documentation/scheduler/sched-stats.rst.
fn waiting(owners: &[&Container]) -> BTreeMap<u32, (u32, Duration)> {
    let of_process = |pid| {
        process::thread_stats(pid).filter_map(move |(tid, stat)| {
            let text = files::read(Path::new(&format!("/proc/{pid}/task/{tid}/schedstat"))).ok()?;
            let waited = Duration::from_nanos(text.split(' ').nth(1)?.parse().ok()?);
            Some((tid, (stat.number(39)? as u32, waited)))
        })
    };
    owners
        .iter()
        .flat_map(|it| it.cpuset_cgroup().processes().unwrap_or_default())
        .flat_map(of_process)
        .collect()
}
