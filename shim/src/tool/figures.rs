//! The figures that `berth stats` and `berth metrics` give, and where each comes from.

use berth_hooks::cgroup::{Cgroup, Version};

use super::inventory::Container;
use crate::cgroup::{Files, controls, field};
use crate::stdio::Tally;
use crate::task::Account;

/// v1 spells "no limit" as a number near the largest.
const UNLIMITED: u64 = 1 << 62;

/// One container, at one moment.
pub struct Subject<'a> {
    pub container: &'a Container,
    pub account: Option<&'a Account>,
}

pub struct Figure {
    /// Without `berth_`. That of a counter ends in `_total`.
    pub name: &'static str,
    pub help: &'static str,
    /// `None` for what was not measured.
    pub read: fn(&Subject<'_>) -> Option<f64>,
}

/// Declares each figure as a constant, and all of them as a list.
macro_rules! figures {
    ($($constant:ident $name:literal $help:literal $read:expr;)*) => {
        $(pub const $constant: Figure = Figure { name: $name, help: $help, read: $read };)*
        pub const ALL: &[Figure] = &[$($constant),*];
    };
}

figures! {
    CPUS "cpus" "CPUs that the container can run on."
        |it| Some(it.container.cpus()?.len() as f64);
    CPU "cpu_seconds_total" "CPU time of all its processes, execs included."
        |it| it.either(|v1| per(1e9, v1.number("cpuacct.usage")), |v2| per(1e6, v2.entry("cpu.stat", "usage_usec")));
    THROTTLED "cpu_throttled_seconds_total" "Time for which its quota has held it back."
        |it| it.either(|v1| per(1e9, v1.entry("cpu.stat", "throttled_time")), |v2| per(1e6, v2.entry("cpu.stat", "throttled_usec")));
    MEMORY "memory_bytes" "Memory charged to it, page cache included."
        |it| it.number("memory.usage_in_bytes", "memory.current");
    PEAK "memory_peak_bytes" "The most memory that has been charged to it."
        |it| it.number("memory.max_usage_in_bytes", "memory.peak");
    LIMIT "memory_limit_bytes" "Its memory limit, if it has one."
        |it| it.number("memory.limit_in_bytes", "memory.max").filter(|&limit| limit < UNLIMITED as f64);
    OOM_KILLS "oom_kills_total" "Its processes that the OOM killer has taken."
        |it| per(1.0, controls(&it.container.cgroup).oom_kills());
    PIDS "pids" "Its processes and threads."
        |it| it.number("pids.current", "pids.current");
    READ "disk_read_bytes_total" "Bytes that it has read from block devices."
        |it| it.disk("Read", "rbytes");
    WRITTEN "disk_written_bytes_total" "Bytes that it has written to block devices."
        |it| it.disk("Write", "wbytes");
    CPU_PRESSURE "cpu_waiting_seconds_total" "Time in which some of its processes waited for a CPU."
        |it| it.pressure("cpu.pressure");
    MEMORY_PRESSURE "memory_waiting_seconds_total" "Time in which some of its processes waited for memory."
        |it| it.pressure("memory.pressure");
    IO_PRESSURE "io_waiting_seconds_total" "Time in which some of its processes waited for I/O."
        |it| it.pressure("io.pressure");
    EXECS "execs_total" "Execs that have ended, or could not be started."
        |it| Some(it.account?.execs.count as f64);
    EXEC_FAILURES "exec_failures_total" "Execs that could not be started, or whose status was not 0."
        |it| Some(it.account?.execs.failures as f64);
    EXEC_CPU "exec_cpu_seconds_total" "CPU time of the execs that have ended."
        |it| Some(it.account?.execs.cpu.as_secs_f64());
    EXEC_PEAK "exec_memory_peak_bytes" "The most memory that one process of an exec has had resident."
        |it| per(1.0, it.account?.execs.peak_bytes);
    STDOUT "stdout_bytes_total" "Bytes read from its standard output."
        |it| Some(it.account?.output[0]?.taken as f64);
    STDERR "stderr_bytes_total" "Bytes read from its standard error."
        |it| Some(it.account?.output[1]?.taken as f64);
    DROPPED "output_dropped_bytes_total" "Bytes of output lost for lack of room, once for each destination."
        |it| it.output(|tally| tally.dropped);
    SPOOLED "output_spooled_bytes" "Bytes of output that are held until the engine returns."
        |it| it.output(|tally| tally.spooled);
}

/// A cgroup's files, each in the hierarchy that its name begins with.
struct Reader<'a>(&'a Cgroup);

impl Reader<'_> {
    fn files(&self, file: &str) -> Files {
        Files::new(file.split('.').next().and_then(|controller| self.0.dir(controller)))
    }

    fn number(&self, file: &str) -> Option<u64> {
        self.files(file).number(file)
    }

    fn entry(&self, file: &str, name: &str) -> Option<u64> {
        self.files(file).table(file).get(name)
    }

    /// The sum over a file's devices. One that is stacked on others would count their bytes again.
    fn sum(&self, file: &str, figure: impl Fn(&str) -> Option<u64>) -> Option<u64> {
        let is_stacked = |line: &str| {
            let below =
                format!("/sys/dev/block/{}/slaves", line.split(' ').next().unwrap_or_default());
            std::fs::read_dir(below).is_ok_and(|mut below| below.next().is_some())
        };
        let text = self.files(file).text(file)?;
        text.lines()
            .filter_map(|line| figure(line).filter(|_| !is_stacked(line)))
            .reduce(u64::saturating_add)
    }
}

impl Subject<'_> {
    fn either<T>(&self, v1: impl FnOnce(Reader<'_>) -> T, v2: impl FnOnce(Reader<'_>) -> T) -> T {
        let cgroup = &self.container.cgroup;
        match cgroup.layout().version() {
            Version::V1 => v1(Reader(cgroup)),
            Version::V2 => v2(Reader(cgroup)),
        }
    }

    fn number(&self, v1_file: &str, v2_file: &str) -> Option<f64> {
        per(1.0, self.either(|v1| v1.number(v1_file), |v2| v2.number(v2_file)))
    }

    /// With no device listed, there is no telling whether the kernel counts.
    fn disk(&self, operation: &str, key: &str) -> Option<f64> {
        let on_v1 =
            |line: &str| line.split_once(' ')?.1.strip_prefix(operation)?.trim().parse().ok();
        let v1 = |v1: Reader<'_>| v1.sum("blkio.throttle.io_service_bytes_recursive", on_v1);
        per(1.0, self.either(v1, |v2| v2.sum("io.stat", |line| field(line, key))))
    }

    /// A hybrid host has these too.
    fn pressure(&self, file: &str) -> Option<f64> {
        per(1e6, Files::new(self.container.cgroup.unified_dir()).field(file, "some", "total"))
    }

    fn output(&self, part: fn(&Tally) -> u64) -> Option<f64> {
        per(1.0, self.account?.output.iter().flatten().map(part).reduce(u64::saturating_add))
    }
}

fn per(unit: f64, value: Option<u64>) -> Option<f64> {
    value.map(|value| value as f64 / unit)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_manual_lists_every_figure() {
        let rows = super::ALL.iter().map(|it| format!("| `berth_{}` | {} |\n", it.name, it.help));
        let rows = String::from_iter(rows);
        assert!(include_str!("../../../docs/metrics.md").contains(&format!("{rows}\n")), "{rows}");
    }
}
