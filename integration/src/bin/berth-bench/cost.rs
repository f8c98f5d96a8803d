//! What a container and an exec cost.

use anyhow::{Context, Result};
use berth_integration::{Options, Task, TestEnv, await_eq};
use serde_json::json;

use crate::chart;
use crate::measure::{
    OURS, RUST_SHIM, Rig, Samples, Stack, WITH_CRUN, WITH_RUNC, WITH_YOUKI, each_in_turn, in_turn,
    medians,
};
use crate::page::{Table, docs_dir, figure, ratio};

const STACKS: [Stack; 5] = [WITH_RUNC, WITH_CRUN, WITH_YOUKI, RUST_SHIM, OURS];
pub const METRICS: [&str; 4] = ["Create + Start", "CPU for a whole life", "Exec", "CPU per exec"];
const ITERATIONS: usize = 100;
const CONTAINERS: usize = 30;
const LIMITS_KIB: [u64; 12] =
    [256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192, 16_384];
/// How many consecutive runs must succeed under a memory limit.
const TRIES: usize = 10;

pub fn run() -> Result<String> {
    let rig = Rig::new(TestEnv::with(Options {
        programs: &["runc-1.4", "crun", "youki", "rust-shim"],
        ..Options::default()
    })?)?;
    let [start, lifecycle_cpu, exec, exec_cpu] =
        starts_and_execs(&rig, &STACKS)?.map(|mut samples| STACKS.map(|_| samples.remove(0)));
    let [pss, threads, descriptors] = in_turn(1, |at| resource_usage(&rig, STACKS[at]))?;
    let [smallest] = in_turn(1, |at| Ok([smallest_limit(&rig, STACKS[at])?]))?;

    let p99 = |samples: &[Samples; 5]| samples.each_ref().map(Samples::p99);
    let names = STACKS.map(|stack| stack.name);
    let mut table = Table::new(&[&[""], &names[..], &["ratio to runc"]].concat());
    for (name, values) in [
        ("Create + Start, ms", medians(&start)),
        ("its p99", p99(&start)),
        ("CPU for a whole life, ms", medians(&lifecycle_cpu)),
        ("Exec of `true`, ms", medians(&exec)),
        ("its p99", p99(&exec)),
        ("CPU per exec, ms", medians(&exec_cpu)),
        (&format!("PSS per container of {CONTAINERS}, KiB"), medians(&pss)),
        ("Threads per container", medians(&threads)),
        ("Descriptors per container", medians(&descriptors)),
        ("Smallest memory limit, KiB", medians(&smallest)),
    ] {
        table.row(name, values.map(figure).into_iter().chain([ratio(values[4], values[0])]));
    }
    let drawn = [
        ("Create + Start", &start),
        ("CPU for a whole life", &lifecycle_cpu),
        ("Exec", &exec),
        ("CPU per exec", &exec_cpu),
        ("Memory per container", &pss),
    ];
    let chart = chart::of_ratios(names, &drawn.map(|(name, samples)| (name, medians(samples))));
    std::fs::write(docs_dir().join("benchmarks.svg"), chart)?;
    Ok(table.0)
}

/// The same under the systemd cgroup driver.
pub fn under_systemd() -> Result<String> {
    let rig = Rig::new(TestEnv::with(Options { systemd: true, ..Options::default() })?)?;
    let mut table = Table::new(&["Under systemd, ms", WITH_RUNC.name, OURS.name, "ratio"]);
    for (name, samples) in METRICS.into_iter().zip(starts_and_execs(&rig, &[WITH_RUNC, OURS])?) {
        let [stock, berth] = [0, 1].map(|at| samples[at].median());
        table.row(name, [figure(stock), figure(berth), ratio(berth, stock)]);
    }
    Ok(table.0)
}

/// For each of [`METRICS`], the milliseconds of each stack.
pub fn starts_and_execs(rig: &Rig, stacks: &[Stack]) -> Result<[Vec<Samples>; 4]> {
    let mut lives = 0;
    let [start, life_cpu] = each_in_turn(stacks.len(), ITERATIONS, |at| {
        lives += 1;
        rig.with_cpu(|| {
            let (task, time) = rig.launch(stacks[at], &format!("life{lives}"), &rig.spec)?;
            task.remove().map(|()| time)
        })
    })?;
    let launch = |(at, &stack)| Ok(rig.launch(stack, &format!("c{at}"), &rig.spec)?.0);
    let tasks = stacks.iter().enumerate().map(launch).collect::<Result<Vec<_>>>()?;
    let [exec, exec_cpu] =
        each_in_turn(stacks.len(), ITERATIONS, |at| rig.with_cpu(|| rig.time_exec(&tasks[at])))?;
    tasks.into_iter().try_for_each(Task::remove)?;
    Ok([start, life_cpu, exec, exec_cpu])
}

/// PSS, threads and descriptors for each of the stack's containers.
pub fn resource_usage(rig: &Rig, stack: Stack) -> Result<[f64; 3]> {
    await_eq(|| Ok(rig.env.shim_processes().len()), 0)?;
    let tasks =
        (0..CONTAINERS).map(|index| Ok(rig.launch(stack, &format!("idle{index}"), &rig.spec)?.0));
    let tasks = tasks.collect::<Result<Vec<_>>>()?;
    let means = rig.resource_usage(CONTAINERS)?;
    tasks.into_iter().try_for_each(Task::remove).map(|()| means)
}

/// The smallest memory limit under which a container starts, runs an exec and keeps running.
fn smallest_limit(rig: &Rig, stack: Stack) -> Result<f64> {
    const RUNNING: i32 = 2;
    let fits = |kib: u64| {
        let (mut spec, id) =
            (rig.spec.clone(), format!("{}-{kib}", stack.name.replace(['+', ' '], "")));
        spec["linux"]["resources"]["memory"] = json!({"limit": kib << 10, "swap": kib << 10});
        let outcome = rig
            .launch(stack, &id, &spec)
            .and_then(|(task, _)| rig.time_exec(&task).and(task.state()));
        rig.env.purge(&id).is_ok() && outcome.is_ok_and(|state| state.status == RUNNING)
    };
    let smallest = LIMITS_KIB.into_iter().find(|&kib| (0..TRIES).all(|_| fits(kib)));
    Ok(smallest.with_context(|| format!("{} fits no limit", stack.name))? as f64)
}
