//! Draws a map of the host's CPUs. It fits 80 columns whatever their number.

use berth_config::CpuSet;
use berth_placement::{Locality, Topology};

use crate::output::terminal::Palette;
use crate::output::text::{count, wrap};

const CORES_PER_ROW: usize = 8;
const COLOURS: [u8; 6] = [32, 36, 35, 33, 34, 31];

pub struct CpuMap {
    pub topology: Topology,
    pub locality: Locality,
    pub system: CpuSet,
    pub shares_system: bool,
    /// The containers with reservations, sorted by their first CPU, followed by any corrupt
    /// records.
    pub holders: Vec<Holder>,
    /// The idle holds, each with its name and its end.
    pub holds: Vec<(String, CpuSet)>,
    /// The number of containers without a reservation.
    pub pool_containers: usize,
}

pub struct Holder {
    pub title: String,
    pub reason: String,
    pub cpus: CpuSet,
    pub idle: CpuSet,
}

/// What a CPU is used for. The numbers are indices into [`CpuMap::holders`] and
/// [`CpuMap::holds`].
#[derive(Clone, Copy, PartialEq)]
pub enum CpuUse {
    Reserved(usize),
    Idle(usize),
    Held(usize),
    System,
    Isolated,
    Free,
}

impl CpuUse {
    /// The words for it in JSON and in metrics.
    pub const NAMES: [&str; 6] = ["free", "reserved", "held", "idle", "system", "isolated"];

    pub fn name(self) -> &'static str {
        match self {
            Self::Free => "free",
            Self::Reserved(_) => "reserved",
            Self::Held(_) => "held",
            Self::Idle(_) => "idle",
            Self::System => "system",
            Self::Isolated => "isolated",
        }
    }
}

impl CpuMap {
    pub fn use_of(&self, cpu: u32) -> CpuUse {
        let holder =
            |set: fn(&Holder) -> &CpuSet| self.holders.iter().position(|it| set(it).contains(cpu));
        let reserved =
            holder(|it| &it.cpus).map(CpuUse::Reserved).or(holder(|it| &it.idle).map(CpuUse::Idle));
        let held = || self.holds.iter().position(|(_, cpus)| cpus.contains(cpu)).map(CpuUse::Held);
        reserved.or_else(held).unwrap_or(
            match (self.system.contains(cpu), self.topology.isolated.contains(cpu)) {
                (true, _) => CpuUse::System,
                (false, true) => CpuUse::Isolated,
                (false, false) => CpuUse::Free,
            },
        )
    }

    pub fn node_of(&self, cpu: u32) -> u32 {
        self.locality.nodes.iter().find(|(_, cpus)| cpus.contains(cpu)).map_or(0, |(&node, _)| node)
    }

    pub fn cache_of(&self, cpu: u32) -> usize {
        self.locality.caches.iter().position(|cache| cache.contains(cpu)).unwrap_or(0)
    }

    pub fn core_of(&self, cpu: u32) -> CpuSet {
        self.topology.cores.iter().find(|core| core.contains(cpu)).cloned().unwrap_or_default()
    }

    pub fn draw(&self, palette: Palette, width: usize) -> String {
        let location =
            |core: &&CpuSet| core.iter().next().map(|it| (self.node_of(it), self.cache_of(it)));
        let mut cores = Vec::from_iter(&self.topology.cores);
        cores.sort_by_key(location);
        let digits = self.topology.online.iter().last().unwrap_or(0).to_string().len();
        let (mut text, mut last_node) = (String::new(), None);
        for group in cores.chunk_by(|a, b| location(a) == location(b)) {
            let (node, cache) = location(&group[0]).unwrap_or_default();
            if last_node.replace(node) != Some(node) {
                text += &format!("node {node}\n");
            }
            let mut label = format!("cache {cache}");
            for row in group.chunks(CORES_PER_ROW) {
                for thread in 0..row.iter().map(|core| core.len()).max().unwrap_or(0) {
                    let cell = |core: &&CpuSet| match core.iter().nth(thread) {
                        Some(cpu) => paint(palette, self.use_of(cpu), &format!("{cpu:>digits$} ")),
                        None => " ".repeat(digits + 2),
                    };
                    let cells = Vec::from_iter(row.iter().map(cell)).join("  ");
                    text += format!("  {:10}  {cells}", std::mem::take(&mut label)).trim_end();
                    text.push('\n');
                }
            }
        }
        text + "\n" + &self.legend(palette, width)
    }

