//! Many containers that start at once.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Barrier, mpsc};
use std::thread::ScopedJoinHandle;
use std::time::Instant;

use anyhow::{Result, anyhow};
use berth_integration::{Options, TestEnv};

use crate::measure::{OURS, Rig, Stack, WITH_RUNC, in_turn, medians, milliseconds};
use crate::page::{Table, figure, ratio};

const CONTAINERS: usize = 100;
const EXECS: usize = CONTAINERS / 10;
const ITERATIONS: usize = 5;

pub fn run() -> Result<String> {
    let heading = format!("{CONTAINERS} starts, ms");
    let mut table = Table::new(&[&heading, WITH_RUNC.name, OURS.name, "ratio"]);
    for (driver, systemd) in [("cgroupfs", false), ("systemd", true)] {
        let rig = Rig::new(TestEnv::with(Options { systemd, ..Options::default() })?)?;
        let [times] = in_turn(ITERATIONS, |at| Ok([time_burst(&rig, [WITH_RUNC, OURS][at])?]))?;
        let [stock, berth] = medians(&times);
        table.row(driver, [figure(stock), figure(berth), ratio(berth, stock)]);
    }
    Ok(table.0)
}

/// The milliseconds until the last container has started.
fn time_burst(rig: &Rig, stack: Stack) -> Result<f64> {
    let (is_over, all_ready) = (&AtomicBool::new(false), &Barrier::new(CONTAINERS + 1));
    let time = std::thread::scope(|scope| {
        let (running, all_running) = mpsc::channel::<()>();
        let execs = Vec::from_iter((0..EXECS).map(|index| {
            let running = running.clone();
            scope.spawn(move || {
                let (task, _) = rig.launch(stack, &format!("probed{index}"), &rig.spec)?;
                drop(running);
                while !is_over.load(Ordering::Relaxed) {
                    rig.time_exec(&task)?;
                }
                task.remove()
            })
        }));
        drop(running);
        let _ = all_running.recv();
        let starts = Vec::from_iter((0..CONTAINERS).map(|index| {
            scope.spawn(move || {
                all_ready.wait();
                rig.launch(stack, &format!("c{index}"), &rig.spec).map(drop)
            })
        }));
        all_ready.wait();
        let (began, started) = (Instant::now(), join(starts));
        let time = began.elapsed();
        is_over.store(true, Ordering::Relaxed);
        started.and(join(execs)).map(|()| milliseconds(time))
    })?;
    (0..CONTAINERS).try_for_each(|index| rig.env.purge(&format!("c{index}")).map(drop))?;
    rig.env.assert_clean().map(|()| time)
}

fn join(threads: Vec<ScopedJoinHandle<'_, Result<()>>>) -> Result<()> {
    threads.into_iter().try_for_each(|it| it.join().map_err(|_| anyhow!("a thread panicked"))?)
}
