//! `berth plan`.

use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use berth_cgroups::Layout;
use berth_config::settings::Settings;
use berth_config::{CgroupPath, CpuSet, plain};
use berth_ledger::{ContainerRef, Error, Plan, RawSpec, Snapshot};
use berth_placement::Class;
use berth_sys::describe;
use serde::Serialize;
use serde_json::json;

use crate::arguments::parse_annotation;
use crate::inventory;
use crate::output::text::{count, short_list};
use crate::output::{print, print_json};

/// Shows what a container with these annotations would get now, or why not; changes nothing
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  berth plan berth.cores=4\n  berth plan cores=2 smt=off numa=require"
)]
pub struct Arguments {
    /// Annotations; the prefix "berth." may be left out
    #[arg(value_name = "KEY=VALUE", value_parser = parse_annotation)]
    annotations: Vec<(String, String)>,
    /// The containerd namespace, which matters for berth.hold. Docker's is moby
    #[arg(short, long, default_value = "default")]
    namespace: String,
    /// Print an object
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Outcome {
    class: Class,
    cpus: CpuSet,
    idle: CpuSet,
    memory_node: Option<u32>,
    cgroup_parent: Option<CgroupPath>,
    /// The containers that would be moved off those CPUs.
    moved: Vec<inventory::Identity>,
    /// Why it would get those CPUs, in sentences.
    why: Vec<String>,
    #[serde(skip)]
    titles: Vec<String>,
}

pub fn run(settings: &Settings, arguments: &Arguments) -> Result<ExitCode> {
    let layout = Layout::detect()?;
    let snapshot = Snapshot::take(&settings.state_dir, &layout)?;
    match (decide(settings, &snapshot, &layout, arguments), arguments.json) {
        (Ok(outcome), true) => print_json(&outcome)?,
        (Ok(outcome), false) => print(render(outcome))?,
        (Err(error), true) if !matches!(error.downcast_ref(), Some(Error::File(_))) => {
            return print_json(&json!({"refused": describe(error.as_ref())}))
                .map(|()| ExitCode::FAILURE);
        }
        (Err(error), _) => return Err(error),
    }
    Ok(ExitCode::SUCCESS)
}

fn decide(
    settings: &Settings,
    snapshot: &Snapshot<'_>,
    layout: &Layout,
    Arguments { annotations, namespace, .. }: &Arguments,
) -> Result<Outcome> {
    let mut spec = RawSpec::parse(b"{}")?;
    annotations.iter().try_for_each(|(key, value)| spec.annotate(key, value))?;
    let container = ContainerRef::new(namespace, "plan", Path::new(""));
    let plan = Plan::new(settings, container, &spec)?;
    let claim = snapshot.decide(settings, container, &plan)?;
    let mut moved = inventory::from_snapshot(snapshot, layout)?;
    moved.retain(|it| {
        let overlaps = it.cpus().is_some_and(|cpus| cpus.intersects(&claim.placement.cpus));
        claim.placement.class == Class::Reserved && overlaps
    });
    Ok(Outcome {
        class: claim.placement.class,
        cpus: snapshot.desired_cpus(&claim)?,
        idle: claim.terms.idle.clone(),
        memory_node: claim.terms.node,
        cgroup_parent: claim.cgroup.parent(),
        why: snapshot.explain(&plan, &claim)?,
        titles: moved.iter().map(inventory::Container::title).collect(),
        moved: moved.into_iter().map(|it| it.identity).collect(),
    })
}

fn render(
    Outcome { class, cpus, idle, memory_node, cgroup_parent, why, titles, .. }: Outcome,
) -> String {
    let verb = if class == Class::Reserved { "reserve" } else { "share" };
    let noun = if cpus.len() == 1 { "CPU" } else { "CPUs" };
    let mut lines = vec![format!("It would {verb} {noun} {cpus}.")];
    lines.extend(why);
    lines.extend((!idle.is_empty()).then(|| format!("The siblings {idle} would be kept idle.")));
    lines.extend(memory_node.map(|node| format!("Its memory would be bound to node {node}.")));
    lines.extend(cgroup_parent.map(|parent| format!("Its cgroup would be under {parent}.")));
    if !titles.is_empty() {
        lines.push(format!(
            "{} would move: {}.",
            count(titles.len(), "container"),
            short_list(titles)
        ));
    }
    lines.into_iter().map(|line| plain(line) + "\n").collect()
}
