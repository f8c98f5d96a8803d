//! Cgroup v1 files as containerd's metrics.

use std::path::PathBuf;

use containerd_shim_protos::cgroups::metrics::{
    BlkIOEntry, BlkIOStat, CPUStat, CPUUsage, HugetlbStat, MemoryEntry, MemoryOomControl,
    MemoryStat, Metrics, PidsStat, RdmaEntry, RdmaStat, Throttle,
};

use crate::cgroup::figures::{Files, copy_fields, rdma_stat};

/// `dir` gives the cgroup's directory for a controller.
pub fn read(dir: impl Fn(&str) -> Option<PathBuf>) -> Metrics {
    let files = |controller| Files::new(dir(controller));
    Metrics {
        cpu: cpu(&files("cpuacct"), &files("cpu")).into(),
        memory: files("memory").group(memory).into(),
        memory_oom_control: files("memory").group(oom_control).into(),
        pids: files("pids").group(pids).into(),
        blkio: files("blkio").group(block_io).into(),
        hugetlb: huge_pages(&files("hugetlb")),
        rdma: rdma_stat!(files("rdma")).into(),
        ..Metrics::default()
    }
}

/// Docker takes both `usage` and `throttling` for granted whenever `cpu` is there.
fn cpu(account: &Files, bandwidth: &Files) -> Option<CPUStat> {
    let usage = account.group(|files| {
        let ticks = files.table("cpuacct.stat");
        let nanoseconds = 1_000_000_000 / rustix::param::clock_ticks_per_second().max(1);
        let per_cpu = files.text("cpuacct.usage_percpu").unwrap_or_default();
        CPUUsage {
            total: files.or_unset("cpuacct.usage"),
            user: ticks.or_unset("user").saturating_mul(nanoseconds),
            kernel: ticks.or_unset("system").saturating_mul(nanoseconds),
            per_cpu: per_cpu.split_whitespace().filter_map(|time| time.parse().ok()).collect(),
            ..CPUUsage::default()
        }
    });
    let throttling = bandwidth.group(|files| {
        let table = files.table("cpu.stat");
        Throttle {
            periods: table.or_unset("nr_periods"),
            throttled_periods: table.or_unset("nr_throttled"),
            throttled_time: table.or_unset("throttled_time"),
            ..Throttle::default()
        }
    });
    (usage.is_some() || throttling.is_some()).then(|| CPUStat {
        usage: Some(usage.unwrap_or_default()).into(),
        throttling: Some(throttling.unwrap_or_default()).into(),
        ..CPUStat::default()
    })
}

/// ctr takes `usage` for granted whenever `memory` is there, and CRI subtracts from its limit.
fn memory(files: &Files) -> MemoryStat {
    let unlimited = MemoryEntry { limit: u64::MAX, ..MemoryEntry::default() };
    let entry = |prefix: &str| {
        files.group(|files| MemoryEntry {
            usage: files.or_unset(&format!("{prefix}.usage_in_bytes")),
            limit: files.number(&format!("{prefix}.limit_in_bytes")).unwrap_or(unlimited.limit),
            max: files.or_unset(&format!("{prefix}.max_usage_in_bytes")),
            failcnt: files.or_unset(&format!("{prefix}.failcnt")),
            ..MemoryEntry::default()
        })
    };
    let table = files.table("memory.stat");
    let mut stat = MemoryStat {
        usage: Some(entry("memory").unwrap_or_else(|| unlimited.clone())).into(),
        swap: entry("memory.memsw").into(),
        kernel: entry("memory.kmem").into(),
        kernel_tcp: entry("memory.kmem.tcp").into(),
        hierarchical_swap_limit: table.or_unset("hierarchical_memsw_limit"),
        pg_pg_in: table.or_unset("pgpgin"),
        pg_pg_out: table.or_unset("pgpgout"),
        pg_fault: table.or_unset("pgfault"),
        pg_maj_fault: table.or_unset("pgmajfault"),
        total_pg_pg_in: table.or_unset("total_pgpgin"),
        total_pg_pg_out: table.or_unset("total_pgpgout"),
        total_pg_fault: table.or_unset("total_pgfault"),
        total_pg_maj_fault: table.or_unset("total_pgmajfault"),
        ..MemoryStat::default()
    };
    copy_fields!(table => stat;
        cache rss rss_huge mapped_file dirty writeback inactive_anon active_anon inactive_file
        active_file unevictable hierarchical_memory_limit total_cache total_rss total_rss_huge
        total_mapped_file total_dirty total_writeback total_inactive_anon total_active_anon
        total_inactive_file total_active_file total_unevictable);
    stat
}

