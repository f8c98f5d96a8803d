//! `berth ps`.

use anyhow::Result;
use berth_config::settings::Settings;
use berth_config::{CgroupPath, CpuSet, plain};
use serde::Serialize;

use crate::inventory::{self, Container, Identity};
use crate::output::table::{self, Column, or_absent};
use crate::output::text::wrap;
use crate::output::{print, print_json, terminal};
use crate::selection::Selection;

const COLUMNS: [Column; 10] = [
    Column::left("ID").cut_to(24),
    Column::left("NAMESPACE").dropped(3),
    Column::left("CLASS"),
    Column::left("CPUS").cut_to(16),
    Column::right("PID").dropped(2),
    Column::left("ENGINE").dropped(1),
    Column::left("SHIM"),
    Column::left("HOLD").cut_to(12).hidden_if_empty(),
    Column::left("NAME").cut_to(40).hidden_if_empty(),
    Column::left("CGROUP").dropped(0),
];

/// Lists the containers, with the CPUs that the kernel gives each
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  berth ps\n  berth ps -n k8s.io\n  berth ps --json shop-redis-1"
)]
pub struct Arguments {
    #[command(flatten)]
    selection: Selection,
    /// Print every column in full, however wide
    #[arg(long)]
    wide: bool,
    /// Print an array of objects, with full ids
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Entry<'a> {
    #[serde(flatten)]
    identity: &'a Identity,
    class: &'a str,
    cpus: Option<CpuSet>,
    idle: &'a CpuSet,
    pid: Option<u32>,
    engine: &'a str,
    cgroup: &'a CgroupPath,
    reason: &'a str,
    hold: Option<String>,
    shares_cpus_with: Vec<&'a str>,
    shim_version: Option<&'a str>,
    unmet: Option<&'a str>,
}

pub fn run(settings: &Settings, arguments: &Arguments) -> Result<()> {
    let all = inventory::list(settings)?;
    let is_selected = arguments.selection.resolve(&all)?;
    let containers = Vec::from_iter(all.iter().filter(|it| is_selected(it)));
    if arguments.json {
        return print_json(&Vec::from_iter(containers.iter().map(|it| entry(it, &all))));
    }
    let row = |it: &&Container| {
        [
            it.short_id().to_owned(),
            it.claim.namespace.clone(),
            it.class().to_owned(),
            or_absent(it.cpus()),
            or_absent(it.pid()),
            it.engine.clone(),
            or_absent(it.shim_version.as_ref()),
            or_absent(it.claim.hold()),
            or_absent(it.identity.name.as_ref()),
            it.claim.cgroup.to_string().replace(&it.claim.id, &id_glob(it)),
        ]
    };
    let width = if arguments.wide { usize::MAX } else { terminal::width() };
    let table = table::lines(COLUMNS, containers.iter().map(row), width).join("\n");
    let notes = containers.iter().flat_map(|it| notes(it, &all));
    let notes = String::from_iter(notes.map(|note| wrap(&plain(note), 2, width)));
    print(table + if notes.is_empty() { "\n" } else { "\n\n" } + &notes)
}

/// What is unusual about a container, and has no column.
fn notes(container: &Container, all: &[Container]) -> Vec<String> {
    let title = container.title();
    let unmet = container.unmet.iter().map(|reason| format!("unmet: {title}: {reason}"));
    let shares = |other: &Container| format!("{title} shares its CPUs with {}", other.title());
    unmet.chain(sharing(container, all).map(shares)).collect()
}

fn sharing<'a>(own: &'a Container, all: &'a [Container]) -> impl Iterator<Item = &'a Container> {
    all.iter().filter(|other| other.claim.shares_cpus_with(&own.claim))
}

fn entry<'a>(container: &'a Container, all: &'a [Container]) -> Entry<'a> {
    Entry {
        identity: &container.identity,
        class: container.class(),
        cpus: container.cpus(),
        idle: &container.claim.terms.idle,
        pid: container.pid(),
        engine: &container.engine,
        cgroup: &container.claim.cgroup,
        reason: &container.reason,
        hold: container.claim.hold().map(ToString::to_string),
        shares_cpus_with: sharing(container, all).map(|other| &*other.claim.id).collect(),
        shim_version: container.shim_version.as_deref(),
        unmet: container.unmet.as_deref(),
    }
}

/// The short id as a shell glob, so that a printed cgroup path can be pasted into a command.
fn id_glob(container: &Container) -> String {
    let short = container.short_id();
    if short == container.claim.id { short.to_owned() } else { format!("{short}*") }
}
