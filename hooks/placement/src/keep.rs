//! Choosing CPUs for a container that has some already, or had them under a hold.
//!
//! The choice is made as close to those as it can be. Then each one that it leaves out replaces a
//! chosen one, if the rules allow that.

use berth_config::CpuSet;
use berth_config::request::{Numa, Smt};

use crate::core_map::{Core, CoreMap, threads};
use crate::refusal::Reason;
use crate::reserve::Reserver;

/// The CPUs to reserve, and the idle siblings among them.
type Choice = (CpuSet, CpuSet);

impl Reserver<'_> {
    /// Chooses `count` CPUs, with as many of [`Constraints::keep`](crate::Constraints) as possible.
    pub fn choose_keeping(&self, core_map: &CoreMap, count: usize) -> Result<Choice, Reason> {
        let keep = &(&self.constraints.keep & self.allowed) & self.reservable;
        let anywhere = || self.choose(core_map, count, &self.topology.online);
        if keep.is_empty() {
            return anywhere();
        }
        // Under `berth.smt=whole`, only the last core may have idle threads.
        let is_compact = |(_, idle): &Choice| {
            self.constraints.smt != Smt::Whole || core_map.cores_of(idle).count() <= 1
        };
        let same = (keep.len() == count).then(|| self.check_exact(core_map, &keep).ok()).flatten();
        if let Some(same) = same.filter(is_compact) {
            return Ok(same);
        }
        let mut areas = self.areas_around(core_map, &keep).into_iter();
        let near = areas.find_map(|area| self.choose(core_map, count, &area).ok());
        let choice = near.map_or_else(anywhere, Ok)?;
        Ok(keep.iter().fold(choice, |choice, cpu| {
            self.swap_in(core_map, &choice, cpu, &keep).unwrap_or(choice)
        }))
    }

    /// `keep`, its cores, its caches, each of its nodes, and all of those nodes. A spread has no
    /// such areas, since it must see every node.
    fn areas_around(&self, core_map: &CoreMap, keep: &CpuSet) -> Vec<CpuSet> {
        let own = Vec::from_iter(core_map.cores_of(keep));
        let cores = threads(own.iter().copied());
        let shares_cache = |core: &&Core| own.iter().any(|it| it.cache == core.cache);
        let caches = threads(core_map.cores.iter().filter(shares_cache));
        let nodes = core_map.cpus_of_nodes(|node| own.iter().any(|it| it.node == node));
        let areas = match self.constraints.numa {
            Numa::Spread => Vec::new(),
            // Only one node can be kept, so the one that has most of `keep` comes first.
            Numa::Require => {
                let by_node = own.chunk_by(|a, b| a.node == b.node);
                let mut each = Vec::from_iter(
                    by_node.map(|cores| core_map.cpus_of_nodes(|node| node == cores[0].node)),
                );
                each.sort_by_key(|node| std::cmp::Reverse((node & keep).len()));
                let areas = |node: &CpuSet| [keep, &cores, &caches, node].map(|area| area & node);
                each.iter().flat_map(areas).collect()
            }
            Numa::Prefer | Numa::Node(_) => vec![keep.clone(), cores.clone(), caches, nodes],
        };
        let avoided = &self.topology.isolated - &cores;
        let mut areas = Vec::from_iter(areas.iter().map(|area| area - &avoided));
        areas.dedup();
        areas
    }

    /// `choice` with `cpu` in place of one that is not in `keep`. Under `berth.smt=whole`, a core
    /// replaces a core.
    fn swap_in(
        &self,
        core_map: &CoreMap,
        (reserved, idle): &Choice,
        cpu: u32,
        keep: &CpuSet,
    ) -> Option<Choice> {
        let (own, wanted) = (reserved - idle, CpuSet::from_iter([cpu]));
        let home = core_map.cores_of(&wanted).next().filter(|_| !own.contains(cpu))?;
        let spare = &own - keep;
        let mut cores = Vec::from_iter(core_map.cores_of(&spare));
        // Of the cores that are alike and on one node, one is enough to try.
        let is_home = |core: &Core| core.threads.contains(&cpu);
        let kind = |core: &Core| {
            (core.node, !is_home(core), core.threads_in(&own).count(), core.threads.len())
        };
        cores.sort_by_key(|core| kind(core));
        cores.dedup_by_key(|core| kind(core));
        // Beside a thread that is chosen, `berth.smt=pack` had better give up another core's.
        let is_pack = self.constraints.smt == Smt::Pack;
        cores.sort_by_key(|core| is_home(core) == is_pack);
        cores.into_iter().find_map(|core| {
            let (out, new): (CpuSet, CpuSet) = match self.constraints.smt {
                Smt::Whole if !is_home(core) => {
                    let used = CpuSet::from_iter(core.threads_in(&own));
                    let unused = &(self.allowed & &threads([home])) - &own;
                    // Cores differ in size on a hybrid CPU, or where a thread is offline.
                    let count = used.len().min(unused.len());
                    let take = |first: CpuSet, rest: CpuSet| {
                        first.iter().chain(rest.iter()).take(count).collect()
                    };
                    (take(&used - keep, &used & keep), take(&unused & keep, &unused - keep))
                }
                _ => (core.threads_in(&spare).take(1).collect(), wanted.clone()),
            };
            let swapped = &(&own - &out) | &new;
            let is_better =
                swapped.len() == own.len() && (&swapped & keep).len() > (&own & keep).len();
            is_better.then(|| self.check_exact(core_map, &swapped).ok()).flatten()
        })
    }
}
