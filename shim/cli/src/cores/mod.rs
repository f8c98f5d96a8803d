//! `berth cores`.

mod cpu_map;

use anyhow::{Result, ensure};
use berth_cgroups::Layout;
use berth_config::settings::Settings;
use berth_config::{CpuSet, plain};
use berth_ledger::{Snapshot, Waiter};
use berth_placement::{Locality, Topology, system_cpus};
use serde_json::{Value, json};

use self::cpu_map::Holder;
pub use self::cpu_map::{CpuMap, CpuUse};
use crate::inventory::{self, Container};
use crate::output::terminal::{self, Palette};
use crate::output::text::{count, wrap};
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
    let (map, owners) = (read_map(settings, &snapshot, &containers)?, owners(&containers));
    let online = &map.topology.online;
    let requested = cpus.as_ref().unwrap_or(online);
    ensure!(requested.is_subset(online), "CPU {} is not online; {online} are", requested - online);
    // The effective cpusets, which can differ from what the ledger calls for.
    let allowed = Vec::from_iter(containers.iter().map(|it| (it, it.cpus().unwrap_or_default())));
    let containers_on =
        |cpu| allowed.iter().filter(move |(_, cpus)| cpus.contains(cpu)).map(|(it, _)| *it);
    let wrapped = |line: String| wrap(&plain(line), 4, terminal::width());
    if *json {
        let entry = |cpu| entry(&map, cpu, &owners, containers_on(cpu));
        print_json(&Vec::from_iter(requested.iter().map(entry)))
    } else if cpus.is_some() {
        let explain = |cpu| explain(&map, cpu, &Vec::from_iter(containers_on(cpu)));
        print(String::from_iter(requested.iter().flat_map(explain).map(wrapped)))
    } else {
        let summary =
            String::from_iter(summary(settings, &map, &snapshot)?.into_iter().map(wrapped));
        print(map.draw(Palette::detect(), terminal::width()) + "\n" + &summary)
    }
}

/// The use of each of the host's CPUs.
pub fn read_map(
    settings: &Settings,
    snapshot: &Snapshot<'_>,
    containers: &[Container],
) -> Result<CpuMap> {
    let (topology, owners) = (Topology::read()?, owners(containers));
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
    let holds =
        if settings.cores.hold_for.is_zero() { Vec::new() } else { snapshot.idle_holds()? };
    Ok(CpuMap {
        locality: Locality::read(&topology.online)?,
        system: system_cpus(&topology, &settings.cores),
        shares_system: settings.cores.share_system,
        holders: owners.iter().map(holder).chain(unreadable).collect(),
        pool_containers: containers.len() - owners.len(),
        holds: holds.iter().map(|it| (it.title(), it.cpus().clone())).collect(),
        topology,
    })
}

/// The containers that have a reservation, by their first CPU.
fn owners(containers: &[Container]) -> Vec<&Container> {
    let mut owners = Vec::from_iter(containers.iter().filter(|it| it.claim.is_reserved()));
    owners.sort_by_key(|owner| owner.claim.placement.cpus.iter().next());
    owners
}

/// How many more CPUs can be reserved without a grant.
pub fn count_reservable(
    settings: &Settings,
    map: &CpuMap,
    snapshot: &Snapshot<'_>,
) -> Result<usize> {
    let usable = &map.topology.online & &snapshot.cpus_of_root()?;
    let is_taken = |&cpu: &u32| {
        matches!(map.use_of(cpu), CpuUse::Reserved(_) | CpuUse::Idle(_) | CpuUse::Held(_))
    };
    let taken = CpuSet::from_iter(usable.iter().filter(is_taken));
    let mut topology = Topology { online: usable.clone(), ..map.topology.clone() };
    if map.pool_containers == 0 {
        // No CPU has to be left for the pool, which has none of these.
        topology.isolated = usable.clone();
    }
    let mut cores = settings.cores.clone();
    cores.system = Some(system_cpus(&map.topology, &cores));
    let free = berth_placement::count_reservable(&topology, &cores, &taken);
    Ok(free.saturating_sub(snapshot.unused_grants()?))
}

/// How many CPUs are left, and who waits for some.
fn summary(settings: &Settings, map: &CpuMap, snapshot: &Snapshot<'_>) -> Result<Vec<String>> {
    let (left, all) =
        (count_reservable(settings, map, snapshot)?, count(map.topology.online.len(), "CPU"));
    let free = format!("{left} of {all} can still be reserved.");
    let waits = |it: &Waiter| {
        format!("{} is waiting for CPUs, for {} s more.", it.title, it.remaining().as_secs())
    };
    let granted = Some(snapshot.unused_grants()?).filter(|&it| it > 0);
    let granted = granted.map(|it| format!("Pods have grants for {} more.", count(it, "CPU")));
    Ok([free].into_iter().chain(granted).chain(snapshot.waiters()?.iter().map(waits)).collect())
}

fn entry<'a>(
    map: &CpuMap,
    cpu: u32,
    owners: &[&Container],
    containers: impl Iterator<Item = &'a Container>,
) -> Value {
    let (holder, hold) = match map.use_of(cpu) {
        CpuUse::Reserved(at) | CpuUse::Idle(at) => (owners.get(at), None),
        CpuUse::Held(at) => (None, Some(format!("held for {}", map.holds[at].0))),
        CpuUse::System | CpuUse::Isolated | CpuUse::Free => (None, None),
    };
    json!({
        "cpu": cpu,
        "node": map.node_of(cpu),
        "cache": map.cache_of(cpu),
        "core": map.core_of(cpu),
        "use": map.use_of(cpu).name(),
        "holder": holder.map(|holder| &holder.identity),
        "reason": holder.map(|holder| holder.reason.clone()).or(hold),
        "containers": Vec::from_iter(containers.map(|it| &it.identity)),
    })
}

fn explain(map: &CpuMap, cpu: u32, containers: &[&Container]) -> Vec<String> {
    let siblings = &map.core_of(cpu) - &CpuSet::from_iter([cpu]);
    let siblings = if siblings.is_empty() { String::new() } else { format!(", beside {siblings}") };
    let (node, cache) = (map.node_of(cpu), map.cache_of(cpu));
    let state = match map.use_of(cpu) {
        CpuUse::Reserved(at) => format!("is reserved by {}", map.holders[at].title),
        CpuUse::Idle(at) => {
            let Holder { title, reason, .. } = &map.holders[at];
            format!("is kept idle by {title}: {reason}")
        }
        CpuUse::Held(at) => format!("is in the pool, and held for {}", map.holds[at].0),
        CpuUse::System => "is a system CPU, by cores.system".to_owned(),
        CpuUse::Isolated => "is free, and outside the pool by isolcpus".to_owned(),
        CpuUse::Free => "is free, in the shared pool".to_owned(),
    };
    let end = if containers.is_empty() { '.' } else { ':' };
    let head = [
        format!("CPU {cpu} (node {node}, cache {cache}{siblings}) {state}."),
        format!("  {} can run on it{end}", count(containers.len(), "container")),
    ];
    let item = |it: &&Container| format!("  - {}, {}: {}", it.title(), it.class(), it.reason);
    head.into_iter().chain(containers.iter().map(item)).collect()
}
