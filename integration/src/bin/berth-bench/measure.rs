//! Taking measurements.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use berth_integration::{BERTH, Io, RUNC, ResourceUsage, Task, TestEnv, program_dir};
use serde_json::{Value, json};

/// The pause between operations. Without it, consecutive operations share one wait for an RCU grace
/// period, which hides that cost.
pub const PAUSE: Duration = Duration::from_millis(60);

/// A shim, and the OCI runtime that it is told to use.
#[derive(Clone, Copy)]
pub struct Stack<'a> {
    pub name: &'a str,
    pub runtime: &'a str,
    binary: &'a str,
}

impl<'a> Stack<'a> {
    /// The shim at `path`, with its default options.
    pub fn shim(path: &'a str) -> Self {
        Self { name: path, runtime: path, binary: "" }
    }
}

pub const WITH_RUNC: Stack = Stack { name: "stock shim + runc", runtime: RUNC, binary: "" };
pub const WITH_CRUN: Stack = Stack { name: "+ crun", runtime: RUNC, binary: "crun" };
pub const WITH_YOUKI: Stack = Stack { name: "+ youki", runtime: RUNC, binary: "youki" };
pub const RUST_SHIM: Stack =
    Stack { name: "Rust shim + crun", runtime: "io.containerd.runc.v2-rs", binary: "crun" };
pub const OURS: Stack = Stack { name: "berth", runtime: BERTH, binary: "" };

/// The samples of one metric, sorted.
pub struct Samples(Vec<f64>);

impl Samples {
    pub fn new(mut values: Vec<f64>) -> Self {
        values.sort_by(f64::total_cmp);
        Self(values)
    }

    pub fn median(&self) -> f64 {
        self.0[self.0.len() / 2]
    }

    pub fn p99(&self) -> f64 {
        self.per_mille(990)
    }

    pub fn per_mille(&self, rank: usize) -> f64 {
        self.0[(self.0.len() * rank).div_ceil(1000) - 1]
    }
}

/// Samples the `N` metrics that `measure` returns for each of `S` stacks, alternating between the
/// stacks.
pub fn in_turn<const S: usize, const N: usize>(
    iterations: usize,
    measure: impl FnMut(usize) -> Result<[f64; N]>,
) -> Result<[[Samples; S]; N]> {
    let samples = each_in_turn(S, iterations, measure)?;
    Ok(samples.map(|mut metric| [(); S].map(|()| metric.remove(0))))
}

/// The same, for a number of stacks that is not a constant.
pub fn each_in_turn<const N: usize>(
    stacks: usize,
    iterations: usize,
    mut measure: impl FnMut(usize) -> Result<[f64; N]>,
) -> Result<[Vec<Samples>; N]> {
    let mut samples = [(); N].map(|()| vec![Vec::new(); stacks]);
    for stack in (0..iterations).flat_map(|_| 0..stacks) {
        sleep(PAUSE);
        samples.iter_mut().zip(measure(stack)?).for_each(|(all, one)| all[stack].push(one));
    }
    Ok(samples.map(|metric| metric.into_iter().map(Samples::new).collect()))
}

pub fn medians<const S: usize>(samples: &[Samples; S]) -> [f64; S] {
    samples.each_ref().map(Samples::median)
}

/// A test environment whose containers sleep, with their output on two FIFOs as under Docker and
/// CRI.
pub struct Rig {
    pub env: TestEnv,
    pub spec: Value,
    _readers: Vec<File>,
}

const FIFOS: [&str; 2] = ["/run/stdout", "/run/stderr"];

impl Rig {
    pub fn new(env: TestEnv) -> Result<Self> {
        let mut spec = env.spec("")?;
        spec["process"]["args"] = ["sleep", "3600"].into();
        let open = |path| {
            rustix::fs::mkfifoat(rustix::fs::CWD, env.path(path), 0o700.into())?;
            Ok(File::options().read(true).custom_flags(libc::O_NONBLOCK).open(env.path(path))?)
        };
        Ok(Self { _readers: FIFOS.into_iter().map(open).collect::<Result<_>>()?, env, spec })
    }

