//! berth under real engines. Each test has a box of its own, and reads its results from the kernel.

mod adoption;
mod bad_input;
mod berth_hook;
mod cgroups;
mod command;
mod confinement;
mod delegate;
mod differential;
mod docker;
mod docker_commands;
mod doctor;
mod endurance;
mod execs;
mod exhaustion;
mod fairness;
mod faults;
mod hooks;
mod isolation;
mod kubernetes;
mod ledger;
mod limits;
mod log_files;
mod logger;
mod logs_command;
mod metrics;
mod nomad;
mod nomad_logs;
mod oom;
mod output;
mod packages;
mod placement;
mod pods;
mod pool;
mod protocol;
mod recovery;
mod rootfs;
mod setup;
mod spool;
mod statistics;
mod terminal;
mod tool;
mod topology;

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;

use anyhow::{Context, Result};
use berth_integration::{Bed, Task, eventually, patience};
use rustix::event::{PollFd, PollFlags, poll};
use serde_json::{Value, json};

const SIGKILL: u32 = 9;
const SIGTERM: u32 = 15;
const IDLE: &str = "exec sleep 600";
/// Prints the CPUs of the process that runs it.
const MASK: &str = "awk '/^Cpus_allowed_list/ {print $2}' /proc/self/status";

const MIB: u64 = 1 << 20;
/// Needs 64 MiB at once.
const GLUTTON: &str = "dd if=/dev/zero of=/dev/null bs=64M count=1";

/// `bed.spec(script)` under a limit of some MiB, without swap.
fn limited(bed: &Bed, script: &str, mebibytes: u64) -> Result<Value> {
    let mut spec = bed.spec(script)?;
    spec["linux"]["resources"]["memory"] =
        json!({"limit": mebibytes * MIB, "swap": mebibytes * MIB});
    Ok(spec)
}

/// How many processes in the box have this command line.
fn count_of(bed: &Bed, command: &str) -> usize {
    bed.processes().iter().filter(|process| process.command == command).count()
}

/// `bed.spec(script)` with annotations.
fn annotated(bed: &Bed, script: &str, annotations: &[(&str, &str)]) -> Result<Value> {
    let mut spec = bed.spec(script)?;
    for &(key, value) in annotations {
        spec["annotations"][key] = value.into();
    }
    Ok(spec)
}

/// A spec that reserves CPU 1, the only one that a bed has to give.
fn reserving(bed: &Bed, script: &str) -> Result<Value> {
    annotated(bed, script, &[("berth.cores", "1")])
}

/// How often to repeat something that should hold `count` times in a row. The guest is too slow.
fn rounds(count: usize) -> std::ops::Range<usize> {
    0..if berth_integration::is_guest() { count / 20 } else { count }
}

/// [`rounds`] of which there are `long` under `make soak`.
fn soak(short: usize, long: usize) -> std::ops::Range<usize> {
    let count = if std::env::var_os("BERTH_SOAK").is_some() { long } else { short };
    0..rounds(count).end.max(2)
}

/// The source of a test's random choices: `$BERTH_SEED`, or else 1.
fn seeded() -> fastrand::Rng {
    let seed = std::env::var("BERTH_SEED").ok().and_then(|seed| seed.parse().ok()).unwrap_or(1);
    println!("BERTH_SEED={seed}");
    fastrand::Rng::with_seed(seed)
}

/// Containers with this annotation share a shim.
const GROUP: (&str, &str) = ("io.containerd.runc.v2.group", "g");

/// A file of the cgroup that berth gives an API task of a class.
fn cgroup_file(bed: &Bed, class: &str, id: &str, file: &str) -> Result<String> {
    let controller = file.split('.').next().unwrap_or_default();
    let dir = bed.cgroup_dir(controller, &bed.cgroup_of(class, id));
    Ok(bed.read(format!("{dir}/{file}"))?.trim().to_owned())
}

