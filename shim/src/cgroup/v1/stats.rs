//! Cgroup v1 files as containerd's metrics. A group of figures that cannot be read is left out.

use std::path::Path;

use berth_hooks::cgroup::Cgroup;
use berth_hooks::files;
use containerd_shim_protos::cgroups::metrics::{
    BlkIOEntry, BlkIOStat, CPUStat, CPUUsage, HugetlbStat, MemoryEntry, MemoryOomControl,
    MemoryStat, Metrics, PidsStat, Throttle,
};

use crate::cgroup::{Table, copy_fields, huge_page_sizes, number};

pub fn read(cgroup: &Cgroup) -> Metrics {
    let memory_dir = cgroup.dir("memory");
    Metrics {
        cpu: cpu(cgroup).into(),
        memory: memory_dir.as_deref().and_then(memory).into(),
        memory_oom_control: memory_dir.as_deref().and_then(oom_control).into(),
        pids: cgroup.dir("pids").as_deref().and_then(pids).into(),
        blkio: cgroup.dir("blkio").as_deref().map(block_io).into(),
        hugetlb: cgroup.dir("hugetlb").as_deref().map(huge_pages).unwrap_or_default(),
        ..Metrics::default()
    }
}

/// Docker takes both `usage` and `throttling` for granted whenever `cpu` is there.
fn cpu(cgroup: &Cgroup) -> Option<CPUStat> {
    let dir = cgroup.dir("cpuacct")?;
    let mut usage = CPUUsage { total: number(&dir, "cpuacct.usage")?, ..CPUUsage::default() };
    if let Some(ticks) = Table::read(&dir, "cpuacct.stat") {
        let nanoseconds = 1_000_000_000 / rustix::param::clock_ticks_per_second().max(1);
        usage.user = ticks.or_zero("user").saturating_mul(nanoseconds);
        usage.kernel = ticks.or_zero("system").saturating_mul(nanoseconds);
    }
    let per_cpu = files::read(&dir.join("cpuacct.usage_percpu")).unwrap_or_default();
    usage.per_cpu = per_cpu.split_whitespace().filter_map(|time| time.parse().ok()).collect();

    let mut throttling = Throttle::default();
    if let Some(table) = cgroup.dir("cpu").and_then(|dir| Table::read(&dir, "cpu.stat")) {
        throttling.periods = table.or_zero("nr_periods");
        throttling.throttled_periods = table.or_zero("nr_throttled");
        throttling.throttled_time = table.or_zero("throttled_time");
    }
    Some(CPUStat {
        usage: Some(usage).into(),
        throttling: Some(throttling).into(),
        ..CPUStat::default()
    })
}

/// ctr takes `usage` for granted whenever `memory` is there.
fn memory(dir: &Path) -> Option<MemoryStat> {
    let entry = |prefix: &str| {
        let number = |name| number(dir, &format!("{prefix}.{name}"));
        Some(MemoryEntry {
            usage: number("usage_in_bytes")?,
            limit: number("limit_in_bytes").unwrap_or(u64::MAX),
            max: number("max_usage_in_bytes").unwrap_or(0),
            failcnt: number("failcnt").unwrap_or(0),
            ..MemoryEntry::default()
        })
    };
    let mut stat = MemoryStat {
        usage: Some(entry("memory")?).into(),
        swap: entry("memory.memsw").into(),
        kernel: entry("memory.kmem").into(),
        kernel_tcp: entry("memory.kmem.tcp").into(),
        ..MemoryStat::default()
    };
    if let Some(table) = Table::read(dir, "memory.stat") {
        copy_fields!(table => stat;
            cache rss rss_huge mapped_file dirty writeback inactive_anon active_anon inactive_file
            active_file unevictable hierarchical_memory_limit total_cache total_rss total_rss_huge
            total_mapped_file total_dirty total_writeback total_inactive_anon total_active_anon
            total_inactive_file total_active_file total_unevictable);
        stat.hierarchical_swap_limit = table.or_zero("hierarchical_memsw_limit");
        stat.pg_pg_in = table.or_zero("pgpgin");
        stat.pg_pg_out = table.or_zero("pgpgout");
        stat.pg_fault = table.or_zero("pgfault");
        stat.pg_maj_fault = table.or_zero("pgmajfault");
        stat.total_pg_pg_in = table.or_zero("total_pgpgin");
        stat.total_pg_pg_out = table.or_zero("total_pgpgout");
        stat.total_pg_fault = table.or_zero("total_pgfault");
        stat.total_pg_maj_fault = table.or_zero("total_pgmajfault");
    }
    Some(stat)
}

fn oom_control(dir: &Path) -> Option<MemoryOomControl> {
    let table = Table::read(dir, "memory.oom_control")?;
    let mut control = MemoryOomControl::default();
    copy_fields!(table => control; oom_kill_disable under_oom oom_kill);
    Some(control)
}

/// In this message a limit of 0 means none.
fn pids(dir: &Path) -> Option<PidsStat> {
    let limit = number(dir, "pids.max").filter(|&limit| limit != u64::MAX).unwrap_or(0);
    Some(PidsStat { current: number(dir, "pids.current")?, limit, ..PidsStat::default() })
}

fn block_io(dir: &Path) -> BlkIOStat {
    let entries = |name: &str| {
        let text = files::read(&dir.join(format!("blkio.throttle.{name}_recursive")));
        text.unwrap_or_default().lines().filter_map(block_io_entry).collect()
    };
    BlkIOStat {
        io_service_bytes_recursive: entries("io_service_bytes"),
        io_serviced_recursive: entries("io_serviced"),
        ..BlkIOStat::default()
    }
}

/// From a line such as `8:0 Read 4096`.
fn block_io_entry(line: &str) -> Option<BlkIOEntry> {
    let mut words = line.split([':', ' ']);
    Some(BlkIOEntry {
        major: words.next()?.parse().ok()?,
        minor: words.next()?.parse().ok()?,
        op: words.next()?.to_owned(),
        value: words.next()?.parse().ok()?,
        ..BlkIOEntry::default()
    })
}

fn huge_pages(dir: &Path) -> Vec<HugetlbStat> {
    let stat = |pagesize: String| {
        let number = |name| number(dir, &format!("hugetlb.{pagesize}.{name}"));
        let (usage, max) = (number("usage_in_bytes")?, number("max_usage_in_bytes")?);
        let failcnt = number("failcnt")?;
        Some(HugetlbStat { usage, max, failcnt, pagesize, ..HugetlbStat::default() })
    };
    huge_page_sizes(dir, ".usage_in_bytes").into_iter().filter_map(stat).collect()
}
