//! Whether a container costs more when there are many.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result};
use berth_integration::TestEnv;

use crate::measure::{OURS, Rig, Samples, in_turn, medians};
use crate::page::{Table, figure, ratio};

const CONTAINER_COUNTS: [usize; 2] = [50, 500];
/// The two container counts cannot be measured alternately, and the host's speed drifts between
/// them. So the whole measurement is repeated.
const PASSES: usize = 5;
const ITERATIONS: usize = 50;
const IDLE: Duration = Duration::from_secs(10);

pub fn run() -> Result<String> {
    let passes = (0..PASSES).map(|_| pass()).collect::<Result<Vec<_>>>()?;
    let across =
        |count: usize, at: usize| Vec::from_iter(passes.iter().map(|pass| pass[count][at]));
    let mut table = Table::new(&["berth", "50 containers", "500 containers", "ratio", "its range"]);
    for (at, name) in
        ["Create + Start, ms", "Exec of `true`, ms", "PSS per container, KiB"].iter().enumerate()
    {
        let [few, many] = [0, 1].map(|count| Samples::new(across(count, at)).median());
        let ratios = || passes.iter().map(|pass| pass[1][at] / pass[0][at]);
        let (least, most) = (ratios().fold(f64::MAX, f64::min), ratios().fold(0.0, f64::max));
        table.row(
            name,
            [figure(few), figure(many), ratio(many, few), format!("{least:.2} to {most:.2}")],
        );
    }
    let idle = [0, 1].map(|count| across(count, 3).into_iter().fold(0.0, f64::max).to_string());
    table.row(
        &format!("CPU of all shims in {IDLE:?} of quiet, ns"),
        idle.into_iter().chain([const { String::new() }; 2]),
    );
    Ok(table.0)
}

/// For each container count, in a new test environment: the start time, the exec time, the memory
/// and the idle CPU time.
fn pass() -> Result<Vec<[f64; 4]>> {
    let rig = Rig::new(TestEnv::new()?)?;
    let (mut tasks, mut columns) = (Vec::new(), Vec::new());
    for count in CONTAINER_COUNTS {
        for index in tasks.len()..count {
            let (task, _) = rig.launch(OURS, &format!("c{index}"), &rig.spec)?;
            rig.time_exec(&task)?;
            tasks.push(task);
        }
        let mut exec_targets = tasks.iter().cycle();
        let [times] = in_turn(ITERATIONS, |at| match at {
            0 => Ok([rig.time_start(OURS, &rig.spec)?]),
            _ => Ok([rig.time_exec(exec_targets.next().context("no container")?)?]),
        })?;
        let ([start, exec], [pss, ..]) = (medians(&times), rig.resource_usage(count)?);
        let before = shims_nanoseconds(&rig.env)?;
        sleep(IDLE);
        columns.push([start, exec, pss, (shims_nanoseconds(&rig.env)? - before) as f64]);
    }
    Ok(columns)
}

fn shims_nanoseconds(env: &TestEnv) -> Result<u64> {
    let time = |pid: u32, thread: String| {
        let statistics = env.read(format!("/proc/{pid}/task/{thread}/schedstat"))?;
        Ok(statistics.split(' ').next().unwrap_or_default().parse::<u64>()?)
    };
    let threads =
        |pid| env.list(format!("/proc/{pid}/task")).into_iter().map(move |it| time(pid, it));
    env.shim_processes().iter().flat_map(|shim| threads(shim.pid)).sum()
}
