//! The statistics of cgroup v2. Documentation/admin-guide/cgroup-v2.rst describes the files.

use std::path::Path;

use super::common::{self, Pids, Rdma};
use super::files::{Files, Table, field};

/// Each controller's statistics; `None` if none of its files could be read.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Stats {
    /// CPU time and throttling.
    pub cpu: Option<Cpu>,
    /// Memory.
    pub memory: Option<Memory>,
    /// `memory.events`.
    pub memory_events: Option<Table>,
    /// Processes and threads.
    pub pids: Option<Pids>,
    /// Block I/O.
    pub io: Option<Io>,
    /// Huge pages, by size.
    pub hugetlb: Vec<Hugetlb>,
    /// RDMA resources.
    pub rdma: Option<Rdma>,
}

/// The cpu controller.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Cpu {
    /// `cpu.stat`.
    pub stat: Table,
    /// `cpu.pressure`.
    pub pressure: Option<Pressure>,
}

/// The memory controller. The largest number stands for no limit.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Memory {
    /// `memory.stat`.
    pub stat: Table,
    /// `memory.current`.
    pub current: Option<u64>,
    /// `memory.max`.
    pub max: Option<u64>,
    /// `memory.peak`.
    pub peak: Option<u64>,
    /// `memory.swap.current`.
    pub swap_current: Option<u64>,
    /// `memory.swap.max`.
    pub swap_max: Option<u64>,
    /// `memory.swap.peak`.
    pub swap_peak: Option<u64>,
    /// `memory.pressure`.
    pub pressure: Option<Pressure>,
}

/// The io controller.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Io {
    /// `io.stat`.
    pub devices: Vec<IoDevice>,
    /// `io.pressure`.
    pub pressure: Option<Pressure>,
}

/// One line of `io.stat`.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct IoDevice {
    /// The device's major number.
    pub major: u64,
    /// Its minor number.
    pub minor: u64,
    /// Bytes read.
    pub rbytes: u64,
    /// Bytes written.
    pub wbytes: u64,
    /// Read operations.
    pub rios: u64,
    /// Write operations.
    pub wios: u64,
}

/// The huge pages of one size.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Hugetlb {
    /// Such as `2MB`.
    pub page_size: String,
    /// Bytes in use.
    pub current: Option<u64>,
    /// The limit in bytes.
    pub max: Option<u64>,
    /// The allocations that the limit has refused.
    pub failures: Option<u64>,
}

/// Pressure stall information; see Documentation/accounting/psi.rst.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Pressure {
    /// While some tasks were stalled.
    pub some: Option<Stall>,
    /// While all were.
    pub full: Option<Stall>,
}

/// One line of a pressure file.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Stall {
    /// Percent of the last 10 seconds.
    pub avg10: f64,
    /// Of the last minute.
    pub avg60: f64,
    /// Of the last five minutes.
    pub avg300: f64,
    /// Microseconds in all.
    pub total: u64,
}

impl Stats {
    /// `dir` is the cgroup's directory.
    pub fn read(dir: &Path) -> Self {
        let files = Files::new(dir.to_owned());
        // `memory.pressure` exists even without the controller, so it alone makes no group.
        let memory = files
            .group(memory)
            .map(|it| Memory { pressure: pressure(&files, "memory.pressure"), ..it });
        Self {
            cpu: files.group(|files| Cpu {
                stat: files.table("cpu.stat"),
                pressure: pressure(files, "cpu.pressure"),
            }),
            memory,
            memory_events: files.group(|files| files.table("memory.events")),
            pids: files.group(common::pids),
            io: files.group(io),
            hugetlb: hugetlb(&files),
            rdma: files.group(common::rdma),
        }
    }
}

fn memory(files: &Files) -> Memory {
    Memory {
        stat: files.table("memory.stat"),
        current: files.number("memory.current"),
        max: files.number("memory.max"),
        peak: files.number("memory.peak"),
        swap_current: files.number("memory.swap.current"),
        swap_max: files.number("memory.swap.max"),
        swap_peak: files.number("memory.swap.peak"),
        pressure: None,
    }
}

fn io(files: &Files) -> Io {
    let device = |line: &str| {
        let (major, minor) = line.split(' ').next()?.split_once(':')?;
        Some(IoDevice {
            major: major.parse().ok()?,
            minor: minor.parse().ok()?,
            rbytes: field(line, "rbytes")?,
            wbytes: field(line, "wbytes")?,
            rios: field(line, "rios")?,
            wios: field(line, "wios")?,
        })
    };
    let devices = files.text("io.stat").unwrap_or_default().lines().filter_map(device).collect();
    Io { devices, pressure: pressure(files, "io.pressure") }
}

fn hugetlb(files: &Files) -> Vec<Hugetlb> {
    let read = |page_size: String| {
        let file = |name| format!("hugetlb.{page_size}.{name}");
        let (current, max) = (files.number(&file("current")), files.number(&file("max")));
        let failures = files.table(&file("events")).get("max");
        Hugetlb { page_size, current, max, failures }
    };
    files.huge_page_sizes(".current").into_iter().map(read).collect()
}

fn pressure(files: &Files, file: &str) -> Option<Pressure> {
    let text = files.text(file)?;
    let stall = |kind: &str| {
        let line = text.lines().find(|line| line.starts_with(kind))?;
        Some(Stall {
            avg10: field(line, "avg10")?,
            avg60: field(line, "avg60")?,
            avg300: field(line, "avg300")?,
            total: field(line, "total")?,
        })
    };
    Some(Pressure { some: stall("some"), full: stall("full") })
}
