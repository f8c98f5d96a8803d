//! `io.containerd.cgroups.v1.Metrics`.

use berth_cgroups::stats::v1::{Blkio, BlkioEntry, Cpuacct, Hugetlb, Memory, MemoryCounter, Stats};
use berth_cgroups::stats::{Pids, Table};
use containerd_shim_protos::cgroups::metrics::{
    BlkIOEntry, BlkIOStat, CPUStat, CPUUsage, HugetlbStat, MemoryEntry, MemoryOomControl,
    MemoryStat, Metrics, PidsStat, RdmaEntry, RdmaStat, Throttle,
};

use super::macros::{copy_fields, rdma_stat};

pub fn metrics(stats: Stats) -> Metrics {
    Metrics {
        cpu: cpu(stats.cpuacct, stats.cpu).into(),
        memory: stats.memory.map(memory).into(),
        memory_oom_control: stats.oom_control.map(oom_control).into(),
        pids: stats.pids.map(pids).into(),
        blkio: stats.blkio.map(block_io).into(),
        hugetlb: stats.hugetlb.into_iter().map(huge_pages).collect(),
        rdma: stats.rdma.map(|rdma| rdma_stat!(rdma)).into(),
        ..Metrics::default()
    }
}

/// dockerd dereferences both `usage` and `throttling` whenever `cpu` is there (`statsV1`).
fn cpu(cpuacct: Option<Cpuacct>, table: Option<Table>) -> Option<CPUStat> {
    let usage = cpuacct.map(|cpuacct| CPUUsage {
        total: cpuacct.total.unwrap_or(0),
        user: cpuacct.user.unwrap_or(0),
        kernel: cpuacct.system.unwrap_or(0),
        per_cpu: cpuacct.per_cpu,
        ..CPUUsage::default()
    });
    let throttling = table.map(|table| Throttle {
        periods: table.get("nr_periods").unwrap_or(0),
        throttled_periods: table.get("nr_throttled").unwrap_or(0),
        throttled_time: table.get("throttled_time").unwrap_or(0),
        ..Throttle::default()
    });
    (usage.is_some() || throttling.is_some()).then(|| CPUStat {
        usage: Some(usage.unwrap_or_default()).into(),
        throttling: Some(throttling.unwrap_or_default()).into(),
        ..CPUStat::default()
    })
}

/// ctr dereferences `usage` whenever `memory` is there. containerd's CRI plugin subtracts from its
/// limit (`getAvailableBytes`), so an unknown limit goes as none.
fn memory(memory: Memory) -> MemoryStat {
    let entry = |counter: MemoryCounter| MemoryEntry {
        usage: counter.usage.unwrap_or(0),
        limit: counter.limit.unwrap_or(u64::MAX),
        max: counter.max_usage.unwrap_or(0),
        failcnt: counter.failcnt.unwrap_or(0),
        ..MemoryEntry::default()
    };
    let unlimited = MemoryEntry { limit: u64::MAX, ..MemoryEntry::default() };
    let table = memory.stat;
    let line = |name| table.get(name).unwrap_or(0);
    let mut stat = MemoryStat {
        usage: Some(memory.memory.map_or(unlimited, entry)).into(),
        swap: memory.memsw.map(entry).into(),
        kernel: memory.kmem.map(entry).into(),
        kernel_tcp: memory.kmem_tcp.map(entry).into(),
        hierarchical_swap_limit: line("hierarchical_memsw_limit"),
        pg_pg_in: line("pgpgin"),
        pg_pg_out: line("pgpgout"),
        pg_fault: line("pgfault"),
        pg_maj_fault: line("pgmajfault"),
        total_pg_pg_in: line("total_pgpgin"),
        total_pg_pg_out: line("total_pgpgout"),
        total_pg_fault: line("total_pgfault"),
        total_pg_maj_fault: line("total_pgmajfault"),
        ..MemoryStat::default()
    };
    copy_fields!(table => stat;
        cache rss rss_huge mapped_file dirty writeback inactive_anon active_anon inactive_file
        active_file unevictable hierarchical_memory_limit total_cache total_rss total_rss_huge
        total_mapped_file total_dirty total_writeback total_inactive_anon total_active_anon
        total_inactive_file total_active_file total_unevictable);
    stat
}

fn oom_control(table: Table) -> MemoryOomControl {
    let mut control = MemoryOomControl::default();
    copy_fields!(table => control; oom_kill_disable under_oom oom_kill);
    control
}

/// In this message a limit of 0 means none.
fn pids(pids: Pids) -> PidsStat {
    let limit = pids.max.filter(|&limit| limit != u64::MAX).unwrap_or(0);
    PidsStat { current: pids.current.unwrap_or(0), limit, ..PidsStat::default() }
}

fn block_io(blkio: Blkio) -> BlkIOStat {
    let entry = |entry: BlkioEntry| BlkIOEntry {
        major: entry.major,
        minor: entry.minor,
        device: entry.device.unwrap_or_default(),
        op: entry.operation,
        value: entry.value,
        ..BlkIOEntry::default()
    };
    BlkIOStat {
        io_service_bytes_recursive: blkio.service_bytes.into_iter().map(entry).collect(),
        io_serviced_recursive: blkio.serviced.into_iter().map(entry).collect(),
        ..BlkIOStat::default()
    }
}

fn huge_pages(pages: Hugetlb) -> HugetlbStat {
    HugetlbStat {
        usage: pages.usage.unwrap_or(0),
        max: pages.max_usage.unwrap_or(0),
        failcnt: pages.failcnt.unwrap_or(0),
        pagesize: pages.page_size,
        ..HugetlbStat::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_file_costs_only_its_own_statistics() {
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
            metrics(Stats::read(|controller| {
                (controller != "cpuacct").then(|| dir.path().to_owned())
            }));
        assert_eq!([memory.total_rss, memory.rss, memory.swap.max], [1, 2, 3]);
        assert_eq!([memory.usage.limit, cpu.throttling.throttled_periods], [u64::MAX, 4]);
        assert_eq!(Vec::from_iter(hugetlb.iter().map(|it| (it.usage, it.failcnt))), [(5, 6)]);
        assert_eq!((rdma.limit[0].hca_handles, rdma.limit[0].hca_objects), (7, u32::MAX));
        assert!(cpu.usage.is_some() && memory.kernel.is_none() && memory_oom_control.is_none());
        assert!(pids.is_none() && blkio.is_none());
        assert_eq!(metrics(Stats::read(|_| None)), Metrics::default());
    }
}
