//! `berth noise`.

mod intruder;
mod kernel_work;
mod report;
mod switches;
mod tasks;

use std::time::Duration;

use anyhow::{Result, bail};
use berth_cgroups::Layout;
use berth_config::plain;
use berth_config::settings::Settings;

pub use self::intruder::{Context, Intruder};
pub use self::report::{CpuReport, measure};
use crate::arguments::parse_interval;
use crate::inventory;
use crate::output::text::{count, wrap};
use crate::output::{print, print_json, terminal};
use crate::selection::Selection;

/// The most sources of one kind that are printed for a CPU. `--json` has all.
const SHOWN: usize = 8;

/// Shows what disturbs each reserved CPU, and the remedy for each source
///
/// Other tasks are ranked by the time that they really took. This program keeps off the reserved CPUs.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  berth noise\n  berth noise --interval 10s shop-redis-1")]
pub struct Arguments {
    #[command(flatten)]
    selection: Selection,
    /// How long to watch, such as 10 or 500ms
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = parse_interval)]
    interval: Duration,
    /// Print an array with an object for each CPU
    #[arg(long)]
    json: bool,
}

pub fn run(settings: &Settings, arguments: &Arguments) -> Result<()> {
    let layout = Layout::detect()?;
    let snapshot = inventory::take_snapshot(settings, &layout)?;
    let containers = inventory::from_snapshot(&snapshot, &layout)?;
    let is_selected = arguments.selection.resolve(&containers)?;
    let (owners, others): (Vec<_>, Vec<_>) =
        containers.iter().filter(|it| is_selected(it)).partition(|it| it.claim.is_reserved());
    if let Some(other) = others.first().filter(|_| arguments.selection.has_ids()) {
        bail!("{} has no reserved CPUs", other.title());
    }
    let context = Context { layout: &layout, snapshot: &snapshot, containers: &containers };
    let reports = if owners.is_empty() {
        Vec::new()
    } else {
        measure(&context, &owners, arguments.interval)?
    };
    match &reports[..] {
        _ if arguments.json => print_json(&reports),
        [] => print("No CPU is reserved.\n"),
        [first, ..] => {
            let unseen = first
                .unseen
                .iter()
                .map(|what| wrap(&format!("Not seen: {what}."), 2, terminal::width()));
            print(String::from_iter(reports.iter().map(render).chain(unseen)))
        }
    }
}

fn render(report: &CpuReport) -> String {
    let CpuReport { cpu, owner, seconds, intruders, interrupts, softirqs, .. } = report;
    let line = |text: String| wrap(&plain(text), 12, terminal::width());
    let entry = |amount: String, what: String, remedy: &str| {
        line(format!("{amount:>10}  {what}")) + &line(format!("{:12}fix: {remedy}", ""))
    };
    let rate = |count: u64| format!("{:.0}/s", (count as f64 / seconds).ceil());

    let mut by_time = Vec::from_iter(intruders.iter().take(SHOWN).map(|it| {
        let pid = it.pid.map(|pid| format!(" ({pid})")).unwrap_or_default();
        let place = it.container.as_ref().or(it.unit.as_ref()).map(|it| format!(" in {it}"));
        (it.share, format!("{}{pid}{}", it.name, place.unwrap_or_default()), &*it.remedy)
    }));
    for (share, what, remedy) in [
        (report.interrupt_share, "interrupt handlers", "see the interrupts below"),
        (report.softirq_share, "softirqs", "see the softirqs below"),
        (
            report.steal_share,
            "steal",
            "have the hypervisor give this virtual CPU a core of its own",
        ),
    ] {
        by_time.extend(
            share.filter(|&share| share > 0.0).map(|share| (share, what.to_owned(), remedy)),
        );
    }
    by_time.sort_by(|a, b| b.0.total_cmp(&a.0));

    let waited =
        report.waiting_share.map(|it| format!(", which waited {} of the time", percent(it)));
    let mut text = wrap(
        &plain(format!("CPU {cpu} of {owner}{}", waited.unwrap_or_default())),
        2,
        terminal::width(),
    );
    if intruders.is_empty() {
        text += &line(format!("{:12}no other task ran", ""));
    }
    text.extend(
        by_time.into_iter().map(|(share, what, remedy)| entry(percent(share), what, remedy)),
    );
    text.extend(interrupts.iter().take(SHOWN).map(|it| {
        let kind = if it.movable { "movable" } else { "not movable" };
        entry(rate(it.count), format!("interrupt {} ({}), {kind}", it.source, it.name), it.remedy)
    }));
    text.extend(
        softirqs.iter().map(|it| entry(rate(it.count), format!("softirq {}", it.name), it.remedy)),
    );
    let hidden = intruders.len().saturating_sub(SHOWN) + interrupts.len().saturating_sub(SHOWN);
    text.extend((hidden > 0).then(|| {
        line(format!("{:12}and {}; --json has all", "", count(hidden, "smaller source")))
    }));
    text + "\n"
}

fn percent(share: f64) -> String {
    match share * 100.0 {
        percent if percent > 0.0 && percent < 0.01 => "<0.01%".to_owned(),
        percent => format!("{percent:.2}%"),
    }
}
