//! Whether a container costs more when there are many.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result};
use berth_integration::Bed;

use crate::measure::{OURS, Rig, Samples, in_turn, medians};
use crate::page::{Table, figure, ratio};

const CROWDS: [usize; 2] = [50, 500];
/// The crowds cannot take turns, and a machine's speed drifts from one to the next.
const PASSES: usize = 5;
const ROUNDS: usize = 50;
const IDLE: Duration = Duration::from_secs(10);

pub fn run() -> Result<String> {
    let passes = (0..PASSES).map(|_| pass()).collect::<Result<Vec<_>>>()?;
    let across =
        |crowd: usize, at: usize| Vec::from_iter(passes.iter().map(|pass| pass[crowd][at]));
    let mut table = Table::new(&["berth", "50 containers", "500 containers", "ratio", "its range"]);
    for (at, name) in
        ["Create + Start, ms", "Exec of `true`, ms", "PSS per container, KiB"].iter().enumerate()
    {
        let [few, many] = [0, 1].map(|crowd| Samples::new(across(crowd, at)).median());
        let ratios = || passes.iter().map(|pass| pass[1][at] / pass[0][at]);
        let (least, most) = (ratios().fold(f64::MAX, f64::min), ratios().fold(0.0, f64::max));
        table.row(
            name,
            [figure(few), figure(many), ratio(many, few), format!("{least:.2} to {most:.2}")],
        );
    }
    let idle = [0, 1].map(|crowd| across(crowd, 3).into_iter().fold(0.0, f64::max).to_string());
    table.row(
        &format!("CPU of all shims in {IDLE:?} of quiet, ns"),
        idle.into_iter().chain([const { String::new() }; 2]),
    );
    Ok(table.0)
}

/// For each crowd, in a new bed: the start, the exec, the memory and the idle CPU.
fn pass() -> Result<Vec<[f64; 4]>> {
    let rig = Rig::new(Bed::new()?)?;
    let (mut tasks, mut columns) = (Vec::new(), Vec::new());
    for crowd in CROWDS {
        for index in tasks.len()..crowd {
            let (task, _) = rig.launch(OURS, &format!("c{index}"), &rig.spec)?;
            rig.time_exec(&task)?;
            tasks.push(task);
        }
        let mut hosts = tasks.iter().cycle();
        let [times] = in_turn(ROUNDS, |at| match at {
            0 => Ok([rig.time_start(OURS, &rig.spec)?]),
            _ => Ok([rig.time_exec(hosts.next().context("no container")?)?]),
        })?;
        let ([start, exec], [pss, ..]) = (medians(&times), rig.footprint(crowd)?);
        let before = shims_nanoseconds(&rig.bed)?;
        sleep(IDLE);
        columns.push([start, exec, pss, (shims_nanoseconds(&rig.bed)? - before) as f64]);
    }
    Ok(columns)
}

fn shims_nanoseconds(bed: &Bed) -> Result<u64> {
    let time = |pid: u32| {
        let statistics = bed.read(format!("/proc/{pid}/schedstat"))?;
        Ok(statistics.split(' ').next().unwrap_or_default().parse::<u64>()?)
    };
    bed.helpers().iter().map(|shim| time(shim.pid)).sum()
}
