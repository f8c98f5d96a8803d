//! The totals that mean the same on cgroup v1 and v2. Each is read when it is asked for.

use std::time::Duration;

use super::files::{Files, field};
use crate::cgroup::Cgroup;
use crate::layout::Version;

/// v1 spells "no limit" as a number near the largest.
const UNLIMITED: u64 = 1 << 62;

/// What a cgroup's processes have used.
#[derive(Debug, Clone, Copy)]
pub struct Usage<'a>(&'a Cgroup);

/// What a process can be stalled on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Resource {
    /// A CPU.
    Cpu,
    /// Memory.
    Memory,
    /// Block I/O.
    Io,
}

impl Cgroup {
    /// What its processes have used.
    pub fn usage(&self) -> Usage<'_> {
        Usage(self)
    }
}

impl Usage<'_> {
    /// User and system time together.
    pub fn cpu_time(self) -> Option<Duration> {
        match self.0.version() {
            Version::V1 => self.number("cpuacct.usage").map(Duration::from_nanos),
            Version::V2 => self.entry("cpu.stat", "usage_usec").map(Duration::from_micros),
        }
    }

    /// The time for which the CFS quota has held it back.
    pub fn throttled_time(self) -> Option<Duration> {
        match self.0.version() {
            Version::V1 => self.entry("cpu.stat", "throttled_time").map(Duration::from_nanos),
            Version::V2 => self.entry("cpu.stat", "throttled_usec").map(Duration::from_micros),
        }
    }

    /// The bytes that are charged to it, page cache included.
    pub fn memory(self) -> Option<u64> {
        self.number(self.either("memory.usage_in_bytes", "memory.current"))
    }

    /// The most that [`memory`](Self::memory) has been.
    pub fn memory_peak(self) -> Option<u64> {
        self.number(self.either("memory.max_usage_in_bytes", "memory.peak"))
    }

    /// Its memory limit, if it has one.
    pub fn memory_limit(self) -> Option<u64> {
        self.number(self.either("memory.limit_in_bytes", "memory.max")).filter(|&it| it < UNLIMITED)
    }

    /// Its processes and threads.
    pub fn pids(self) -> Option<u64> {
        self.number("pids.current")
    }

    /// The bytes that it has read from block devices.
    pub fn disk_read(self) -> Option<u64> {
        self.disk("Read", "rbytes")
    }

    /// The bytes that it has written to block devices.
    pub fn disk_written(self) -> Option<u64> {
        self.disk("Write", "wbytes")
    }

    /// The time in which some of its processes waited for `resource`. A hybrid host has this too.
    pub fn stall_time(self, resource: Resource) -> Option<Duration> {
        let text = Files::new(self.0.unified_dir()).text(match resource {
            Resource::Cpu => "cpu.pressure",
            Resource::Memory => "memory.pressure",
            Resource::Io => "io.pressure",
        })?;
        field(text.lines().find(|line| line.starts_with("some"))?, "total")
            .map(Duration::from_micros)
    }

    /// With no device listed there is no telling whether the kernel counts, so that is `None`.
    fn disk(self, operation: &str, key: &str) -> Option<u64> {
        let bytes = |line: &str| match self.0.version() {
            Version::V1 => line.split_once(' ')?.1.strip_prefix(operation)?.trim().parse().ok(),
            Version::V2 => field(line, key),
        };
        // A device that is stacked on others, as with LVM, would count their bytes again.
        let is_stacked = |line: &str| {
            let below =
                format!("/sys/dev/block/{}/slaves", line.split(' ').next().unwrap_or_default());
            std::fs::read_dir(below).is_ok_and(|mut below| below.next().is_some())
        };
        let file = self.either("blkio.throttle.io_service_bytes_recursive", "io.stat");
        let text = self.files(file).text(file)?;
        text.lines()
            .filter_map(|line| bytes(line).filter(|_| !is_stacked(line)))
            .reduce(u64::saturating_add)
    }

    fn either(self, on_v1: &'static str, on_v2: &'static str) -> &'static str {
        if self.0.version() == Version::V1 { on_v1 } else { on_v2 }
    }

    /// On v1, a file is in the hierarchy that its name begins with.
    fn files(self, file: &str) -> Files {
        Files::new(file.split('.').next().and_then(|controller| self.0.dir(controller)))
    }

    fn number(self, file: &str) -> Option<u64> {
        self.files(file).number(file)
    }

    fn entry(self, file: &str, name: &str) -> Option<u64> {
        self.files(file).table(file).get(name)
    }
}
