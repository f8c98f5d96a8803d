//! Processes and cgroups in the box.

use anyhow::{Context, Result};
use berth_integration::{Bed, Task, eventually};

pub const SIGKILL: u32 = 9;

pub const SIGTERM: u32 = 15;

/// How many processes in the box have this command line.
pub fn count_of(bed: &Bed, command: &str) -> usize {
    bed.processes().iter().filter(|process| process.command == command).count()
}

/// A file of the cgroup that berth gives an API task of a class.
pub fn cgroup_file(bed: &Bed, class: &str, id: &str, file: &str) -> Result<String> {
    let controller = file.split('.').next().unwrap_or_default();
    let dir = bed.cgroup_dir(controller, &bed.cgroup_of(class, id));
    Ok(bed.read(format!("{dir}/{file}"))?.trim().to_owned())
}

/// Moves a shared task's init two cgroups down, each of which has CPUs 0-1.
pub fn nest(bed: &Bed, task: &Task<'_>) -> Result<()> {
    let dir = bed.cgroup_dir("cpuset", &bed.cgroup_of("shared", &task.id));
    let prepare = "for at in a a/b; do mkdir $at; [ ! -e $at/tasks ] || { cat cpuset.mems >$at/cpuset.mems; echo 0-1 >$at/cpuset.cpus; }; done";
    bed.sh(&format!("cd {dir}; {prepare}; echo {} >a/b/cgroup.procs", task.pid)).map(drop)
}

/// Waits until a process's container has a file.
pub fn await_file(bed: &Bed, pid: u32, path: &str) -> Result<()> {
    eventually(|| bed.read(format!("/proc/{pid}/root{path}"))).map(drop)
}

pub fn await_death(bed: &Bed, pid: u32) -> Result<()> {
    eventually(|| bed.status(pid, "State").err().map(drop).context("the process still exists"))
}
