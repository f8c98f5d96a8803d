//! Processes and cgroups in the sandbox.

use anyhow::{Context, Result};
use berth_integration::{Task, TestEnv, eventually};

pub const SIGKILL: u32 = 9;

pub const SIGTERM: u32 = 15;

/// How many processes in the sandbox have this command line.
pub fn count_of(env: &TestEnv, command: &str) -> usize {
    env.processes().iter().filter(|process| process.command == command).count()
}

/// Reads a file in the cgroup of a task created through the API.
pub fn cgroup_file(env: &TestEnv, class: &str, id: &str, file: &str) -> Result<String> {
    let controller = file.split('.').next().unwrap_or_default();
    let dir = env.cgroup_dir(controller, &env.cgroup_of(class, id));
    Ok(env.read(format!("{dir}/{file}"))?.trim().to_owned())
}

/// Moves a shared task's init into the nested cgroup `a/b`. Both levels have CPUs 0-1.
pub fn move_to_nested_cgroup(env: &TestEnv, task: &Task<'_>) -> Result<()> {
    let dir = env.cgroup_dir("cpuset", &env.cgroup_of("shared", &task.id));
    let prepare = "for at in a a/b; do mkdir $at; [ ! -e $at/tasks ] || { cat cpuset.mems >$at/cpuset.mems; echo 0-1 >$at/cpuset.cpus; }; done";
    env.sh(&format!("cd {dir}; {prepare}; echo {} >a/b/cgroup.procs", task.pid)).map(drop)
}

/// Waits until a process's container has a file.
pub fn await_file(env: &TestEnv, pid: u32, path: &str) -> Result<()> {
    eventually(|| env.read(format!("/proc/{pid}/root{path}"))).map(drop)
}

pub fn await_exit(env: &TestEnv, pid: u32) -> Result<()> {
    eventually(|| env.status(pid, "State").err().map(drop).context("the process still exists"))
}
