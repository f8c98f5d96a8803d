//! The host's processes and threads, from `/proc`. Any of them can be gone by the next read.

use berth_config::CpuSet;
use berth_hooks::{Stat, affinity};

/// In the flags of `/proc/PID/stat`.
const KERNEL_THREAD: u64 = 0x0020_0000;

pub struct Process {
    pub pid: u32,
    pub name: String,
}

/// Every process that is neither the kernel's nor a zombie, except this one.
pub fn processes() -> impl Iterator<Item = Process> {
    numbers("/proc".into()).filter(|&pid| pid != std::process::id()).filter_map(|pid| {
        let stat = Stat::read(pid).ok()??;
        let is_dead = stat.is_dead() && numbers(format!("/proc/{pid}/task")).count() < 2;
        (stat.number(9)? & KERNEL_THREAD == 0 && !is_dead)
            .then(|| Process { pid, name: stat.name().to_owned() })
    })
}

/// The CPUs that any thread of a process can run on.
pub fn mask(pid: u32) -> CpuSet {
    let masks = numbers(format!("/proc/{pid}/task")).filter_map(|tid| affinity::get(tid).ok());
    Vec::from_iter(masks).iter().sum()
}

impl Process {
    /// The CPUs on which its threads last ran.
    pub fn last_cpus(&self) -> CpuSet {
        let cpu = |tid| {
            Some(Stat::read(format_args!("{}/task/{tid}", self.pid)).ok()??.number(39)? as u32)
        };
        numbers(format!("/proc/{}/task", self.pid)).filter_map(cpu).collect()
    }

    /// Whether it is the program that its name says, started by our user, and sees the processes and
    /// files that we see. Anyone can start a set-user-id program under any name.
    pub fn is_our_equal(&self) -> bool {
        let program = std::fs::read_link(format!("/proc/{}/exe", self.pid)).unwrap_or_default();
        let program = program.file_name().unwrap_or_default().to_string_lossy();
        let vector = std::fs::read(format!("/proc/{}/auxv", self.pid)).unwrap_or_default();
        let is_not_raised = [libc::AT_SECURE as usize, 0].map(usize::to_ne_bytes).concat();
        let is_genuine = program.trim_end_matches(" (deleted)") == self.name
            && vector.chunks(is_not_raised.len()).any(|entry| entry == is_not_raised);
        let standing = |pid| {
            let namespace = |kind| std::fs::read_link(format!("/proc/{pid}/ns/{kind}")).ok();
            let status = read(pid, "status").unwrap_or_default();
            let ids = status.lines().find(|line| line.starts_with("Uid:")).map(str::to_owned);
            (["pid", "mnt", "user"].map(namespace), ids)
        };
        is_genuine && standing(self.pid) == standing(std::process::id())
    }

    pub fn variable(&self, name: &str) -> Option<String> {
        let environment = read(self.pid, "environ")?;
        let mut entries = environment.split('\0');
        entries.find_map(|entry| Some(entry.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
    }
}

fn numbers(dir: String) -> impl Iterator<Item = u32> {
    let entries = std::fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

fn read(pid: u32, file: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&std::fs::read(format!("/proc/{pid}/{file}")).ok()?).into_owned())
}
