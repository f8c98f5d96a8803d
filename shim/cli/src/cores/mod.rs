//! `berth cores`.

mod cpu_map;

use anyhow::{Result, ensure};
use berth_cgroups::Layout;
use berth_config::settings::Settings;
use berth_config::{CpuSet, plain};
use berth_placement::{Class, Locality, Topology, system_cpus};
use serde_json::{Value, json};

use self::cpu_map::{CpuMap, CpuUse, Holder};
use crate::inventory::{self, Container};
use crate::output::terminal::Palette;
use crate::output::text::count;
use crate::output::{print, print_json};

/// Draws the host's CPUs and their reservations, or explains which containers can use some CPUs
///
/// Each column is a physical core, with its threads below each other.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  berth cores\n  berth cores 5\n  berth cores --json 2-3,8")]
pub struct Arguments {
    /// CPUs to explain, such as 5 or 2-3,8
    cpus: Option<CpuSet>,
    /// Print an array with an object for each CPU
    #[arg(long)]
    json: bool,
}

pub fn run(settings: &Settings, Arguments { cpus, json }: &Arguments) -> Result<()> {
    let layout = Layout::detect()?;
    let snapshot = inventory::take_snapshot(settings, &layout)?;
    let containers = inventory::from_snapshot(&snapshot, &layout)?;
    let topology = Topology::read()?;
    let owners = containers.iter().filter(|it| it.claim.placement.class == Class::Reserved);
    let mut owners = Vec::from_iter(owners);
    owners.sort_by_key(|owner| owner.claim.placement.cpus.iter().next());
    let holder = |owner: &&Container| Holder {
        title: plain(owner.title()),
        reason: plain(&owner.reason),
        cpus: owner.claim.own_cpus(),
        idle: owner.claim.terms.idle.clone(),
    };
    let unreadable = snapshot.corrupt_records()?.into_iter().filter(|(_, cpus)| !cpus.is_empty());
    let unreadable = unreadable.map(|(corrupt, cpus)| Holder {
        title: "an unreadable record".to_owned(),
        reason: format!("{:?}", corrupt.path),
        cpus,
        idle: CpuSet::default(),
    });
    let map = CpuMap {
        locality: Locality::read(&topology.online)?,
        system: system_cpus(&topology, &settings.cores),
        shares_system: settings.cores.share_system,
        holders: owners.iter().map(holder).chain(unreadable).collect(),
        pool_containers: containers.len() - owners.len(),
        topology,
    };
    let online = &map.topology.online;
    let requested = cpus.as_ref().unwrap_or(online);
    ensure!(requested.is_subset(online), "CPU {} is not online; {online} are", requested - online);
    // The effective cpusets, which can differ from what the ledger calls for.
    let allowed = Vec::from_iter(containers.iter().map(|it| (it, it.cpus().unwrap_or_default())));
    let containers_on =
        |cpu| allowed.iter().filter(move |(_, cpus)| cpus.contains(cpu)).map(|(it, _)| *it);
    if *json {
        let entry = |cpu| entry(&map, cpu, &owners, containers_on(cpu));
        print_json(&Vec::from_iter(requested.iter().map(entry)))
    } else if cpus.is_some() {
        print(String::from_iter(
            requested.iter().map(|cpu| explain(&map, cpu, &Vec::from_iter(containers_on(cpu)))),
        ))
    } else {
        print(map.draw(Palette::detect()))
    }
}

fn entry<'a>(
    map: &CpuMap,
    cpu: u32,
    owners: &[&Container],
    containers: impl Iterator<Item = &'a Container>,
) -> Value {
    let (kind, holder) = match map.use_of(cpu) {
        CpuUse::Reserved(at) => ("reserved", owners.get(at)),
        CpuUse::Idle(at) => ("idle", owners.get(at)),
        CpuUse::System => ("system", None),
        CpuUse::Isolated => ("isolated", None),
        CpuUse::Free => ("free", None),
    };
    json!({
        "cpu": cpu,
        "node": map.node_of(cpu),
        "cache": map.cache_of(cpu),
        "core": map.core_of(cpu),
        "use": kind,
        "holder": holder.map(|holder| &holder.identity),
        "reason": holder.map(|holder| &holder.reason),
        "containers": Vec::from_iter(containers.map(|it| &it.identity)),
    })
}

fn explain(map: &CpuMap, cpu: u32, containers: &[&Container]) -> String {
    let siblings = &map.core_of(cpu) - &CpuSet::from_iter([cpu]);
    let siblings = if siblings.is_empty() { String::new() } else { format!(", beside {siblings}") };
    let (node, cache) = (map.node_of(cpu), map.cache_of(cpu));
    let state = match map.use_of(cpu) {
        CpuUse::Reserved(at) => format!("is reserved by {}", map.holders[at].title),
        CpuUse::Idle(at) => {
            let Holder { title, reason, .. } = &map.holders[at];
            format!("is kept idle by {title}: {reason}")
        }
        CpuUse::System => "is a system CPU, by cores.system".to_owned(),
        CpuUse::Isolated => "is free, and outside the pool by isolcpus".to_owned(),
        CpuUse::Free => "is free, in the shared pool".to_owned(),
    };
    let mut text = format!("CPU {cpu} (node {node}, cache {cache}{siblings}) {state}.\n");
    let end = if containers.is_empty() { '.' } else { ':' };
    text += &format!("  {} can run on it{end}\n", count(containers.len(), "container"));
    for it in containers {
        text += &(plain(format_args!("  - {}, {}: {}", it.title(), it.class(), it.reason)) + "\n");
    }
    text
}
