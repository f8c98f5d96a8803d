//! Cgroup v2 files as containerd's metrics. A group of figures that cannot be read is left out.

use std::path::Path;
use std::str::FromStr;

use berth_hooks::files;
use containerd_shim_protos::cgroups_v2::metrics::{
    CPUStat, HugeTlbStat, IOEntry, IOStat, MemoryEvents, MemoryStat, Metrics, PSIData, PSIStats,
    PidsStat,
};

use crate::cgroup::{Table, copy_fields, huge_page_sizes, number};

pub fn read(dir: &Path) -> Metrics {
    Metrics {
        cpu: cpu(dir).into(),
        memory: memory(dir).into(),
        memory_events: memory_events(dir).into(),
        pids: pids(dir).into(),
        io: io(dir).into(),
        hugetlb: huge_pages(dir),
        ..Metrics::default()
    }
}

fn cpu(dir: &Path) -> Option<CPUStat> {
    let table = Table::read(dir, "cpu.stat")?;
    let mut stat = CPUStat { psi: pressure(dir, "cpu.pressure").into(), ..CPUStat::default() };
    copy_fields!(table => stat;
        usage_usec user_usec system_usec nr_periods nr_throttled throttled_usec nr_bursts burst_usec);
    Some(stat)
}

fn memory(dir: &Path) -> Option<MemoryStat> {
    let mut stat = MemoryStat {
        usage: number(dir, "memory.current")?,
        usage_limit: number(dir, "memory.max").unwrap_or(u64::MAX),
        max_usage: number(dir, "memory.peak").unwrap_or(0),
        swap_usage: number(dir, "memory.swap.current").unwrap_or(0),
        swap_limit: number(dir, "memory.swap.max").unwrap_or(0),
        swap_max_usage: number(dir, "memory.swap.peak").unwrap_or(0),
        psi: pressure(dir, "memory.pressure").into(),
        ..MemoryStat::default()
    };
    if let Some(table) = Table::read(dir, "memory.stat") {
        copy_fields!(table => stat;
            anon file kernel_stack slab sock shmem file_mapped file_dirty file_writeback anon_thp
            inactive_anon active_anon inactive_file active_file unevictable slab_reclaimable
            slab_unreclaimable pgfault pgmajfault workingset_nodereclaim pgrefill pgscan pgsteal
            pgactivate pgdeactivate pglazyfree pglazyfreed thp_fault_alloc thp_collapse_alloc);
        // Linux counts these two by kind of page.
        let both = |name| ["anon", "file"].map(|kind| table.or_zero(&format!("{name}_{kind}")));
        stat.workingset_refault = both("workingset_refault").iter().sum();
        stat.workingset_activate = both("workingset_activate").iter().sum();
    }
    Some(stat)
}

fn memory_events(dir: &Path) -> Option<MemoryEvents> {
    let table = Table::read(dir, "memory.events")?;
    let mut events = MemoryEvents::default();
    copy_fields!(table => events; low high max oom oom_kill oom_group_kill);
    Some(events)
}

fn pids(dir: &Path) -> Option<PidsStat> {
    let (current, limit) = (number(dir, "pids.current")?, number(dir, "pids.max")?);
    Some(PidsStat { current, limit, ..PidsStat::default() })
}

fn io(dir: &Path) -> Option<IOStat> {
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
    let usage = files::read(&dir.join("io.stat")).ok()?.lines().filter_map(entry).collect();
    Some(IOStat { usage, psi: pressure(dir, "io.pressure").into(), ..IOStat::default() })
}

fn huge_pages(dir: &Path) -> Vec<HugeTlbStat> {
    let stat = |pagesize: String| {
        let file = |name| format!("hugetlb.{pagesize}.{name}");
        let (current, max) = (number(dir, &file("current"))?, number(dir, &file("max"))?);
        let failcnt = Table::read(dir, &file("events"))?.get("max")?;
        Some(HugeTlbStat { current, max, failcnt, pagesize, ..HugeTlbStat::default() })
    };
    huge_page_sizes(dir, ".current").into_iter().filter_map(stat).collect()
}

fn pressure(dir: &Path, file: &str) -> Option<PSIStats> {
    let text = files::read(&dir.join(file)).ok()?;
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

/// The value of `name=value` among a line's words.
fn field<T: FromStr>(line: &str, name: &str) -> Option<T> {
    line.split(' ').find_map(|word| word.strip_prefix(name)?.strip_prefix('=')?.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_file_costs_only_its_own_figures() {
        let dir = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("memory.current", "4096\n"),
            ("memory.max", "max\n"),
            ("memory.stat", "file_mapped 1\nfile 2\n"),
            ("io.stat", "7:0 \n8:0 rbytes=1 wbytes=2 rios=3 wios=4 dbytes=0\n"),
        ] {
            std::fs::write(dir.path().join(file), text).unwrap();
        }
        let metrics = read(dir.path());
        let memory = metrics.memory.unwrap();
        assert_eq!((memory.usage, memory.usage_limit, memory.file), (4096, u64::MAX, 2));
        assert_eq!(metrics.io.usage.iter().map(|entry| entry.wios).collect::<Vec<_>>(), [4]);
        assert!(memory.psi.is_none() && metrics.cpu.is_none() && metrics.pids.is_none());
    }
}
