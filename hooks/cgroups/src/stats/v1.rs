//! The statistics of cgroup v1. Documentation/admin-guide/cgroup-v1 describes the files.

use std::path::PathBuf;

use super::common::{self, Pids, Rdma};
use super::files::{Files, Table};

/// Each controller's statistics; `None` if none of its files could be read.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Stats {
    /// CPU time.
    pub cpuacct: Option<Cpuacct>,
    /// `cpu.stat`.
    pub cpu: Option<Table>,
    /// Memory.
    pub memory: Option<Memory>,
    /// `memory.oom_control`.
    pub oom_control: Option<Table>,
    /// Processes and threads.
    pub pids: Option<Pids>,
    /// Block I/O.
    pub blkio: Option<Blkio>,
    /// Huge pages, by size.
    pub hugetlb: Vec<Hugetlb>,
    /// RDMA resources.
    pub rdma: Option<Rdma>,
}

/// CPU time, in nanoseconds.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Cpuacct {
    /// `cpuacct.usage`.
    pub total: Option<u64>,
    /// From `cpuacct.stat`.
    pub user: Option<u64>,
    /// From `cpuacct.stat`.
    pub system: Option<u64>,
    /// `cpuacct.usage_percpu`.
    pub per_cpu: Vec<u64>,
}

/// The memory controller.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Memory {
    /// `memory.stat`.
    pub stat: Table,
    /// `memory.*`.
    pub memory: Option<MemoryCounter>,
    /// `memory.memsw.*`: memory and swap together.
    pub memsw: Option<MemoryCounter>,
    /// `memory.kmem.*`.
    pub kmem: Option<MemoryCounter>,
    /// `memory.kmem.tcp.*`.
    pub kmem_tcp: Option<MemoryCounter>,
}

/// One kind of memory.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct MemoryCounter {
    /// `usage_in_bytes`.
    pub usage: Option<u64>,
    /// `limit_in_bytes`.
    pub limit: Option<u64>,
    /// `max_usage_in_bytes`.
    pub max_usage: Option<u64>,
    /// `failcnt`.
    pub failcnt: Option<u64>,
}

/// The blkio controller's throttling statistics. Its others came from CFQ, which Linux 5.0 removed.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Blkio {
    /// `blkio.throttle.io_service_bytes_recursive`.
    pub service_bytes: Vec<BlkioEntry>,
    /// `blkio.throttle.io_serviced_recursive`.
    pub serviced: Vec<BlkioEntry>,
}

/// A line such as `8:0 Read 4096`.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct BlkioEntry {
    /// The device's major number.
    pub major: u64,
    /// Its minor number.
    pub minor: u64,
    /// Its path, such as `/dev/sda`.
    pub device: Option<String>,
    /// `Read`, `Write` and so on.
    pub operation: String,
    /// Bytes or operations.
    pub value: u64,
}

/// The huge pages of one size.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Hugetlb {
    /// Such as `2MB`.
    pub page_size: String,
    /// `usage_in_bytes`.
    pub usage: Option<u64>,
    /// `max_usage_in_bytes`.
    pub max_usage: Option<u64>,
    /// `failcnt`.
    pub failcnt: Option<u64>,
}

impl Stats {
    /// `dir` gives the cgroup's directory for a controller.
    pub fn read(dir: impl Fn(&str) -> Option<PathBuf>) -> Self {
        let files = |controller| Files::new(dir(controller));
        Self {
            cpuacct: files("cpuacct").group(cpuacct),
            cpu: files("cpu").group(|files| files.table("cpu.stat")),
            memory: files("memory").group(memory),
            oom_control: files("memory").group(|files| files.table("memory.oom_control")),
            pids: files("pids").group(common::pids),
            blkio: files("blkio").group(blkio),
            hugetlb: hugetlb(&files("hugetlb")),
            rdma: files("rdma").group(common::rdma),
        }
    }
}

fn cpuacct(files: &Files) -> Cpuacct {
    let ticks = files.table("cpuacct.stat");
    let tick = 1_000_000_000 / rustix::param::clock_ticks_per_second().max(1);
    let time = |name| ticks.get(name).map(|ticks| ticks.saturating_mul(tick));
    let per_cpu = files.text("cpuacct.usage_percpu").unwrap_or_default();
    Cpuacct {
        total: files.number("cpuacct.usage"),
        user: time("user"),
        system: time("system"),
        per_cpu: per_cpu.split_whitespace().filter_map(|time| time.parse().ok()).collect(),
    }
}

fn memory(files: &Files) -> Memory {
    let counter = |prefix: &str| {
        files.group(|files| MemoryCounter {
            usage: files.number(&format!("{prefix}.usage_in_bytes")),
            limit: files.number(&format!("{prefix}.limit_in_bytes")),
            max_usage: files.number(&format!("{prefix}.max_usage_in_bytes")),
            failcnt: files.number(&format!("{prefix}.failcnt")),
        })
    };
    Memory {
        stat: files.table("memory.stat"),
        memory: counter("memory"),
        memsw: counter("memory.memsw"),
        kmem: counter("memory.kmem"),
        kmem_tcp: counter("memory.kmem.tcp"),
    }
}

fn blkio(files: &Files) -> Blkio {
    let entries = |name: &str| {
        let text = files.text(&format!("blkio.throttle.{name}_recursive"));
        text.unwrap_or_default().lines().filter_map(blkio_entry).collect::<Vec<_>>()
    };
    let mut blkio =
        Blkio { service_bytes: entries("io_service_bytes"), serviced: entries("io_serviced") };
    let mut devices = Vec::from_iter(blkio.service_bytes.iter().map(|it| (it.major, it.minor)));
    devices.dedup();
    for (major, minor) in devices {
        let Ok(link) = std::fs::read_link(format!("/sys/dev/block/{major}:{minor}")) else {
            continue;
        };
        let path = format!("/dev/{}", link.file_name().unwrap_or_default().display());
        let entries = blkio.service_bytes.iter_mut().chain(&mut blkio.serviced);
        let entries = entries.filter(|it| (it.major, it.minor) == (major, minor));
        entries.for_each(|entry| entry.device = Some(path.clone()));
    }
    blkio
}

fn blkio_entry(line: &str) -> Option<BlkioEntry> {
    let mut words = line.split([':', ' ']);
    Some(BlkioEntry {
        major: words.next()?.parse().ok()?,
        minor: words.next()?.parse().ok()?,
        device: None,
        operation: words.next()?.to_owned(),
        value: words.next()?.parse().ok()?,
    })
}

fn hugetlb(files: &Files) -> Vec<Hugetlb> {
    let read = |page_size: String| {
        let number = |name| files.number(&format!("hugetlb.{page_size}.{name}"));
        let [usage, max_usage, failcnt] =
            ["usage_in_bytes", "max_usage_in_bytes", "failcnt"].map(number);
        Hugetlb { page_size, usage, max_usage, failcnt }
    };
    files.huge_page_sizes(".usage_in_bytes").into_iter().map(read).collect()
}
