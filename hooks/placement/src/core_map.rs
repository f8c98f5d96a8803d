//! The host's physical cores, sorted by NUMA node and last-level cache.

use berth_config::CpuSet;

use crate::locality::Locality;
use crate::topology::Topology;

/// A physical core.
pub struct Core {
    pub node: u32,
    pub package: u32,
    pub cache: u32,
    /// Its logical CPUs, beginning with those on which the container may run.
    pub threads: Vec<u32>,
    /// The number of threads on which the container may run.
    pub usable: usize,
}

pub struct CoreMap {
    pub cores: Vec<Core>,
    /// The most threads that a core has.
    pub max_threads: usize,
}

impl CoreMap {
    /// `allowed` are the CPUs on which the container may run.
    pub fn new(topology: &Topology, locality: &Locality, allowed: &CpuSet) -> Self {
        let size = topology.online.words().len() * 64;
        let node = group_by_cpu(size, locality.nodes.iter().map(|(&node, cpus)| (node, cpus)));
        let package = group_by_cpu(size, (0..).zip(&locality.packages));
        let cache = group_by_cpu(size, (0..).zip(&locality.caches));
        let describe = |cpus: &CpuSet| {
            let mut threads: Vec<u32> = cpus.iter().collect();
            let first = *threads.first()? as usize;
            let (node, package, cache) = (*node.get(first)?, package[first], cache[first]);
            threads.sort_by_key(|&cpu| !allowed.contains(cpu));
            let usable = threads.partition_point(|&cpu| allowed.contains(cpu));
            Some(Core { node, package, cache, threads, usable })
        };
        let mut cores: Vec<_> = topology.cores.iter().filter_map(describe).collect();
        cores.sort_by_key(|core| (core.node, core.cache));
        Self { max_threads: cores.iter().map(|core| core.threads.len()).max().unwrap_or(1), cores }
    }

    /// The cores that have a thread in `cpus`.
    pub fn cores_of<'a>(&'a self, cpus: &'a CpuSet) -> impl Iterator<Item = &'a Core> {
        self.cores.iter().filter(|core| core.threads_in(cpus).next().is_some())
    }

    /// The CPUs of the nodes for which `is_wanted` holds.
    pub fn cpus_of_nodes(&self, is_wanted: impl Fn(u32) -> bool) -> CpuSet {
        threads(self.cores.iter().filter(|core| is_wanted(core.node)))
    }
}

impl Core {
    pub fn threads_in<'a>(&'a self, cpus: &'a CpuSet) -> impl Iterator<Item = u32> + 'a {
        self.threads.iter().copied().filter(|&cpu| cpus.contains(cpu))
    }
}

/// Every thread of `cores`.
pub fn threads<'a>(cores: impl IntoIterator<Item = &'a Core>) -> CpuSet {
    cores.into_iter().flat_map(|core| core.threads.iter().copied()).collect()
}

/// A table, indexed by CPU, of the number of that CPU's group. It has 0 for a CPU that is in none.
fn group_by_cpu<'a>(size: usize, groups: impl Iterator<Item = (u32, &'a CpuSet)>) -> Vec<u32> {
    let mut table = vec![0; size];
    for (number, cpus) in groups {
        for cpu in cpus.iter().map(|cpu| cpu as usize).take_while(|&cpu| cpu < size) {
            table[cpu] = number;
        }
    }
    table
}
