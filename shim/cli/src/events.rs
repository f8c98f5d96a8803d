//! `berth events`.

use std::collections::HashSet;
use std::io;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use berth_cgroups::Layout;
use berth_config::settings::Settings;
use berth_config::{CpuSet, plain};
use berth_ledger::events::{self, Event};
use berth_ledger::{Snapshot, names};
use berth_sys::poll;
use rustix::event::PollFlags;

use crate::arguments::parse_since;
use crate::output::table::or_absent;
use crate::output::text::wrap;
use crate::output::{print, terminal};

/// No file changes when a hold runs out, so following takes polling.
const POLL_INTERVAL: Duration = Duration::from_millis(250);
const HEADINGS: [&str; 4] = ["TIME", "EVENT", "CPUS", "CONTAINER"];

/// Shows who had which CPUs when, and who was refused and why, oldest first
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  berth events --since 1d\n  berth events --cpu 5\n  berth events --follow --json"
)]
pub struct Arguments {
    /// Begin at a time: 2027-01-15T08:00:00Z, 2027-01-15 (UTC), Unix seconds, or an age such as 1h30m
    #[arg(long, value_name = "TIME", value_parser = parse_since)]
    since: Option<SystemTime>,
    /// Keep printing new events
    #[arg(short, long)]
    follow: bool,
    /// Only those about one of these CPUs, such as 5 or 2-3,8
    #[arg(long, value_name = "CPUS")]
    cpu: Option<CpuSet>,
    /// Print an object a line
    #[arg(long)]
    json: bool,
}

pub fn run(settings: &Settings, arguments: &Arguments) -> Result<()> {
    let (state_dir, log_dir, layout) = (&settings.state_dir, &settings.logs.dir, Layout::detect()?);
    let (mut printed, mut last_change) = (HashSet::new(), None);
    let mut heading = (!arguments.json).then(|| row(HEADINGS));
    loop {
        // These come first: whoever removes such a hold has queued its event.
        let unrecorded = Snapshot::take(state_dir, &layout)?.unrecorded_events(log_dir)?;
        let stamps = events::paths(state_dir, log_dir)
            .map(|path| path.metadata().ok().map(|it| (it.len(), it.modified().ok())));
        let change = Some((stamps, unrecorded.len(), events::queued(state_dir, log_dir)?));
        if change != last_change {
            let mut all = events::read(state_dir, log_dir)?;
            all.extend(unrecorded);
            let earlier = std::mem::take(&mut printed);
            all.retain(|it| printed.insert(it.key()) && !earlier.contains(&it.key()));
            let lines =
                all.iter().filter(|it| arguments.includes(it)).map(|it| arguments.render(it));
            print(heading.take().unwrap_or_default() + &lines.collect::<Result<String>>()?)?;
            last_change = change;
        }
        // Standard output reports an error once its reader has closed it.
        let deadline = Instant::now() + POLL_INTERVAL;
        if !arguments.follow || poll::wait_for(io::stdout(), PollFlags::empty(), deadline)? {
            return Ok(());
        }
    }
}

impl Arguments {
    fn includes(&self, event: &Event) -> bool {
        let has =
            |wanted: &CpuSet| event.cpus.iter().chain(&event.from).any(|it| it.intersects(wanted));
        self.since.is_none_or(|since| event.at() >= Some(since))
            && self.cpu.as_ref().is_none_or(has)
    }

    fn render(&self, event: &Event) -> Result<String> {
        if self.json {
            return Ok(terminal::escape_json(&serde_json::to_string(event)?) + "\n");
        }
        let Event { time, namespace, id, name, cpus, from, hold, until, reason, .. } = event;
        let kind = format!("{:?}", event.event).to_lowercase();
        let list = |cpus: &Option<CpuSet>| or_absent(cpus.as_ref().filter(|it| !it.is_empty()));
        let title = names::title(namespace, id, name.as_deref());
        let details = [
            from.as_ref().map(|_| format!("from CPUs {}", list(from))),
            hold.as_ref().map(|hold| format!("hold {hold}")),
            until.as_ref().map(|until| format!("until {}", to_seconds(until))),
            reason.clone(),
        ];
        let details = Vec::from_iter(details.into_iter().flatten()).join(", ");
        let details = (!details.is_empty())
            .then(|| wrap(&plain(format!("    {details}")), 4, terminal::width()));
        Ok(row([&to_seconds(time), &kind, &list(cpus), &title]) + &details.unwrap_or_default())
    }
}

/// The widths are fixed, since later rows are not known yet.
fn row([time, kind, cpus, container]: [&str; 4]) -> String {
    wrap(&plain(format_args!("{time:20}  {kind:8}  {cpus:5}  {container}")), 4, terminal::width())
}

fn to_seconds(time: &str) -> String {
    time.split_once('.').map_or_else(|| time.to_owned(), |(seconds, _)| format!("{seconds}Z"))
}
