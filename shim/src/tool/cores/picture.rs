//! The picture of a machine. It fits 80 columns whatever the number of CPUs.

use berth_config::CpuSet;
use berth_hooks::{Locality, Topology};

use crate::tool::table::count;
use crate::tool::terminal::Palette;

const CORES_PER_ROW: usize = 8;
const COLOURS: [u8; 6] = [32, 36, 35, 33, 34, 31];

pub struct Machine {
    pub topology: Topology,
    pub locality: Locality,
    pub system: CpuSet,
    pub shares_system: bool,
    /// The containers, in the order of their first CPUs, and then any unreadable records.
    pub holders: Vec<Holder>,
    /// How many containers hold nothing.
    pub pooled: usize,
}

pub struct Holder {
    pub title: String,
    pub reason: String,
    pub cpus: CpuSet,
    pub idle: CpuSet,
}

/// What a CPU is for, with the index of any holder.
#[derive(Clone, Copy, PartialEq)]
pub enum Use {
    Reserved(usize),
    Idle(usize),
    System,
    Isolated,
    Free,
}

impl Machine {
    pub fn use_of(&self, cpu: u32) -> Use {
        let holder =
            |set: fn(&Holder) -> &CpuSet| self.holders.iter().position(|it| set(it).contains(cpu));
        let held =
            holder(|it| &it.cpus).map(Use::Reserved).or(holder(|it| &it.idle).map(Use::Idle));
        held.unwrap_or(match (self.system.contains(cpu), self.topology.isolated.contains(cpu)) {
            (true, _) => Use::System,
            (false, true) => Use::Isolated,
            (false, false) => Use::Free,
        })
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

    pub fn draw(&self, palette: Palette) -> String {
        let place =
            |core: &&CpuSet| core.iter().next().map(|it| (self.node_of(it), self.cache_of(it)));
        let mut cores = Vec::from_iter(&self.topology.cores);
        cores.sort_by_key(place);
        let digits = self.topology.online.iter().last().unwrap_or(0).to_string().len();
        let (mut text, mut last_node) = (String::new(), None);
        for group in cores.chunk_by(|a, b| place(a) == place(b)) {
            let (node, cache) = place(&group[0]).unwrap_or_default();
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
        text + "\n" + &self.legend(palette)
    }

    fn legend(&self, palette: Palette) -> String {
        let mut text = String::new();
        let mut line = |kind, cpus: &CpuSet, what: &str| {
            if !cpus.is_empty() {
                text += &format!("{}  {what}: {}\n", paint(palette, kind, ""), abridged(cpus));
            }
        };
        for (at, Holder { title, reason, cpus, idle }) in self.holders.iter().enumerate() {
            line(Use::Reserved(at), cpus, &format!("{title} [{reason}]"));
            line(Use::Idle(at), idle, "its idle siblings");
        }
        let all =
            |kind| self.topology.online.iter().filter(|&cpu| self.use_of(cpu) == kind).collect();
        let pooled = count(self.pooled, "container");
        line(Use::Free, &all(Use::Free), &format!("free, in the pool of {pooled}"));
        line(Use::Isolated, &all(Use::Isolated), "free, and outside the pool by isolcpus");
        let system = match self.shares_system {
            true => format!("the system's, in the pool of {pooled}"),
            false => "the system's".to_owned(),
        };
        line(Use::System, &all(Use::System), &system);
        text
    }
}

/// Past the 26th holder the letters come round again, and the legend's lists tell them apart.
fn paint(palette: Palette, kind: Use, before: &str) -> String {
    let letter = |first: u8, at: usize| {
        let text = format!("{before}{}", char::from(first + (at % 26) as u8));
        palette.paint(COLOURS[at % COLOURS.len()], text)
    };
    match kind {
        Use::Reserved(at) => letter(b'A', at),
        Use::Idle(at) => letter(b'a', at),
        Use::System => format!("{before}+"),
        Use::Isolated => format!("{before}~"),
        Use::Free => format!("{before}."),
    }
}

fn abridged(cpus: &CpuSet) -> String {
    Some(cpus.to_string())
        .filter(|list| list.len() <= 32)
        .unwrap_or_else(|| count(cpus.len(), "CPU"))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Numbered as on x86, with two threads to a core.
    fn machine(cores: u32, per_cache: u32, per_node: u32, holders: &[(&str, &str)]) -> Machine {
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
        Machine {
            topology: Topology { online, isolated, cores: groups(1).collect() },
            locality,
            system: CpuSet::from_iter([0, cores]),
            shares_system: true,
            holders: holders.iter().map(holder).collect(),
            pooled: 3,
        }
    }

    #[test]
    fn the_manuals_picture_is_what_is_drawn() {
        let mut drawn = machine(8, 4, 4, &[("1", "9"), ("4-5,12-13", "")]);
        drawn.holders[0].reason += " berth.smt=off";
        (drawn.holders[1].title, drawn.holders[1].reason) =
            ("k8s.io/3f9c1e0b77aa (cache/redis)".into(), "kubelet chose them".into());
        let drawn = drawn.draw(Palette::NONE);
        assert!(include_str!("../../../../docs/tool.md").contains(&drawn), "{drawn}");
    }

    #[test]
    fn a_large_machine_fits_the_width_and_shows_each_cpu_once() {
        for (cores, per_cache) in [(1, 1), (256, 8), (256, 64), (1024, 16)] {
            let drawn = machine(cores, per_cache, cores.min(64), &[("1", "")]).draw(Palette::NONE);
            assert!(drawn.lines().all(|line| line.len() <= 80), "{drawn}");
            let grid = drawn.lines().filter(|line| line.starts_with(' ')).map(|line| &line[12..]);
            let mut cpus =
                Vec::from_iter(grid.flat_map(str::split_whitespace).flat_map(str::parse::<u32>));
            cpus.sort();
            assert_eq!(cpus, Vec::from_iter(0..2 * cores));
        }
    }
}
