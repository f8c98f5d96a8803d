//! What output costs.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use berth_integration::{BERTH, Io, Options, Pod, TestEnv, eventually};

use crate::measure::{OURS, WITH_RUNC, in_turn, medians};
use crate::page::{Table, figure, ratio};

const ITERATIONS: usize = 5;
const GIB: u64 = 1 << 30;
/// With its newline, 100 bytes.
const LINE: &str = "2027-01-15T08:00:00Z INFO request served method=GET path=/api/items status=200 bytes=5120 took=3ms.";
const LINES: u32 = 2_000_000;

/// The CPU seconds used so far by the selected programs, including threads that have exited.
fn cpu_seconds(env: &TestEnv, is_counted: impl Fn(&str) -> bool) -> Result<f64> {
    let mut ticks = 0;
    for process in env.processes().iter().filter(|process| is_counted(process.program())) {
        let stat = env.read(format!("/proc/{}/stat", process.pid))?;
        for field in stat.split(' ').skip(13).take(2) {
            ticks += field.parse::<u64>()?;
        }
    }
    Ok(ticks as f64 / rustix::param::clock_ticks_per_second() as f64)
}

/// A container writes to the container manager's FIFO, whose reader discards the data.
pub fn fifo() -> Result<String> {
    let env = TestEnv::new()?;
    rustix::fs::mkfifoat(rustix::fs::CWD, env.path("/run/out"), 0o700.into())?;
    let mut table = Table::new(&["To a FIFO", WITH_RUNC.name, OURS.name, "ratio"]);
    for (block, total) in [(65_536, 2 * GIB), (4096, 2 * GIB), (128, GIB / 8)] {
        let spec = env.spec(&format!("exec dd if=/dev/zero bs={block} count={}", total / block))?;
        let metrics = in_turn(ITERATIONS, |at| {
            let mut output = File::options()
                .read(true)
                .custom_flags(libc::O_NONBLOCK)
                .open(env.path("/run/out"))?;
            rustix::io::ioctl_fionbio(&output, false)?;
            let task = env.create_with(
                [WITH_RUNC, OURS][at].runtime,
                "c",
                &spec,
                Io { stdout: "/run/out".into(), stderr: "/dev/null".into(), ..Io::default() },
            )?;
            task.start()?;
            let cpu = || cpu_seconds(&env, |program| program.starts_with("containerd-shim"));
            let (before, began, mut buffer, mut count) =
                (cpu()?, Instant::now(), vec![0; 32 << 10], 0);
            while let read @ 1.. = output.read(&mut buffer)? {
                count += read as u64;
            }
            ensure!(count == total, "{count} of {total} bytes arrived");
            let gib = total as f64 / GIB as f64;
            let metrics =
                [gib * 1024.0 / began.elapsed().as_secs_f64(), (cpu()? - before) * 1e3 / gib];
            task.wait().and(task.delete())?;
            env.assert_clean().map(|()| metrics)
        })?;
        for (samples, name) in metrics.iter().zip(["MiB/s", "shim's CPU per GiB, ms"]) {
            let [stock, berth] = medians(samples);
            table.row(
                &format!("writes of {block} bytes: {name}"),
                [figure(stock), figure(berth), ratio(berth, stock)],
            );
        }
    }
    Ok(table.0)
}

/// A pod's container writes lines, which end up framed in a file.
pub fn files() -> Result<String> {
    let env = TestEnv::with(Options { cri: true, ..Options::default() })?;
    env.import_image("k8s.io")?;
    let stacks = [("runc", "engine", "cri"), ("berth", "file", "cri"), ("berth", "file", "json")];
    let [rates] = in_turn(ITERATIONS, |at| {
        let (handler, to, format) = stacks[at];
        env.set_settings(&format!("[logs]\nto = '{to}'\nformat = '{format}'\nmax_files = 99"))?;
        let pod = Pod::run(&env, handler, "p", &[])?;
        let script = format!(
            "trap 'yes {LINE} | head -n {LINES}; exit' USR1; touch /tmp/ready; sleep 600 & wait"
        );
        let init = pod.start("app", 0, &script)?.pid()?;
        eventually(|| env.read(format!("/proc/{init}/root/tmp/ready")))?;
        let cpu = || cpu_seconds(&env, |program| program.starts_with("containerd"));
        let before = cpu()?;
        env.kill("USR1", init)?;
        // Asking containerd would cost it CPU.
        eventually(|| env.status(init, "State").err().map(drop).context("it still writes"))?;
        eventually(|| {
            let lines = env.sh(
                "find /var/log/{pods,berth} -name '*.log' -exec cat {} + 2>&- | wc -l || true",
            )?;
            ensure!(lines.parse::<u32>()? == LINES, "{lines} lines arrived");
            Ok(())
        })?;
        let rate = f64::from(LINES) / (cpu()? - before) / 1e3;
        pod.remove()?;
        env.sh("rm -rf /var/log/{pods,berth}").map(|_| [rate])
    })?;
    let [stock, cri, json] = medians(&rates);
    let mut table =
        Table::new(&["To framed files", "stock shim + CRI's logger", OURS.name, "ratio"]);
    for (format, berth) in [("cri", cri), ("json", json)] {
        let name = format!("`{format}`: thousand lines per CPU second");
        table.row(&name, [figure(stock), figure(berth), figure(berth / stock)]);
    }
    Ok(table.0)
}

/// The shim's peak memory as its container's log grows.
pub fn memory() -> Result<String> {
    let env = TestEnv::new()?;
    env.set_settings("[logs]\nto = 'file'")?;
    let mut table = Table::new(&["Output to `cri` files", "shim's peak resident memory, KiB"]);
    for (name, megabytes) in [("100 MB", 100), ("10 GB", 10_000)] {
        let script = format!(
            "yes {LINE} | head -n 10000 >/tmp/mb; for n in $(seq {megabytes}); do echo /tmp/mb; done | xargs cat"
        );
        let task = env.create_with(BERTH, "c", &env.spec(&script)?, Io::default())?;
        task.start()?;
        ensure!(task.wait()? == 0, "the writer failed");
        table.row(name, [env.status(env.shims()[0].pid, "VmHWM")?.replace(" kB", "")]);
        task.delete()?;
        env.assert_clean()?;
    }
    Ok(table.0)
}
