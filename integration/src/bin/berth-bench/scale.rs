//! Whether a container costs more when there are many.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result};
use berth_integration::Bed;

use crate::measure::{OURS, Rig, in_turn, medians};
use crate::page::{Table, figure, ratio};

const CROWDS: [usize; 2] = [50, 500];
const ROUNDS: usize = 100;
const IDLE: Duration = Duration::from_secs(10);

pub fn run() -> Result<String> {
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
    let mut table = Table::new(&["berth", "50 containers", "500 containers", "ratio"]);
    for (at, name) in
        ["Create + Start, ms", "Exec of `true`, ms", "PSS per container, KiB"].iter().enumerate()
    {
        let (few, many) = (columns[0][at], columns[1][at]);
        table.row(name, [figure(few), figure(many), ratio(many, few)]);
    }
    let idle = columns.iter().map(|column| column[3].to_string());
    table.row(&format!("CPU of all shims in {IDLE:?} of quiet, ns"), idle.chain([String::new()]));
    Ok(table.0)
}

fn shims_nanoseconds(bed: &Bed) -> Result<u64> {
    let time = |pid: u32| {
        let statistics = bed.read(format!("/proc/{pid}/schedstat"))?;
        Ok(statistics.split(' ').next().unwrap_or_default().parse::<u64>()?)
    };
    bed.helpers().iter().map(|shim| time(shim.pid)).sum()
}
