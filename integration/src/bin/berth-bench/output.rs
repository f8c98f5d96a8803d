//! What output costs.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use berth_integration::{BERTH, Bed, Io, Options, Pod, eventually};

use crate::measure::{RUNTIMES, median};

const ROUNDS: usize = 5;
const GIB: u64 = 1 << 30;
/// With its newline, 100 bytes.
const LINE: &str = "2027-01-15T08:00:00Z INFO request served method=GET path=/api/items status=200 bytes=5120 took=3ms.";
const LINES: u32 = 2_000_000;

/// The median of each figure that `measure` gives for each of `S` stacks, taking them in turn.
fn in_turn<const S: usize, const N: usize>(
    mut measure: impl FnMut(usize) -> Result<[f64; N]>,
) -> Result<[[f64; N]; S]> {
    let mut samples = [(); S].map(|()| [(); N].map(|()| Vec::new()));
    for stack in (0..ROUNDS).flat_map(|_| 0..S) {
        samples[stack].iter_mut().zip(measure(stack)?).for_each(|(all, one)| all.push(one));
    }
    Ok(samples.map(|figures| figures.map(median)))
}

/// The CPU seconds so far of containerd, or of the shims, with threads that have ended.
fn cpu_seconds(bed: &Bed, is_counted: impl Fn(&str) -> bool) -> Result<f64> {
    let mut ticks = 0;
    for process in bed.processes().iter().filter(|process| is_counted(process.program())) {
        let stat = bed.read(format!("/proc/{}/stat", process.pid))?;
        for field in stat.split(' ').skip(13).take(2) {
            ticks += field.parse::<u64>()?;
        }
    }
    Ok(ticks as f64 / rustix::param::clock_ticks_per_second() as f64)
}

/// A container writes to the engine's FIFO, whose reader discards.
pub fn fifo() -> Result<()> {
    let bed = Bed::new()?;
    rustix::fs::mkfifoat(rustix::fs::CWD, bed.path("/run/out"), 0o700.into())?;
    println!("| To a FIFO | stock shim + runc | berth | ratio |\n|---|--:|--:|--:|");
    for (block, total) in [(65_536, 2 * GIB), (4096, 2 * GIB), (128, GIB / 8)] {
        let spec = bed.spec(&format!("exec dd if=/dev/zero bs={block} count={}", total / block))?;
        let [stock, berth] = in_turn(|at| {
            let mut output = File::options()
                .read(true)
                .custom_flags(libc::O_NONBLOCK)
                .open(bed.path("/run/out"))?;
            rustix::io::ioctl_fionbio(&output, false)?;
            let task = bed.create_with(
                RUNTIMES[at],
                "c",
                &spec,
                Io { stdout: "/run/out".into(), stderr: "/dev/null".into(), ..Io::default() },
            )?;
            task.start()?;
            let cpu = || cpu_seconds(&bed, |program| program.starts_with("containerd-shim"));
            let (before, began, mut buffer, mut count) =
                (cpu()?, Instant::now(), vec![0; 32 << 10], 0);
            while let read @ 1.. = output.read(&mut buffer)? {
                count += read as u64;
            }
            ensure!(count == total, "{count} of {total} bytes arrived");
            let gib = total as f64 / GIB as f64;
            let figures =
                [gib * 1024.0 / began.elapsed().as_secs_f64(), (cpu()? - before) * 1e3 / gib];
            task.wait().and(task.delete())?;
            bed.assert_clean().map(|()| figures)
        })?;
        for (at, name) in ["MiB/s", "shim's CPU per GiB, ms"].iter().enumerate() {
            let (stock, berth) = (stock[at], berth[at]);
            println!(
                "| writes of {block} bytes: {name} | {stock:.0} | {berth:.0} | {:.2} |",
                berth / stock
            );
        }
    }
    Ok(())
}

/// A pod's container writes lines, which end up framed in a file.
pub fn files() -> Result<()> {
    let bed = Bed::with(Options { cri: true, ..Options::default() })?;
    bed.import_image("k8s.io")?;
    let stacks = [("runc", "engine", "cri"), ("berth", "file", "cri"), ("berth", "file", "json")];
    let rates: [_; 3] = in_turn(|at| {
        let (handler, to, format) = stacks[at];
        bed.set_settings(&format!("[logs]\nto = '{to}'\nformat = '{format}'\nmax_files = 99"))?;
        let pod = Pod::run(&bed, handler, "p", &[])?;
        let script = format!(
            "trap 'yes {LINE} | head -n {LINES}; exit' USR1; touch /tmp/ready; sleep 600 & wait"
        );
        let init = pod.start("app", 0, &script)?.pid()?;
        eventually(|| bed.read(format!("/proc/{init}/root/tmp/ready")))?;
        let cpu = || cpu_seconds(&bed, |program| program.starts_with("containerd"));
        let before = cpu()?;
        bed.kill("USR1", init)?;
        // Asking containerd would cost it CPU.
        eventually(|| bed.status(init, "State").err().map(drop).context("it still writes"))?;
        eventually(|| {
            let lines = bed.sh(
                "find /var/log/{pods,berth} -name '*.log' -exec cat {} + 2>&- | wc -l || true",
            )?;
            ensure!(lines.parse::<u32>()? == LINES, "{lines} lines arrived");
            Ok(())
        })?;
        let rate = f64::from(LINES) / (cpu()? - before) / 1e3;
        pod.remove()?;
        bed.sh("rm -rf /var/log/{pods,berth}").map(|_| [rate])
    })?;
    let [[stock], [cri], [json]] = rates;
    println!("| To framed files | stock shim + CRI's logger | berth | ratio |\n|---|--:|--:|--:|");
    for (format, berth) in [("cri", cri), ("json", json)] {
        println!(
            "| `{format}`: thousand lines per CPU second | {stock:.0} | {berth:.0} | {:.1} |",
            berth / stock
        );
    }
    Ok(())
}

/// The shim's peak memory as its container's log grows.
pub fn memory() -> Result<()> {
    let bed = Bed::new()?;
    bed.set_settings("[logs]\nto = 'file'")?;
    println!("| Output to `cri` files | shim's peak resident memory, KiB |\n|---|--:|");
    for (name, megabytes) in [("100 MB", 100), ("10 GB", 10_000)] {
        let script = format!(
            "yes {LINE} | head -n 10000 >/tmp/mb; for n in $(seq {megabytes}); do echo /tmp/mb; done | xargs cat"
        );
        let task = bed.create_with(BERTH, "c", &bed.spec(&script)?, Io::default())?;
        task.start()?;
        ensure!(task.wait()? == 0, "the writer failed");
        println!(
            "| {name} | {} |",
            bed.status(bed.shims()[0].pid, "VmHWM")?.trim_end_matches(" kB")
        );
        task.delete()?;
        bed.assert_clean()?;
    }
    Ok(())
}