fn oom_control(files: &Files) -> MemoryOomControl {
    let (table, mut control) = (files.table("memory.oom_control"), MemoryOomControl::default());
    copy_fields!(table => control; oom_kill_disable under_oom oom_kill);
    control
}

/// In this message a limit of 0 means none.
fn pids(files: &Files) -> PidsStat {
    let limit = files.number("pids.max").filter(|&limit| limit != u64::MAX).unwrap_or(0);
    PidsStat { current: files.or_unset("pids.current"), limit, ..PidsStat::default() }
}

/// The message's other lists come from the CFQ scheduler, which Linux 5.0 removed.
fn block_io(files: &Files) -> BlkIOStat {
    let entries = |name: &str| {
        let text = files.text(&format!("blkio.throttle.{name}_recursive"));
        text.unwrap_or_default().lines().filter_map(block_io_entry).collect::<Vec<_>>()
    };
    let mut lists = [entries("io_service_bytes"), entries("io_serviced")];
    for device in lists[0].clone().chunk_by(|a, b| (a.major, a.minor) == (b.major, b.minor)) {
        let BlkIOEntry { major, minor, .. } = device[0];
        let Ok(path) = std::fs::read_link(format!("/sys/dev/block/{major}:{minor}")) else {
            continue;
        };
        let name = format!("/dev/{}", path.file_name().unwrap_or_default().display());
        let same = lists.iter_mut().flatten().filter(|it| (it.major, it.minor) == (major, minor));
        same.for_each(|entry| entry.device.clone_from(&name));
    }
    let [io_service_bytes_recursive, io_serviced_recursive] = lists;
    BlkIOStat { io_service_bytes_recursive, io_serviced_recursive, ..BlkIOStat::default() }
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

fn huge_pages(files: &Files) -> Vec<HugetlbStat> {
    let stat = |pagesize: String| {
        let number = |name| files.or_unset(&format!("hugetlb.{pagesize}.{name}"));
        let [usage, max, failcnt] = ["usage_in_bytes", "max_usage_in_bytes", "failcnt"].map(number);
        HugetlbStat { usage, max, failcnt, pagesize, ..HugetlbStat::default() }
    };
    files.huge_page_sizes(".usage_in_bytes").into_iter().map(stat).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_file_costs_only_its_own_figures() {
        let dir = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("memory.stat", "total_rss 1\nrss 2\n"),
            ("memory.memsw.max_usage_in_bytes", "3\n"),
            ("cpu.stat", "nr_throttled 4\n"),
            ("hugetlb.2MB.usage_in_bytes", "5\n"),
            ("hugetlb.2MB.failcnt", "6\n"),
            ("hugetlb.2MB.rsvd.usage_in_bytes", "0\n"),
            ("rdma.max", "mlx4_0 hca_handle=7 hca_object=max\n"),
        ] {
            std::fs::write(dir.path().join(file), text).unwrap();
        }
        let Metrics { memory, cpu, hugetlb, rdma, pids, blkio, memory_oom_control, .. } =
            read(|controller| (controller != "cpuacct").then(|| dir.path().to_owned()));
        assert_eq!([memory.total_rss, memory.rss, memory.swap.max], [1, 2, 3]);
        assert_eq!([memory.usage.limit, cpu.throttling.throttled_periods], [u64::MAX, 4]);
        assert_eq!(Vec::from_iter(hugetlb.iter().map(|it| (it.usage, it.failcnt))), [(5, 6)]);
        assert_eq!((rdma.limit[0].hca_handles, rdma.limit[0].hca_objects), (7, u32::MAX));
        assert!(cpu.usage.is_some() && memory.kernel.is_none() && memory_oom_control.is_none());
        assert!(pids.is_none() && blkio.is_none());
        assert_eq!(read(|_| None), Metrics::default());
    }
}
