//! `berth_hooks`: the host's CPUs, its processes and their affinity.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::io;

use anyhow::{Context, Result};
use berth_config::CpuSet;
use berth_hooks::files::FileError;
use berth_hooks::{Locality, Stat, Topology, affinity, start_time};

use crate::shape::{Auto, Data};
use crate::support::{IdleProcess, cpus};

#[test]
fn types_and_signatures_are_unchanged() {
    exhaustive_struct!(Topology { online: CpuSet, isolated: CpuSet, cores: Vec<CpuSet> });
    implements!([Topology]: Data);
    let _: fn() -> Result<Topology, FileError> = Topology::read;
    let _: fn() -> Result<CpuSet, FileError> = Topology::online;
    let _: fn(&Topology) -> CpuSet = Topology::default_system;

    public_fields!(Locality {
        nodes: BTreeMap<u32, CpuSet>,
        without_memory: CpuSet,
        packages: Vec<CpuSet>,
        caches: Vec<CpuSet>,
    });
    implements!([Locality]: Data + Default);
    let _: fn(&CpuSet) -> Result<Locality, FileError> = Locality::read;

    implements!([Stat]: Auto + Debug);
    let _: fn(u32) -> Result<Option<Stat>, FileError> = Stat::read;
    let _: fn(&Stat) -> &str = Stat::name;
    let _: fn(&Stat) -> bool = Stat::is_dead;
    let _: fn(&Stat, usize) -> Option<u64> = Stat::number;
    let _: fn(u32) -> Result<Option<u64>, FileError> = start_time;

    let _: fn(u32, &CpuSet) -> io::Result<()> = affinity::set;
    let _: fn(u32) -> io::Result<CpuSet> = affinity::get;
    let _: fn(u32, &CpuSet) -> io::Result<()> = affinity::set_all;
    let _: fn(u32) -> io::Result<()> = affinity::reset;
    let _: fn(u32, &CpuSet) -> io::Result<()> = affinity::expect;
}

#[test]
fn cores_packages_and_caches_cover_the_online_cpus() -> Result<()> {
    let online = cpus(&std::fs::read_to_string("/sys/devices/system/cpu/online")?);
    let (topology, locality) = (Topology::read()?, Locality::read(&online)?);
    assert_eq!([&Topology::online()?, &topology.online], [&online, &online]);
    for groups in [&topology.cores, &locality.packages, &locality.caches] {
        assert_eq!(groups.iter().sum::<CpuSet>(), online);
    }
    assert!(locality.nodes.values().all(|node| node.is_subset(&online)));
    Ok(())
}

#[test]
fn the_default_system_cpus_are_the_first_core_unless_it_is_the_only_one() {
    let system = |online, cores| {
        Topology { online: cpus(online), isolated: CpuSet::default(), cores }.default_system()
    };
    assert_eq!(system("0-3", vec![cpus("0,2"), cpus("1,3")]), cpus("0,2"));
    assert_eq!(system("0-1", vec![cpus("0-1")]), cpus("0"));
}

#[test]
fn a_process_has_a_stat_line_until_it_is_reaped() -> Result<()> {
    let process = IdleProcess::spawn()?;
    let pid = process.pid();
    let stat = Stat::read(format!("{pid}/task/{pid}"))?.context("no stat")?;
    assert!(!stat.is_dead());
    assert_eq!(stat.number(4), Some(std::process::id().into()));
    assert_eq!(start_time(pid)?, Some(stat.number(22).context("no start time")?));
    drop(process);
    assert!(Stat::read(pid)?.is_none() && start_time(pid)?.is_none());

    let own = Stat::read(std::process::id())?.context("no stat")?;
    assert_eq!(own.name(), std::fs::read_to_string("/proc/self/comm")?.trim_end());
    Ok(())
}

#[test]
fn affinity_is_set_checked_and_reset() -> Result<()> {
    let process = IdleProcess::spawn()?;
    let (pid, inherited) = (process.pid(), affinity::get(0)?);
    let first = CpuSet::from_iter(inherited.iter().next());
    let last = CpuSet::from_iter(inherited.iter().last());

    affinity::set(pid, &first)?;
    assert_eq!([affinity::get(pid)?, cpus(&process.mask())], [first.clone(), first]);
    affinity::set_all(pid, &last)?;
    affinity::expect(pid, &last)?;
    assert!(affinity::expect(pid, &CpuSet::every()).is_err());
    affinity::reset(pid)?;
    assert!(inherited.is_subset(&affinity::get(pid)?));
    Ok(())
}
