//! `berth cores`.

mod picture;

use anyhow::{Result, ensure};
use berth_config::{CpuSet, Settings, plain};
use berth_hooks::cgroup::Layout;
use berth_hooks::placement::{self, Class};
use berth_hooks::{Locality, Topology};
use serde_json::{Value, json};

use self::picture::{Holder, Machine, Use};
use super::inventory::{self, Container};
use super::table::count;
use super::terminal::Palette;
use super::{print, print_json};

/// Draws the machine and who holds each CPU, or says who is on some CPUs and why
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
    let survey = inventory::survey(settings, &layout)?;
    let containers = inventory::of(&survey, &layout)?;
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
    let unreadable = survey.unreadable()?.into_iter().filter(|(_, cpus)| !cpus.is_empty());
    let unreadable = unreadable.map(|(corrupt, cpus)| Holder {
        title: "an unreadable record".to_owned(),
        reason: format!("{:?}", corrupt.path),
        cpus,
        idle: CpuSet::default(),
    });
    let machine = Machine {
        locality: Locality::read(&topology.online)?,
        system: placement::system(&topology, &settings.cores),
        shares_system: settings.cores.share_system,
        holders: owners.iter().map(holder).chain(unreadable).collect(),
        pooled: containers.len() - owners.len(),
        topology,
    };
    let online = &machine.topology.online;
    let asked = cpus.as_ref().unwrap_or(online);
    ensure!(asked.is_subset(online), "CPU {} is not online; {online} are", asked - online);
    // What the kernel allows, rather than what the ledger intends.
    let allowed = Vec::from_iter(containers.iter().map(|it| (it, it.cpus().unwrap_or_default())));
    let on = |cpu| allowed.iter().filter(move |(_, cpus)| cpus.contains(cpu)).map(|(it, _)| *it);
    if *json {
        let entry = |cpu| entry(&machine, cpu, &owners, on(cpu));
        print_json(&Vec::from_iter(asked.iter().map(entry)))
    } else if cpus.is_some() {
        print(String::from_iter(
            asked.iter().map(|cpu| explain(&machine, cpu, &Vec::from_iter(on(cpu)))),
        ))
    } else {
        print(machine.draw(Palette::detect()))
    }
}

fn entry<'a>(
    machine: &Machine,
    cpu: u32,
    owners: &[&Container],
    containers: impl Iterator<Item = &'a Container>,
) -> Value {
    let (kind, holder) = match machine.use_of(cpu) {
        Use::Reserved(at) => ("reserved", owners.get(at)),
        Use::Idle(at) => ("idle", owners.get(at)),
        Use::System => ("system", None),
        Use::Isolated => ("isolated", None),
        Use::Free => ("free", None),
    };
    json!({
        "cpu": cpu,
        "node": machine.node_of(cpu),
        "cache": machine.cache_of(cpu),
        "core": machine.core_of(cpu),
        "use": kind,
        "holder": holder.map(|holder| &holder.identity),
        "reason": holder.map(|holder| &holder.reason),
        "containers": Vec::from_iter(containers.map(|it| &it.identity)),
    })
}

fn explain(machine: &Machine, cpu: u32, containers: &[&Container]) -> String {
    let siblings = &machine.core_of(cpu) - &CpuSet::from_iter([cpu]);
    let siblings = if siblings.is_empty() { String::new() } else { format!(", beside {siblings}") };
    let (node, cache) = (machine.node_of(cpu), machine.cache_of(cpu));
    let state = match machine.use_of(cpu) {
        Use::Reserved(at) => format!("is reserved by {}", machine.holders[at].title),
        Use::Idle(at) => {
            let Holder { title, reason, .. } = &machine.holders[at];
            format!("is kept idle by {title}: {reason}")
        }
        Use::System => "is the system's, by cores.system".to_owned(),
        Use::Isolated => "is free, and outside the pool by isolcpus".to_owned(),
        Use::Free => "is free, in the shared pool".to_owned(),
    };
    let mut text = format!("CPU {cpu} (node {node}, cache {cache}{siblings}) {state}.\n");
    let end = if containers.is_empty() { '.' } else { ':' };
    text += &format!("  {} can run on it{end}\n", count(containers.len(), "container"));
    for it in containers {
        text += &(plain(format_args!("  - {}, {}: {}", it.title(), it.class(), it.reason)) + "\n");
    }
    text
}
