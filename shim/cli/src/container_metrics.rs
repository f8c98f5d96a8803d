//! The per-container metrics of `berth stats` and `berth metrics`, and how each is read.

use std::time::Duration;

use berth_cgroups::stats::{Resource, Usage};
use berth_io::StreamCounters;

use crate::counters::Counters;
use crate::inventory::Container;

/// What the metrics of one container are read from.
pub struct MetricSource<'a> {
    pub container: &'a Container,
    pub counters: Option<&'a Counters>,
}

pub struct Metric {
    /// The name without the prefix `berth_`. A counter's name ends in `_total`.
    pub name: &'static str,
    pub help: &'static str,
    /// Returns `None` if the value was not measured.
    pub read: fn(&MetricSource<'_>) -> Option<f64>,
}

/// Declares each metric as a constant, and the list `ALL`.
macro_rules! metrics {
    ($($constant:ident $name:literal $help:literal $read:expr;)*) => {
        $(pub const $constant: Metric = Metric { name: $name, help: $help, read: $read };)*
        pub const ALL: &[Metric] = &[$($constant),*];
    };
}

metrics! {
    CPUS "cpus" "CPUs that the container can run on."
        |it| Some(it.container.cpus()?.len() as f64);
    CPU "cpu_seconds_total" "CPU time of all its processes, execs included."
        |it| seconds(it.usage().cpu_time());
    THROTTLED "cpu_throttled_seconds_total" "Time for which its CPU quota, or its pod's, has throttled it."
        |it| seconds(it.throttled_time());
    MEMORY "memory_bytes" "Memory charged to it, page cache included."
        |it| number(it.usage().memory());
    PEAK "memory_peak_bytes" "The most memory that has been charged to it."
        |it| number(it.usage().memory_peak());
    LIMIT "memory_limit_bytes" "Its memory limit, if it has one."
        |it| number(it.usage().memory_limit());
    OOM_KILLS "oom_kills_total" "Its processes that the OOM killer has killed."
        |it| number(it.container.cgroup.oom_kills());
    PIDS "pids" "Its processes and threads."
        |it| number(it.usage().pids());
    READ "disk_read_bytes_total" "Bytes that it has read from block devices."
        |it| number(it.usage().disk_read());
    WRITTEN "disk_written_bytes_total" "Bytes that it has written to block devices."
        |it| number(it.usage().disk_written());
    CPU_PRESSURE "cpu_waiting_seconds_total" "Time in which some of its processes waited for a CPU."
        |it| seconds(it.usage().stall_time(Resource::Cpu));
    MEMORY_PRESSURE "memory_waiting_seconds_total" "Time in which some of its processes waited for memory."
        |it| seconds(it.usage().stall_time(Resource::Memory));
    IO_PRESSURE "io_waiting_seconds_total" "Time in which some of its processes waited for I/O."
        |it| seconds(it.usage().stall_time(Resource::Io));
    EXECS "execs_total" "Execs that have ended, or could not be started."
        |it| Some(it.counters?.execs.count as f64);
    EXEC_FAILURES "exec_failures_total" "Execs that could not be started, or whose status was not 0."
        |it| Some(it.counters?.execs.failures as f64);
    EXEC_CPU "exec_cpu_seconds_total" "CPU time of the execs that have ended."
        |it| Some(it.counters?.execs.cpu.as_secs_f64());
    EXEC_PEAK "exec_memory_peak_bytes" "The most memory that one process of an exec has had resident."
        |it| number(it.counters?.execs.peak_bytes);
    STDOUT "stdout_bytes_total" "Bytes read from its standard output."
        |it| Some(it.counters?.output[0]?.taken as f64);
    STDERR "stderr_bytes_total" "Bytes read from its standard error."
        |it| Some(it.counters?.output[1]?.taken as f64);
    DROPPED "output_dropped_bytes_total" "Bytes of output lost for lack of room, once for each destination."
        |it| it.sum_streams(|stream| stream.dropped);
    SPOOLED "output_spooled_bytes" "Bytes of output that are spooled until the container manager reads again."
        |it| it.sum_streams(|stream| stream.spooled);
}

/// The name and help text of a metric that `berth metrics` exports.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct MetricDescription {
    /// The full name, such as `berth_cpus`.
    pub name: String,
    /// The text of its `# HELP` line.
    pub help: &'static str,
}

/// Lists the per-container metrics in the order of export, except for `berth_container_info`.
pub fn metric_descriptions() -> impl Iterator<Item = MetricDescription> {
    ALL.iter().map(|it| MetricDescription { name: format!("berth_{}", it.name), help: it.help })
}

impl MetricSource<'_> {
    fn usage(&self) -> Usage<'_> {
        self.container.cgroup.usage()
    }

    /// The kernel counts throttling in the cgroup whose quota has run out.
    fn throttled_time(&self) -> Option<Duration> {
        let of_pod = self.container.pod_cgroup().and_then(|pod| pod.usage().throttled_time());
        self.usage().throttled_time().into_iter().chain(of_pod).reduce(Duration::saturating_add)
    }

    fn sum_streams(&self, field: fn(&StreamCounters) -> u64) -> Option<f64> {
        number(self.counters?.output.iter().flatten().map(field).reduce(u64::saturating_add))
    }
}

fn number(value: Option<u64>) -> Option<f64> {
    value.map(|value| value as f64)
}

/// Divides once, so that rounding adds no digits that the kernel's value did not have.
fn seconds(time: Option<Duration>) -> Option<f64> {
    time.map(|time| time.as_nanos() as f64 / 1e9)
}
