//! Reads processes and threads from `/proc`. Any of them can exit between two reads.

use std::path::PathBuf;

use berth_config::CpuSet;
use berth_sys::{ProcStat, affinity};

/// The entry of the auxiliary vector that is nonzero after a privileged exec; see getauxval(3).
const AT_SECURE: usize = 23;

pub struct Process {
    pub pid: u32,
    pub name: String,
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// Every process except kernel threads, zombies and this one.
pub fn list() -> impl Iterator<Item = Process> {
    pids().filter(|&pid| pid != std::process::id()).filter_map(|pid| {
        let stat = ProcStat::read(pid).ok()??;
        let is_dead = stat.is_dead() && numeric_entries(format!("/proc/{pid}/task")).count() < 2;
        (!stat.is_kernel_thread() && !is_dead)
            .then(|| Process { pid, name: stat.name().to_owned() })
    })
}

pub fn pids() -> impl Iterator<Item = u32> {
    numeric_entries("/proc".into())
}

/// The id and the state of each thread of a process.
pub fn thread_stats(pid: u32) -> impl Iterator<Item = (u32, ProcStat)> {
    let read = move |tid| Some((tid, ProcStat::read(format_args!("{pid}/task/{tid}")).ok()??));
    numeric_entries(format!("/proc/{pid}/task")).filter_map(read)
}

/// The CPUs that any thread of a process can run on.
pub fn allowed_cpus(pid: u32) -> CpuSet {
    let masks =
        numeric_entries(format!("/proc/{pid}/task")).filter_map(|tid| affinity::get(tid).ok());
    Vec::from_iter(masks).iter().sum()
}

impl Process {
    /// Empty if its parent is outside this PID namespace, and `None` if it has exited itself.
    pub fn parent_name(&self) -> Option<String> {
        let parent = ProcStat::read(ProcStat::read(self.pid).ok()??.number(4)?).ok().flatten();
        Some(parent.map(|parent| parent.name().to_owned()).unwrap_or_default())
    }

    /// The target of its link `exe` or `cwd`. Empty if it has exited.
    pub fn link(&self, name: &str) -> PathBuf {
        std::fs::read_link(format!("/proc/{}/{name}", self.pid)).unwrap_or_default()
    }

    /// Whether its executable has the process's name, and it has our user ids and our pid, mount
    /// and user namespaces. A set-user-ID program is never trusted, since anyone can start one
    /// under any name.
    pub fn is_trusted(&self) -> bool {
        let program = self.link("exe");
        let program = program.file_name().unwrap_or_default().to_string_lossy();
        let auxv = std::fs::read(format!("/proc/{}/auxv", self.pid)).unwrap_or_default();
        let not_secure_exec = [AT_SECURE, 0].map(usize::to_ne_bytes).concat();
        let is_genuine = program.trim_end_matches(" (deleted)") == self.name
            && auxv.chunks(not_secure_exec.len()).any(|entry| entry == not_secure_exec);
        is_genuine && self.is_on_host()
    }

    /// Whether it has our user ids, and our pid, mount and user namespaces.
    pub fn is_on_host(&self) -> bool {
        let namespaces_and_uids = |pid| {
            let namespace = |kind| std::fs::read_link(format!("/proc/{pid}/ns/{kind}")).ok();
            let status = read(pid, "status").unwrap_or_default();
            let ids = status.lines().find(|line| line.starts_with("Uid:")).map(str::to_owned);
            (["pid", "mnt", "user"].map(namespace), ids)
        };
        namespaces_and_uids(self.pid) == namespaces_and_uids(std::process::id())
    }

    pub fn env_var(&self, name: &str) -> Option<String> {
        let environment = read(self.pid, "environ")?;
        let mut entries = environment.split('\0');
        entries.find_map(|entry| Some(entry.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
    }
}

fn numeric_entries(dir: String) -> impl Iterator<Item = u32> {
    let entries = std::fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

fn read(pid: u32, file: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&std::fs::read(format!("/proc/{pid}/{file}")).ok()?).into_owned())
}
