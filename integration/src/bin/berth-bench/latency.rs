//! What busy neighbours and health checks cost an application.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use berth_integration::{BERTH, Io, Options, RUNC, Task, TestEnv};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use serde_json::{Value, json};

use crate::measure::{Rig, Samples, mount_programs};
use crate::page::{Table, docs_dir, figure};
use crate::{chart, redis};

const ROUNDS: usize = 3;
const SECONDS: usize = 2;
const CHECK_INTERVAL: Duration = Duration::from_millis(200);
/// A few milliseconds of work.
const CHECK: [&str; 3] = ["sh", "-c", "i=0; while [ $i -lt 1000 ]; do i=$((i+1)); done"];
const SOCKET: &str = "/run/tmp/redis.sock";

#[derive(Clone, Copy, PartialEq)]
enum Setup {
    Idle,
    Unpinned,
    ApplicationPinned,
    AllPinned,
    Reserved,
    SharedExecs,
}

const SETUPS: [(&str, Setup); 6] = [
    ("idle machine", Setup::Idle),
    ("runc, unpinned", Setup::Unpinned),
    ("runc, application pinned", Setup::ApplicationPinned),
    ("runc, all pinned by hand", Setup::AllPinned),
    ("berth", Setup::Reserved),
    ("berth, exec-cpus=shared", Setup::SharedExecs),
];

pub fn run() -> Result<String> {
    let everywhere = sched_getaffinity(None)?;
    let rig = Rig::new(TestEnv::with(Options {
        wrapper: &["taskset", "-c", "0"],
        ..Options::default()
    })?)?;
    let mut first = CpuSet::new();
    first.set(0);
    sched_setaffinity(None, &first)?;
    // By whether there are checks, and by setup: the shares of lost time, and Redis's latencies.
    let mut samples: [[[Vec<f64>; 2]; SETUPS.len()]; 2] = Default::default();
    for _ in 0..ROUNDS {
        for (has_checks, samples) in [false, true].into_iter().zip(&mut samples) {
            for ((_, setup), [lost, latencies]) in SETUPS.into_iter().zip(samples) {
                lost.extend(spin(&rig, setup, has_checks)?);
                latencies.extend(serve(&rig, setup, has_checks)?);
            }
        }
    }
    sched_setaffinity(None, &everywhere)?;

    let summarize = |[lost, latencies]: [Vec<f64>; 2]| {
        let latencies = Samples::new(latencies);
        [Samples::new(lost).median() * 100.0, latencies.per_mille(990), latencies.per_mille(999)]
    };
    let [without, with] = samples.map(|setups| setups.map(summarize));
    let mut table = Table::new(&[
        "",
        "time lost, %",
        "with checks",
        "Redis p99, µs",
        "with checks",
        "p99.9, µs",
        "with checks",
    ]);
    for (at, (name, _)) in SETUPS.into_iter().enumerate() {
        table.row(
            name,
            (0..3).flat_map(|metric| [without[at][metric], with[at][metric]]).map(figure),
        );
    }
    let metrics = ["Time lost, %", "Redis p99, µs", "Redis p99.9, µs"];
    let metrics = Vec::from_iter(
        metrics.into_iter().enumerate().map(|(at, name)| (name, with.map(|it| it[at]))),
    );
    let title = "Beside two busy neighbours, with five checks a second; less is better";
    std::fs::write(
        docs_dir().join("latency.svg"),
        chart::of_values(title, SETUPS.map(|it| it.0), &metrics),
    )?;
    Ok(table.0)
}

/// The share that a spinning application loses of each second. Its first is left out.
fn spin(rig: &Rig, setup: Setup, has_checks: bool) -> Result<Vec<f64>> {
    let mut spec = rig.spec.clone();
    spec["process"]["args"] = ["berth-probe", "spin"].into();
    let output = beside_load(rig, setup, has_checks, spec, || {
        sleep(Duration::from_secs(SECONDS as u64 + 1) + CHECK_INTERVAL);
        Ok(())
    })?;
    output.1.lines().skip(1).take(SECONDS).map(|line| Ok(line.parse()?)).collect()
}

fn serve(rig: &Rig, setup: Setup, has_checks: bool) -> Result<Vec<f64>> {
    let mut spec = rig.spec.clone();
    let server = format!("{}/redis-server", mount_programs(&mut spec)?);
    spec["process"]["args"] = json!([server, "--port", "0", "--unixsocket", SOCKET, "--save", ""]);
    let volume = json!({"type": "bind", "source": "/run/tmp", "destination": "/run/tmp", "options": ["bind"]});
    spec["mounts"].as_array_mut().into_iter().for_each(|mounts| mounts.push(volume.clone()));
    let client = || {
        // It shares CPU 0 with the neighbours, and must not wait for them.
        let tid = rustix::thread::gettid().as_raw_pid().to_string();
        let status =
            std::process::Command::new("chrt").args(["--fifo", "--pid", "1", &tid]).status()?;
        anyhow::ensure!(status.success(), "the client cannot run at a real-time priority");
        redis::latencies(&rig.env.path(SOCKET), Duration::from_secs(SECONDS as u64))
    };
    Ok(beside_load(rig, setup, has_checks, spec, client)?.0)
}

/// Runs `measure` on a thread of its own while the application runs. Also returns the application's output.
fn beside_load<T: Send>(
    rig: &Rig,
    setup: Setup,
    has_checks: bool,
    mut application: Value,
    measure: impl FnOnce() -> Result<T> + Send,
) -> Result<(T, String)> {
    let mut neighbour = rig.spec.clone();
    neighbour["process"]["args"] = ["sh", "-c", "while :; do :; done"].into();
    let runtime = if matches!(setup, Setup::Reserved | Setup::SharedExecs) { BERTH } else { RUNC };
    let cpus =
        |spec: &mut Value, cpus: &str| spec["linux"]["resources"]["cpu"]["cpus"] = cpus.into();
    match setup {
        Setup::Unpinned => {}
        Setup::Idle | Setup::ApplicationPinned | Setup::AllPinned => cpus(&mut application, "1"),
        Setup::Reserved => application["annotations"] = json!({"berth.cores": "1"}),
        Setup::SharedExecs => {
            application["annotations"] = json!({"berth.cores": "1", "berth.exec-cpus": "shared"})
        }
    }
    if setup == Setup::AllPinned {
        cpus(&mut neighbour, "0");
    }
    let launch = |id: &str, spec: &Value| {
        let task = rig.env.create_with(runtime, id, spec, Io::to_file())?;
        task.start().map(|_| task)
    };
    let ids = if setup == Setup::Idle { &[][..] } else { &["first", "second"] };
    let neighbours =
        ids.iter().map(|id| launch(id, &neighbour)).collect::<Result<Vec<Task<'_>>>>()?;
    let task = launch("application", &application)?;

    let (is_over, (sender, results)) = (AtomicBool::new(false), mpsc::channel());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let _ = sender.send(measure());
            is_over.store(true, Ordering::Relaxed);
        });
        let mut due = Instant::now();
        while has_checks && setup != Setup::Idle && !is_over.load(Ordering::Relaxed) {
            rig.time_command(&task, &CHECK)?;
            due += CHECK_INTERVAL;
            sleep(due.saturating_duration_since(Instant::now()));
        }
        anyhow::Ok(())
    })?;
    let (result, output) = (results.try_recv().map_err(|_| anyhow!("no result"))??, task.output()?);
    neighbours.into_iter().chain([task]).try_for_each(Task::remove)?;
    Ok((result, output))
}