/// Moves a shared task's init two cgroups down, each of which has CPUs 0-1.
fn nest(bed: &Bed, task: &Task<'_>) -> Result<()> {
    let dir = bed.cgroup_dir("cpuset", &bed.cgroup_of("shared", &task.id));
    let prepare = "for at in a a/b; do mkdir $at; [ ! -e $at/tasks ] || { cat cpuset.mems >$at/cpuset.mems; echo 0-1 >$at/cpuset.cpus; }; done";
    bed.sh(&format!("cd {dir}; {prepare}; echo {} >a/b/cgroup.procs", task.pid)).map(drop)
}

fn push(list: &mut Value, item: Value) {
    let mut items = list.as_array().cloned().unwrap_or_default();
    items.push(item);
    *list = items.into();
}

fn drop_namespace(spec: &mut Value, kind: &str) {
    if let Some(namespaces) = spec["linux"]["namespaces"].as_array_mut() {
        namespaces.retain(|namespace| namespace["type"] != kind);
    }
}

fn with_user_namespace(spec: &mut Value) {
    push(&mut spec["linux"]["namespaces"], json!({"type": "user"}));
    let map = json!([
        {"containerID": 0, "hostID": 100_000, "size": 1000},
        {"containerID": 1000, "hostID": 300_000, "size": 10},
    ]);
    (spec["linux"]["uidMappings"], spec["linux"]["gidMappings"]) = (map.clone(), map);
}

fn bind(source: &str, destination: &str, options: &[&str]) -> Value {
    json!({"type": "bind", "source": source, "destination": destination, "options": options})
}

/// Makes a FIFO in the box, and returns its path there.
fn fifo(bed: &Bed, name: &str) -> Result<String> {
    let path = format!("/run/tmp/{name}");
    rustix::fs::mkfifoat(rustix::fs::CWD, bed.path(&path), 0o700.into())?;
    Ok(path)
}

/// A FIFO's read end. Reads from it wait for as long as patience lasts.
struct Reader(File);

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.0.read(buffer) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                result => return result,
            }
            let limit = patience().try_into().ok();
            if poll(&mut [PollFd::new(&self.0, PollFlags::IN)], limit.as_ref())? == 0 {
                return Err(io::ErrorKind::TimedOut.into());
            }
        }
    }
}

/// Opens one without waiting for a writer.
fn reader(bed: &Bed, path: &str) -> Result<Reader> {
    Ok(Reader(File::options().read(true).custom_flags(libc::O_NONBLOCK).open(bed.path(path))?))
}

/// The output of `seq 1 last`.
fn numbers(last: u32) -> String {
    (1..=last).map(|number| format!("{number}\n")).collect()
}

/// Takes the marks of dropped output out of `text`, and returns the bytes that they count.
fn without_gaps(text: &str) -> Result<(Vec<&str>, usize)> {
    let mut parts = text.split("\n[berth: dropped ");
    let (mut kept, mut lost) = (Vec::from_iter(parts.next()), 0);
    for part in parts {
        let (count, rest) = part.split_once(" bytes of output]\n").context("a broken mark")?;
        lost += count.parse::<usize>()?;
        kept.push(rest);
    }
    Ok((kept, lost))
}

/// Waits until a process's container has a file.
fn await_file(bed: &Bed, pid: u32, path: &str) -> Result<()> {
    eventually(|| bed.read(format!("/proc/{pid}/root{path}"))).map(drop)
}

fn await_death(bed: &Bed, pid: u32) -> Result<()> {
    eventually(|| bed.status(pid, "State").err().map(drop).context("the process still exists"))
}

/// A script that makes `/tmp/ready`, and then runs `first` at SIGUSR1 and `second` at SIGUSR2.
fn on_signals(first: &str, second: &str) -> String {
    format!(
        "trap '{first}' USR1; trap '{second}' USR2; touch /tmp/ready; while :; do sleep 600 >&- 2>&- & wait; done"
    )
}

#[track_caller]
fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in {text:?}");
}
