//! What a container and an exec cost.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use berth_integration::{BERTH, Bed, Footprint, RUNC, Task};
use serde_json::Value;

use crate::measure::{PAUSE, RUNTIMES, launch, medians, milliseconds, time_start};

const RESIDENTS: usize = 30;

pub fn run() -> Result<()> {
    let bed = Bed::new()?;
    let mut spec = bed.spec("")?;
    spec["process"]["args"] = ["sleep", "600"].into();
    println!("| | stock shim + runc | berth | ratio |\n|---|--:|--:|--:|");

    let [start, life] = medians(|runtime| {
        let cpu = cpu_time(&bed)?;
        let start = time_start(&bed, RUNTIMES[runtime], &spec)?;
        sleep(PAUSE);
        Ok([start, milliseconds(cpu_time(&bed)? - cpu)])
    })?;
    row("Create + Start, ms", start);
    row("CPU for a whole life, ms", life);

    let hosts = [launch(&bed, RUNC, "a", &spec)?, launch(&bed, BERTH, "b", &spec)?];
    let mut process = spec["process"].clone();
    process["args"] = ["true"].into();
    let [exec, exec_cpu] = medians(|runtime| {
        let (cpu, began) = (cpu_time(&bed)?, Instant::now());
        hosts[runtime].exec_process(&process)?.ok()?;
        let time = began.elapsed();
        sleep(PAUSE);
        Ok([milliseconds(time), milliseconds(cpu_time(&bed)? - cpu)])
    })?;
    row("Exec of `true`, ms", exec);
    row("CPU per exec, ms", exec_cpu);
    hosts.into_iter().try_for_each(Task::remove)?;

    let idle = [footprint(&bed, RUNC, &spec)?, footprint(&bed, BERTH, &spec)?];
    row(&format!("PSS per container of {RESIDENTS}, KiB"), idle.map(|sums| sums[0]));
    row("Threads per container", idle.map(|sums| sums[1]));
    row("Descriptors per container", idle.map(|sums| sums[2]));
    Ok(())
}

/// PSS, threads and descriptors of the shims, per container.
fn footprint(bed: &Bed, runtime: &str, spec: &Value) -> Result<[f64; 3]> {
    bed.assert_clean()?;
    let tasks = (0..RESIDENTS).map(|index| launch(bed, runtime, &format!("c{index}"), spec));
    let tasks = tasks.collect::<Result<Vec<_>>>()?;
    sleep(PAUSE);
    let mut means = [0.0; 3];
    for helper in bed.helpers() {
        let Footprint { pss_kib, threads, descriptors } = bed.footprint(helper.pid)?;
        for (mean, value) in means.iter_mut().zip([pss_kib, threads, descriptors]) {
            *mean += value as f64 / RESIDENTS as f64;
        }
    }
    tasks.into_iter().try_for_each(Task::remove)?;
    Ok(means)
}

/// Of everything in the box: containerd, the shims and the containers.
fn cpu_time(bed: &Bed) -> Result<Duration> {
    if !bed.is_cgroup_v2() {
        return Ok(Duration::from_nanos(
            bed.read("/sys/fs/cgroup/cpuacct/cpuacct.usage")?.trim().parse()?,
        ));
    }
    let stat = bed.read("/sys/fs/cgroup/cpu.stat")?;
    let usage =
        stat.lines().find_map(|line| line.strip_prefix("usage_usec ")).context("no usage")?;
    Ok(Duration::from_micros(usage.parse()?))
}

fn row(name: &str, [stock, berth]: [f64; 2]) {
    println!("| {name} | {stock:.1} | {berth:.1} | {:.2} |", berth / stock);
}
