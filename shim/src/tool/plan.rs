//! `berth plan`.

use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use berth_config::{CgroupPath, CpuSet, Settings, plain};
use berth_hooks::cgroup::Layout;
use berth_hooks::placement::Class;
use berth_hooks::{Applicant, Error, RawSpec, Survey};
use serde::Serialize;
use serde_json::json;

use super::table::{count, some_of};
use super::{inventory, print, print_json};
use crate::fault::describe;

/// Says what a container with these annotations would get now, or why not, and changes nothing
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  berth plan berth.cores=4\n  berth plan cores=2 smt=off numa=require"
)]
pub struct Arguments {
    /// Annotations; the prefix "berth." may be left out
    #[arg(value_name = "KEY=VALUE", value_parser = annotation)]
    annotations: Vec<(String, String)>,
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
    /// The containers that would leave those CPUs.
    moved: Vec<inventory::Identity>,
    #[serde(skip)]
    titles: Vec<String>,
}

pub fn run(settings: &Settings, arguments: &Arguments) -> Result<ExitCode> {
    let layout = Layout::detect()?;
    let survey = Survey::take(&settings.state_dir, &layout)?;
    match (decide(settings, &survey, &layout, &arguments.annotations), arguments.json) {
        (Ok(outcome), true) => print_json(&outcome)?,
        (Ok(outcome), false) => print(tell(outcome))?,
        (Err(error), true) if !matches!(error.downcast_ref(), Some(Error::File(_))) => {
            return print_json(&json!({"refused": describe(&error)})).map(|()| ExitCode::FAILURE);
        }
        (Err(error), _) => return Err(error),
    }
    Ok(ExitCode::SUCCESS)
}

fn decide(
    settings: &Settings,
    survey: &Survey<'_>,
    layout: &Layout,
    annotations: &[(String, String)],
) -> Result<Outcome> {
    let mut spec = RawSpec::parse(b"{}")?;
    annotations.iter().try_for_each(|(key, value)| spec.annotate(key, value))?;
    let applicant = Applicant { namespace: "default", id: "plan", bundle: Path::new("") };
    let claim =
        survey.decide(settings, applicant, &berth_hooks::plan(settings, applicant, &spec)?)?;
    let mut moved = inventory::of(survey, layout)?;
    moved.retain(|it| {
        let is_there = it.cpus().is_some_and(|cpus| cpus.intersects(&claim.placement.cpus));
        claim.placement.class == Class::Reserved && is_there
    });
    Ok(Outcome {
        class: claim.placement.class,
        cpus: survey.due(&claim)?,
        idle: claim.terms.idle.clone(),
        memory_node: claim.terms.node,
        cgroup_parent: claim.cgroup.parent(),
        titles: moved.iter().map(inventory::Container::title).collect(),
        moved: moved.into_iter().map(|it| it.identity).collect(),
    })
}

fn tell(Outcome { class, cpus, idle, memory_node, cgroup_parent, titles, .. }: Outcome) -> String {
    let verb = if class == Class::Reserved { "reserve" } else { "share" };
    let noun = if cpus.len() == 1 { "CPU" } else { "CPUs" };
    let mut lines = vec![format!("It would {verb} {noun} {cpus}.")];
    lines.extend((!idle.is_empty()).then(|| format!("The siblings {idle} would be kept idle.")));
    lines.extend(memory_node.map(|node| format!("Its memory would be bound to node {node}.")));
    lines.extend(cgroup_parent.map(|parent| format!("Its cgroup would be under {parent}.")));
    if !titles.is_empty() {
        lines.push(format!(
            "{} would move: {}.",
            count(titles.len(), "container"),
            some_of(titles)
        ));
    }
    lines.into_iter().map(|line| plain(line) + "\n").collect()
}

fn annotation(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("give KEY=VALUE, such as berth.cores=2")?;
    Ok((
        format!("berth.{}", key.trim().strip_prefix("berth.").unwrap_or(key.trim())),
        value.to_owned(),
    ))
}
