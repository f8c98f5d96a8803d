//! The host's NUMA nodes, packages, last-level caches and kinds of core, from sysfs.

use std::collections::BTreeMap;
use std::path::Path;

use berth_config::CpuSet;
use berth_sys::files::{self, FileError, unless_gone};

use crate::core_kinds;
use crate::topology::SYSFS;

/// The CPUs of each NUMA node, package and cache. The default is a host with one of each.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Locality {
    /// The CPUs of each NUMA node, by its number. A CPU that is in none counts as node 0's.
    pub nodes: BTreeMap<u32, CpuSet>,
    /// The numbers of the nodes that have no memory.
    pub without_memory: CpuSet,
    /// The CPUs of each package.
    pub packages: Vec<CpuSet>,
    /// The CPUs of each last-level cache.
    pub caches: Vec<CpuSet>,
    /// On a hybrid CPU, the CPUs of each kind of core, the fastest first. Otherwise empty.
    pub kinds: Vec<CpuSet>,
    /// The CPUs that `nohz_full` names, whose timer stops while they run one task.
    pub nohz_full: CpuSet,
}

impl Locality {
    /// Reads this host's groups, for the `online` CPUs.
    pub fn read(online: &CpuSet) -> Result<Self, FileError> {
        Self::read_from(Path::new(SYSFS), online)
    }

    pub(crate) fn read_from(cpus: &Path, online: &CpuSet) -> Result<Self, FileError> {
        let list = |path: &Path| unless_gone(files::parse::<CpuSet>(path));
        // A kernel without NUMA has no such directory.
        let node_dir = cpus.with_file_name("node");
        let numbers = list(&node_dir.join("online"))?.unwrap_or_default();
        let mut nodes = BTreeMap::new();
        for node in numbers.iter() {
            let own = list(&node_dir.join(format!("node{node}/cpulist")))?.unwrap_or_default();
            nodes.insert(node, &own & online);
        }
        let with_memory = list(&node_dir.join("has_memory"))?;
        let without_memory = with_memory.map(|with| &numbers - &with).unwrap_or_default();

        let package_of = |cpu| list(&cpus.join(format!("cpu{cpu}/topology/core_siblings_list")));
        let cache_of = |cpu| {
            // The last-level cache has the highest index.
            let index = |index| cpus.join(format!("cpu{cpu}/cache/index{index}"));
            match (0..).map(index).take_while(|dir| dir.exists()).last() {
                Some(dir) => list(&dir.join("shared_cpu_list")),
                None => package_of(cpu),
            }
        };
        let (packages, caches) = (groups(online, package_of)?, groups(online, cache_of)?);
        let kinds = core_kinds::read(cpus, online)?;
        // It reads "(null)" if the boot parameter is absent.
        let nohz_full = files::parse(&cpus.join("nohz_full")).unwrap_or_default();
        Ok(Self { nodes, without_memory, packages, caches, kinds, nohz_full })
    }

    /// The CPUs of the NUMA nodes `numbers`.
    pub fn cpus_of_nodes(&self, numbers: &CpuSet) -> CpuSet {
        numbers.iter().filter_map(|node| self.nodes.get(&node)).sum()
    }

    /// The CPUs of the slowest kind of core, if there are several kinds.
    pub fn efficiency_cpus(&self) -> CpuSet {
        self.kinds.last().cloned().unwrap_or_default()
    }
}

/// Divides `cpus` into groups, calling `group_of` for one member of each. If that has no answer,
/// all remaining CPUs form one group.
fn groups(
    cpus: &CpuSet,
    group_of: impl Fn(u32) -> Result<Option<CpuSet>, FileError>,
) -> Result<Vec<CpuSet>, FileError> {
    let (mut groups, mut unseen) = (Vec::new(), cpus.clone());
    while let Some(cpu) = { unseen.iter().next() } {
        let group = group_of(cpu)?.filter(|group| group.contains(cpu));
        let group = group.map_or_else(|| unseen.clone(), |group| &group & &unseen);
        unseen = &unseen - &group;
        groups.push(group);
    }
    Ok(groups)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(online: &str, files: &[(&str, &str)]) -> Locality {
        let sysfs = tempfile::tempdir().unwrap();
        for (name, content) in files {
            let path = sysfs.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, format!("{content}\n")).unwrap();
        }
        Locality::read_from(&sysfs.path().join("cpu"), &online.parse().unwrap()).unwrap()
    }

    fn lists<'a>(sets: impl IntoIterator<Item = &'a CpuSet>) -> Vec<String> {
        sets.into_iter().map(CpuSet::to_string).collect()
    }

    #[test]
    fn groups_leave_out_offline_cpus_and_use_the_last_level_cache() {
        let locality = read(
            "0-2,8-9",
            &[
                ("node/online", "0,4"),
                ("node/has_memory", "0"),
                ("node/node0/cpulist", "0-3"),
                ("node/node4/cpulist", "8-9"),
                ("cpu/cpu0/topology/core_siblings_list", "0-3"),
                ("cpu/cpu8/topology/core_siblings_list", "8-9"),
                ("cpu/cpu0/cache/index0/shared_cpu_list", "0"),
                ("cpu/cpu0/cache/index1/shared_cpu_list", "0-1"),
                ("cpu/cpu2/cache/index0/shared_cpu_list", "2-3"),
            ],
        );
        assert!(locality.nodes.keys().eq(&[0, 4]));
        assert_eq!(lists(locality.nodes.values()), ["0-2", "8-9"]);
        assert_eq!(locality.without_memory.to_string(), "4");
        assert_eq!(lists(&locality.packages), ["0-2", "8-9"]);
        assert_eq!(lists(&locality.caches), ["0-1", "2", "8-9"]);
    }

    #[test]
    fn a_host_without_these_files_has_one_group_of_each_kind() {
        let locality = read("0-3", &[]);
        assert!(locality.nodes.is_empty() && locality.without_memory.is_empty());
        assert_eq!([lists(&locality.packages), lists(&locality.caches)], [["0-3"], ["0-3"]]);
    }
}