    fn legend(&self, palette: Palette, width: usize) -> String {
        let mut text = String::new();
        let mut line = |kind, cpus: &CpuSet, what: &str| {
            if !cpus.is_empty() {
                let line = format!("{}  {what}: {}", paint(palette, kind, ""), list_or_count(cpus));
                text += &wrap(&line, 3, width);
            }
        };
        for (at, Holder { title, reason, cpus, idle }) in self.holders.iter().enumerate() {
            line(CpuUse::Reserved(at), cpus, &format!("{title} [{reason}]"));
            line(CpuUse::Idle(at), idle, "its idle siblings");
        }
        for (at, (title, cpus)) in self.holds.iter().enumerate() {
            line(CpuUse::Held(at), cpus, &format!("in the pool, and held for {title}"));
        }
        let all =
            |kind| self.topology.online.iter().filter(|&cpu| self.use_of(cpu) == kind).collect();
        let pool_containers = count(self.pool_containers, "container");
        line(CpuUse::Free, &all(CpuUse::Free), &format!("free, in the pool of {pool_containers}"));
        line(CpuUse::Isolated, &all(CpuUse::Isolated), "free, and outside the pool by isolcpus");
        let system = match self.shares_system {
            true => format!("system CPUs, in the pool of {pool_containers}"),
            false => "system CPUs".to_owned(),
        };
        line(CpuUse::System, &all(CpuUse::System), &system);
        text
    }
}

/// The letters repeat after the 26th holder; the CPU lists in the legend tell those apart.
fn paint(palette: Palette, kind: CpuUse, before: &str) -> String {
    let letter = |first: u8, at: usize| {
        let text = format!("{before}{}", char::from(first + (at % 26) as u8));
        palette.paint(COLOURS[at % COLOURS.len()], text)
    };
    match kind {
        CpuUse::Reserved(at) => letter(b'A', at),
        CpuUse::Idle(at) => letter(b'a', at),
        CpuUse::Held(_) => format!("{before}="),
        CpuUse::System => format!("{before}+"),
        CpuUse::Isolated => format!("{before}~"),
        CpuUse::Free => format!("{before}."),
    }
}

fn list_or_count(cpus: &CpuSet) -> String {
    Some(cpus.to_string())
        .filter(|list| list.len() <= 32)
        .unwrap_or_else(|| count(cpus.len(), "CPU"))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Numbered as on x86, with two threads to a core.
    fn cpu_map(cores: u32, per_cache: u32, per_node: u32, holders: &[(&str, &str)]) -> CpuMap {
        let groups = |size: u32| {
            let group = move |at| (at..at + size).flat_map(|core| [core, core + cores]).collect();
            (0..cores).step_by(size as usize).map(group)
        };
        let (online, isolated) = ((0..2 * cores).collect(), CpuSet::from_iter([3]));
        let mut locality = Locality::default();
        (locality.nodes, locality.caches) =
            ((0..).zip(groups(per_node)).collect(), groups(per_cache).collect());
        let holder = |(cpus, idle): &(&str, &str)| Holder {
            title: "default/db".into(),
            reason: "berth.cores=1".into(),
            cpus: cpus.parse().unwrap(),
            idle: idle.parse().unwrap(),
        };
        CpuMap {
            topology: Topology { online, isolated, cores: groups(1).collect() },
            locality,
            system: CpuSet::from_iter([0, cores]),
            shares_system: true,
            holders: holders.iter().map(holder).collect(),
            holds: Vec::new(),
            pool_containers: 3,
        }
    }

    /// `berth-integration` checks that the manual shows the same map.
    #[test]
    fn the_map_shows_nodes_caches_and_reservations() {
        let mut drawn = cpu_map(8, 4, 4, &[("1", "9"), ("4-5,12-13", "")]);
        drawn.holders[0].reason += " berth.smt=off";
        (drawn.holders[1].title, drawn.holders[1].reason) =
            ("k8s.io/3f9c1e0b77aa (shop/cache/redis)".into(), "kubelet chose them".into());
        let drawn = drawn.draw(Palette::NONE, 80);
        assert_eq!(drawn, include_str!("../../testdata/cpu-map.txt"));
    }

    #[test]
    fn a_large_host_fits_the_width_and_shows_each_cpu_once() {
        for (cores, per_cache) in [(1, 1), (256, 8), (256, 64), (1024, 16)] {
            let drawn =
                cpu_map(cores, per_cache, cores.min(64), &[("1", "")]).draw(Palette::NONE, 80);
            assert!(drawn.lines().all(|line| line.len() <= 80), "{drawn}");
            let grid = drawn.lines().filter(|line| line.starts_with(' ')).map(|line| &line[12..]);
            let mut cpus =
                Vec::from_iter(grid.flat_map(str::split_whitespace).flat_map(str::parse::<u32>));
            cpus.sort();
            assert_eq!(cpus, Vec::from_iter(0..2 * cores));
        }
    }
}