    /// Also returns the milliseconds that Create and Start took.
    pub fn launch(&self, stack: Stack, id: &str, spec: &Value) -> Result<(Task<'_>, f64)> {
        let mut io = streams();
        io.options.binary_name = stack.binary.into();
        let task = self
            .env
            .create_with(stack.runtime, id, spec, io)
            .with_context(|| stack.name.to_owned())?;
        let began = Instant::now();
        task.start()?;
        let time = task.created_in + began.elapsed();
        Ok((task, milliseconds(time)))
    }

    /// The milliseconds that Create and Start take for a task, which is then removed.
    pub fn time_start(&self, stack: Stack, spec: &Value) -> Result<f64> {
        let (task, time) = self.launch(stack, "timed", spec)?;
        task.remove().map(|()| time)
    }

    /// The milliseconds from Exec to Delete of `true`.
    pub fn time_exec(&self, task: &Task<'_>) -> Result<f64> {
        self.time_command(task, &["true"])
    }

    /// The same for any command that succeeds.
    pub fn time_command(&self, task: &Task<'_>, command: &[&str]) -> Result<f64> {
        let mut process = self.spec["process"].clone();
        process["args"] = command.into();
        let began = Instant::now();
        let exec = task.add_exec("probe", &process, streams())?;
        let status = exec.start().and_then(|_| exec.wait()).and_then(|_| exec.delete())?;
        ensure!(status == 0, "the exec's status is {status}");
        Ok(milliseconds(began.elapsed()))
    }

    /// Returns the result of `timed`, and the CPU milliseconds that the whole sandbox (containerd,
    /// shims and containers) used during it and the following pause.
    pub fn with_cpu(&self, timed: impl FnOnce() -> Result<f64>) -> Result<[f64; 2]> {
        let (before, time) = (self.cpu_time()?, timed()?);
        sleep(PAUSE);
        Ok([time, milliseconds(self.cpu_time()? - before)])
    }

    /// PSS, threads and descriptors of all shims, divided by `containers`.
    pub fn resource_usage(&self, containers: usize) -> Result<[f64; 3]> {
        sleep(PAUSE);
        let (mut means, shims) = ([0.0; 3], self.env.shim_processes());
        ensure!(!shims.is_empty(), "no process is named containerd-shim-*");
        for process in shims {
            let ResourceUsage { pss_kib, threads, descriptors } =
                self.env.resource_usage(process.pid)?;
            for (mean, value) in means.iter_mut().zip([pss_kib, threads, descriptors]) {
                *mean += value as f64 / containers as f64;
            }
        }
        Ok(means)
    }

    fn cpu_time(&self) -> Result<Duration> {
        if !self.env.is_cgroup_v2() {
            let usage = self.env.read("/sys/fs/cgroup/cpuacct/cpuacct.usage")?;
            return Ok(Duration::from_nanos(usage.trim().parse()?));
        }
        let stat = self.env.read("/sys/fs/cgroup/cpu.stat")?;
        let usage = stat.lines().find_map(|line| line.strip_prefix("usage_usec "));
        Ok(Duration::from_micros(usage.context("no usage")?.parse()?))
    }
}

fn streams() -> Io {
    Io { stdout: FIFOS[0].into(), stderr: FIFOS[1].into(), ..Io::default() }
}

pub fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

/// Mounts the fetched Redis and curl, and the host's C library, into a spec. Returns their directory.
pub fn mount_programs(spec: &mut Value) -> Result<String> {
    let bin = program_dir("redis")?.canonicalize()?;
    let mounts = spec["mounts"].as_array_mut().context("the spec has no mounts")?;
    for dir in
        bin.parent().into_iter().chain(["/lib", "/lib64"].map(Path::new)).filter(|dir| dir.exists())
    {
        mounts.push(
            json!({"type": "bind", "source": dir, "destination": dir, "options": ["rbind", "ro"]}),
        );
    }
    Ok(bin.display().to_string())
}
