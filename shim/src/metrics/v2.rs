//! `io.containerd.cgroups.v2.Metrics`.

use berth_cgroups::stats::v2::{Cpu, Hugetlb, Io, IoDevice, Memory, Pressure, Stall, Stats};
use berth_cgroups::stats::{Pids, Table};
use containerd_shim_protos::cgroups_v2::metrics::{
    CPUStat, HugeTlbStat, IOEntry, IOStat, MemoryEvents, MemoryStat, Metrics, PSIData, PSIStats,
    PidsStat, RdmaEntry, RdmaStat,
};

use super::macros::{copy_fields, rdma_stat};

/// The numbers of the fields of `MemoryStat` that containerd-shim-protos lacks.
const NEWER_FIELDS: [(u32, &str); 4] = [
    (39, "workingset_refault_anon"),
    (40, "workingset_refault_file"),
    (41, "workingset_activate_anon"),
    (42, "workingset_activate_file"),
];

pub fn metrics(stats: Stats) -> Metrics {
    Metrics {
        cpu: stats.cpu.map(cpu).into(),
        memory: stats.memory.map(memory).into(),
        memory_events: stats.memory_events.map(memory_events).into(),
        pids: stats.pids.map(pids).into(),
        io: stats.io.map(io).into(),
        hugetlb: stats.hugetlb.into_iter().map(huge_pages).collect(),
        rdma: stats.rdma.map(|rdma| rdma_stat!(rdma)).into(),
        ..Metrics::default()
    }
}

fn cpu(cpu: Cpu) -> CPUStat {
    let mut stat = CPUStat { psi: cpu.pressure.map(psi).into(), ..CPUStat::default() };
    copy_fields!(cpu.stat => stat;
        usage_usec user_usec system_usec nr_periods nr_throttled throttled_usec nr_bursts burst_usec);
    stat
}

/// containerd's CRI plugin subtracts from the limit (`getAvailableBytesV2`), so an unknown limit
/// goes as none.
fn memory(memory: Memory) -> MemoryStat {
    let table = memory.stat;
    // Linux counts these two separately for anonymous and file pages.
    let both = |name| {
        ["anon", "file"].iter().filter_map(|kind| table.get(&format!("{name}_{kind}"))).sum()
    };
    let mut stat = MemoryStat {
        usage: memory.current.unwrap_or(0),
        usage_limit: memory.max.unwrap_or(u64::MAX),
        max_usage: memory.peak.unwrap_or(0),
        swap_usage: memory.swap_current.unwrap_or(0),
        swap_limit: memory.swap_max.unwrap_or(0),
        swap_max_usage: memory.swap_peak.unwrap_or(0),
        workingset_refault: both("workingset_refault"),
        workingset_activate: both("workingset_activate"),
        psi: memory.pressure.map(psi).into(),
        ..MemoryStat::default()
    };
    copy_fields!(table => stat;
        anon file kernel_stack slab sock shmem file_mapped file_dirty file_writeback anon_thp
        inactive_anon active_anon inactive_file active_file unevictable slab_reclaimable
        slab_unreclaimable pgfault pgmajfault workingset_nodereclaim pgrefill pgscan pgsteal
        pgactivate pgdeactivate pglazyfree pglazyfreed thp_fault_alloc thp_collapse_alloc);
    for (number, name) in NEWER_FIELDS {
        if let Some(value) = table.get(name) {
            stat.special_fields.mut_unknown_fields().add_varint(number, value);
        }
    }
    stat
}

fn memory_events(table: Table) -> MemoryEvents {
    let mut events = MemoryEvents::default();
    copy_fields!(table => events; low high max oom oom_kill oom_group_kill);
    events
}

fn pids(pids: Pids) -> PidsStat {
    PidsStat {
        current: pids.current.unwrap_or(0),
        limit: pids.max.unwrap_or(0),
        ..PidsStat::default()
    }
}

fn io(io: Io) -> IOStat {
    let entry = |IoDevice { major, minor, rbytes, wbytes, rios, wios, .. }| IOEntry {
        major,
        minor,
        rbytes,
        wbytes,
        rios,
        wios,
        ..IOEntry::default()
    };
    let usage = io.devices.into_iter().map(entry).collect();
    IOStat { usage, psi: io.pressure.map(psi).into(), ..IOStat::default() }
}

fn huge_pages(pages: Hugetlb) -> HugeTlbStat {
    HugeTlbStat {
        current: pages.current.unwrap_or(0),
        max: pages.max.unwrap_or(0),
        failcnt: pages.failures.unwrap_or(0),
        pagesize: pages.page_size,
        ..HugeTlbStat::default()
    }
}

fn psi(pressure: Pressure) -> PSIStats {
    let data = |Stall { avg10, avg60, avg300, total, .. }| PSIData {
        avg10,
        avg60,
        avg300,
        total,
        ..PSIData::default()
    };
    PSIStats {
        some: pressure.some.map(data).into(),
        full: pressure.full.map(data).into(),
        ..PSIStats::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_from(files: &[(&str, &str)]) -> Metrics {
        let dir = tempfile::tempdir().unwrap();
        files.iter().for_each(|(file, text)| std::fs::write(dir.path().join(file), text).unwrap());
        metrics(Stats::read(dir.path()))
    }

    #[test]
    fn a_missing_file_costs_only_its_own_statistics() {
        let Metrics { memory, io, hugetlb, rdma, cpu, pids, .. } = read_from(&[
            ("memory.peak", "4096\n"),
            ("memory.stat", "file_mapped 1\nfile 2\n"),
            ("io.stat", "7:0 \n8:0 rbytes=1 wbytes=2 rios=3 wios=4 dbytes=0\n"),
            ("hugetlb.1GB.current", "5\n"),
            ("hugetlb.1GB.events", "max 6\n"),
            ("rdma.current", "mlx4_0 hca_handle=7 hca_object=8\n"),
        ]);
        assert_eq!((memory.max_usage, memory.usage_limit, memory.file), (4096, u64::MAX, 2));
        assert_eq!(io.usage.iter().map(|entry| entry.wios).collect::<Vec<_>>(), [4]);
        assert_eq!([hugetlb[0].current, hugetlb[0].failcnt], [5, 6]);
        assert_eq!([rdma.current[0].hca_handles, rdma.current[0].hca_objects], [7, 8]);
        assert!(memory.psi.is_none() && cpu.is_none() && pids.is_none());
    }

    #[test]
    fn without_the_memory_controller_no_usage_is_made_up() {
        let pressure = "some avg10=0.00 avg60=0.00 avg300=0.00 total=9\n";
        assert!(read_from(&[("memory.pressure", pressure)]).memory.is_none());
    }
}
