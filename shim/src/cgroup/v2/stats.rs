//! Cgroup v2 files as containerd's metrics.

use containerd_shim_protos::cgroups_v2::metrics::{
    CPUStat, HugeTlbStat, IOEntry, IOStat, MemoryEvents, MemoryStat, Metrics, PSIData, PSIStats,
    PidsStat, RdmaEntry, RdmaStat,
};

use crate::cgroup::figures::{Files, copy_fields, field, rdma_stat};

/// The numbers of the fields of `MemoryStat` that containerd-shim-protos lacks.
const NEWER_FIELDS: [(u32, &str); 4] = [
    (39, "workingset_refault_anon"),
    (40, "workingset_refault_file"),
    (41, "workingset_activate_anon"),
    (42, "workingset_activate_file"),
];

pub fn read(files: &Files) -> Metrics {
    Metrics {
        cpu: files.group(cpu).into(),
        memory: files.group(memory).into(),
        memory_events: files.group(memory_events).into(),
        pids: files.group(pids).into(),
        io: files.group(io).into(),
        hugetlb: huge_pages(files),
        rdma: rdma_stat!(files).into(),
        ..Metrics::default()
    }
}

fn cpu(files: &Files) -> CPUStat {
    let table = files.table("cpu.stat");
    let mut stat = CPUStat { psi: pressure(files, "cpu.pressure").into(), ..CPUStat::default() };
    copy_fields!(table => stat;
        usage_usec user_usec system_usec nr_periods nr_throttled throttled_usec nr_bursts burst_usec);
    stat
}

/// CRI subtracts from the limit, so one that is unknown goes as none.
fn memory(files: &Files) -> MemoryStat {
    let table = files.table("memory.stat");
    // Linux counts these two by kind of page.
    let both =
        |name| table.or_unset(&format!("{name}_anon")) + table.or_unset(&format!("{name}_file"));
    let mut stat = MemoryStat {
        usage: files.or_unset("memory.current"),
        usage_limit: files.number("memory.max").unwrap_or(u64::MAX),
        max_usage: files.or_unset("memory.peak"),
        swap_usage: files.or_unset("memory.swap.current"),
        swap_limit: files.or_unset("memory.swap.max"),
        swap_max_usage: files.or_unset("memory.swap.peak"),
        workingset_refault: both("workingset_refault"),
        workingset_activate: both("workingset_activate"),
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
    // Pressure is there even without the controller, and alone it would bring a usage of 0 along.
    stat.psi = pressure(&files.aside(), "memory.pressure").into();
    stat
}

fn memory_events(files: &Files) -> MemoryEvents {
    let (table, mut events) = (files.table("memory.events"), MemoryEvents::default());
    copy_fields!(table => events; low high max oom oom_kill oom_group_kill);
    events
}

fn pids(files: &Files) -> PidsStat {
    let (current, limit) = (files.or_unset("pids.current"), files.or_unset("pids.max"));
    PidsStat { current, limit, ..PidsStat::default() }
}

fn io(files: &Files) -> IOStat {
    let entry = |line: &str| {
        let (major, minor) = line.split(' ').next()?.split_once(':')?;
        Some(IOEntry {
            major: major.parse().ok()?,
            minor: minor.parse().ok()?,
            rbytes: field(line, "rbytes")?,
            wbytes: field(line, "wbytes")?,
            rios: field(line, "rios")?,
            wios: field(line, "wios")?,
            ..IOEntry::default()
        })
    };
    let usage = files.text("io.stat").unwrap_or_default().lines().filter_map(entry).collect();
    IOStat { usage, psi: pressure(files, "io.pressure").into(), ..IOStat::default() }
}

fn huge_pages(files: &Files) -> Vec<HugeTlbStat> {
    let stat = |pagesize: String| {
        let file = |name| format!("hugetlb.{pagesize}.{name}");
        let (current, max) = (files.or_unset(&file("current")), files.or_unset(&file("max")));
        let failcnt = files.table(&file("events")).or_unset("max");
        HugeTlbStat { current, max, failcnt, pagesize, ..HugeTlbStat::default() }
    };
    files.huge_page_sizes(".current").into_iter().map(stat).collect()
}

fn pressure(files: &Files, file: &str) -> Option<PSIStats> {
    let text = files.text(file)?;
    let data = |kind: &str| {
        let line = text.lines().find(|line| line.starts_with(kind))?;
        Some(PSIData {
            avg10: field(line, "avg10")?,
            avg60: field(line, "avg60")?,
            avg300: field(line, "avg300")?,
            total: field(line, "total")?,
            ..PSIData::default()
        })
    };
    Some(PSIStats { some: data("some").into(), full: data("full").into(), ..PSIStats::default() })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_from(files: &[(&str, &str)]) -> Metrics {
        let dir = tempfile::tempdir().unwrap();
        files.iter().for_each(|(file, text)| std::fs::write(dir.path().join(file), text).unwrap());
        read(&Files::new(dir.path().to_owned()))
    }

    #[test]
    fn a_missing_file_costs_only_its_own_figures() {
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
