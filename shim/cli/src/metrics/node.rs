//! The metrics of the host as a whole, and of each reserved CPU.

use std::collections::BTreeMap;

use anyhow::Result;
use berth_config::settings::Settings;
use berth_ledger::{Snapshot, events};

use super::format::family;
use crate::container_metrics::MetricDescription;
use crate::cores::{self, CpuUse};
use crate::host::cpu_counters;
use crate::inventory::Container;

/// Each one's name without `berth_`, and its help text.
const METRICS: [(&str, &str); 7] = [
    ("node_cpus", "Online CPUs, by their use."),
    (
        "node_reservable_cpus",
        "CPUs that are free and not granted to a pod, as far as cores.max_reserved allows.",
    ),
    (
        "refusals_total",
        "Requests for CPUs that were refused, whether the container then failed or started shared.",
    ),
    ("unmet_containers", "Running containers that asked for CPUs and have none."),
    ("waiting_containers", "Creates that are waiting for CPUs."),
    ("node_cpu_interrupts_total", "Interrupts that a reserved CPU has handled since boot."),
    (
        "node_cpu_busy_seconds_total",
        "Time since boot in which a reserved CPU ran a task, its owner's or another.",
    ),
];

/// Lists the metrics that are not of one container, in the order of export.
pub fn node_metric_descriptions() -> impl Iterator<Item = MetricDescription> {
    METRICS
        .into_iter()
        .map(|(name, help)| MetricDescription { name: format!("berth_{name}"), help })
}

/// `labels` are those of each of `containers`.
pub fn exposition(
    settings: &Settings,
    snapshot: &Snapshot<'_>,
    containers: &[Container],
    labels: &[String],
) -> Result<String> {
    let map = cores::read_map(settings, snapshot, containers)?;
    let uses = Vec::from_iter(map.topology.online.iter().map(|cpu| map.use_of(cpu).name()));
    let of_use =
        |name| (format!("use=\"{name}\""), uses.iter().filter(|&&it| it == name).count() as f64);
    let single = |value: f64| vec![(String::new(), value)];
    let per_cpu = |counts: BTreeMap<u32, f64>| {
        let mut samples = Vec::new();
        for (owner, labels) in containers.iter().zip(labels) {
            let sample = |cpu| Some((format!("{labels},cpu=\"{cpu}\""), *counts.get(&cpu)?));
            samples.extend(owner.claim.reserved_cpus().iter().filter_map(sample));
        }
        samples
    };
    let samples: [Vec<_>; METRICS.len()] = [
        CpuUse::NAMES.map(of_use).into(),
        single(cores::count_reservable(settings, &map, snapshot)? as f64),
        single(events::count_refusals(&settings.state_dir)? as f64),
        single(containers.iter().filter(|it| it.unmet.is_some()).count() as f64),
        single(snapshot.waiters()?.len() as f64),
        per_cpu(cpu_counters::interrupts()),
        per_cpu(cpu_counters::times().into_iter().map(|(cpu, it)| (cpu, it.busy)).collect()),
    ];
    let families = METRICS.into_iter().zip(samples);
    Ok(families.map(|((name, help), samples)| family(name, help, samples.into_iter())).collect())
}
