//! `berth ps`.

use anyhow::Result;
use berth_config::settings::Settings;
use berth_config::{CgroupPath, CpuSet};
use serde::Serialize;

use crate::inventory::{self, Container, Identity};
use crate::output::table::{self, or_absent};
use crate::output::{print, print_json};
use crate::selection::Selection;

/// Lists the containers, with the CPUs that the kernel gives each
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  berth ps\n  berth ps -n k8s.io\n  berth ps --json 3f9c")]
pub struct Arguments {
    #[command(flatten)]
    selection: Selection,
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
}

pub fn run(settings: &Settings, arguments: &Arguments) -> Result<()> {
    let mut containers = inventory::list(settings)?;
    let is_selected = arguments.selection.resolve(&containers)?;
    containers.retain(is_selected);
    if arguments.json {
        return print_json(&Vec::from_iter(containers.iter().map(entry)));
    }
    let row = |it: &Container| {
        [
            it.short_id().to_owned(),
            it.claim.namespace.clone(),
            it.class().to_owned(),
            or_absent(it.cpus()),
            or_absent(it.pid()),
            it.engine.clone(),
            or_absent(it.name()),
            it.claim.cgroup.to_string().replace(&it.claim.id, &id_glob(it)),
        ]
    };
    let headings = ["ID", "NAMESPACE", "CLASS", "CPUS", ">PID", "ENGINE", "NAME", "CGROUP"];
    print(table::lines(headings, containers.iter().map(row)).join("\n") + "\n")
}

fn entry(container: &Container) -> Entry<'_> {
    Entry {
        identity: &container.identity,
        class: container.class(),
        cpus: container.cpus(),
        idle: &container.claim.terms.idle,
        pid: container.pid(),
        engine: &container.engine,
        cgroup: &container.claim.cgroup,
        reason: &container.reason,
    }
}

/// The short id as a shell glob, so that a printed cgroup path can be pasted into a command.
fn id_glob(container: &Container) -> String {
    let short = container.short_id();
    if short == container.claim.id { short.to_owned() } else { format!("{short}*") }
}
