//! `berth stats`.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use berth_config::settings::Settings;
use berth_sys::ProcStat;
use serde_json::Value;

use crate::arguments::parse_interval;
use crate::container_metrics::{self as metrics, Metric, MetricSource};
use crate::counters;
use crate::inventory::{self, Container};
use crate::output::table::{self, Column, or_absent};
use crate::output::text::format_size;
use crate::output::{keyboard, print, print_json, terminal};
use crate::selection::Selection;
use crate::shim_client::ShimClient;

const COLUMNS: [Column; 12] = [
    Column::left("ID").cut_to(24),
    Column::left("CPUS").cut_to(8),
    Column::right("APP%"),
    Column::right("EXEC%"),
    Column::right("MEM"),
    Column::right("LIMIT").dropped(2),
    Column::right("EXECS").dropped(3),
    Column::right("FAILED").dropped(4),
    Column::right("EXEC-MEM").dropped(0),
    Column::right("OUTPUT").dropped(1),
    Column::right("DROPPED").dropped(5),
    Column::left("NAME").cut_to(20).hidden_if_empty(),
];

/// Shows each container's resource usage, with that of its execs listed separately
///
/// APP% and EXEC% are shares of one CPU. EXEC-MEM is the peak of any exec, and OUTPUT the total so
/// far. A dash stands for what was not measured. On a terminal the table refreshes until you press q.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  berth stats\n  berth stats --once -n k8s.io\n  berth stats --json 3f9c"
)]
pub struct Arguments {
    #[command(flatten)]
    selection: Selection,
    /// The time over which CPU usage is measured, such as 2 or 500ms
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = parse_interval)]
    interval: Duration,
    /// Print one table, as when the output is not a terminal
    #[arg(long)]
    once: bool,
    /// Print every column in full, however wide
    #[arg(long)]
    wide: bool,
    /// Print an array with each container's current metrics, named as in berth metrics
    #[arg(long)]
    json: bool,
}

/// The CPU seconds that a container has used up to a point in time: in total, and in execs.
#[derive(Clone, Copy)]
struct CpuSample {
    at: Instant,
    total: Option<f64>,
    execs: Option<f64>,
}

pub fn run(settings: &Settings, arguments: &Arguments, client: &dyn ShimClient) -> Result<()> {
    let is_selected = arguments.selection.resolve(&inventory::list(settings)?)?;
    // Any warning has been logged by now. Repeating it would break up the table.
    log::set_max_level(log::LevelFilter::Error);
    let is_live = !arguments.once && terminal::supports_cursor_movement();
    let mut before = BTreeMap::new();
    let mut height = 0;
    for round in 0.. {
        let mut containers = inventory::list(settings)?;
        containers.retain(&is_selected);
        let counters = counters::fetch(&containers, client)?;
        let sources = containers.iter().zip(&counters);
        let sources = sources
            .map(|(container, counters)| MetricSource { container, counters: counters.as_ref() });
        if arguments.json {
            return print_json(&sources.map(|it| json_entry(&it)).collect::<Result<Vec<_>>>()?);
        }
        let mut now = BTreeMap::new();
        let rows = sources.map(|source| {
            let (key, sample) = (key(source.container), CpuSample::read(&source));
            let cpu_usage =
                before.get(&key).map(|&before| sample.usage_since(before)).unwrap_or_default();
            now.insert(key, sample);
            row(&source, cpu_usage)
        });
        let width = if arguments.wide { usize::MAX } else { terminal::width() };
        let lines = table::lines(COLUMNS, rows, width);
        if is_live {
            height = redraw(lines, height)?;
        } else if round > 0 {
            return print(lines.join("\n") + "\n");
        }
        before = now;
        if !is_live {
            std::thread::sleep(arguments.interval);
        } else if keyboard::is_quit_within(arguments.interval)? {
            break;
        }
    }
    Ok(())
}

/// Matches a container's samples between rounds. The pid tells a restarted container apart.
fn key(container: &Container) -> (String, Option<u32>) {
    (container.claim.cgroup.to_string(), container.pid())
}

fn json_entry(source: &MetricSource<'_>) -> Result<Value> {
    let mut entry = serde_json::to_value(&source.container.identity)?;
    for metric in metrics::ALL {
        if let Some(value) = (metric.read)(source) {
            let is_time = metric.name.contains("seconds");
            entry[metric.name] = if is_time { value.into() } else { (value as u64).into() };
        }
    }
    Ok(entry)
}

fn row(source: &MetricSource<'_>, cpu_usage: [Option<f64>; 2]) -> [String; 12] {
    let read = |metric: Metric| (metric.read)(source);
    let [app, execs] =
        cpu_usage.map(|share| or_absent(share.map(|it| format!("{:.1}", it * 100.0))));
    let output =
        [metrics::STDOUT, metrics::STDERR].into_iter().filter_map(read).reduce(|a, b| a + b);
    [
        source.container.short_id().to_owned(),
        or_absent(source.container.cpus()),
        app,
        execs,
        or_absent(read(metrics::MEMORY).map(format_size)),
        or_absent(read(metrics::LIMIT).map(format_size)),
        or_absent(read(metrics::EXECS)),
        or_absent(read(metrics::EXEC_FAILURES)),
        or_absent(read(metrics::EXEC_PEAK).map(format_size)),
        or_absent(output.map(format_size)),
        or_absent(read(metrics::DROPPED).map(format_size)),
        or_absent(source.container.identity.name.as_ref()),
    ]
}

/// Replaces the last `height` lines of the terminal, and returns the new height.
fn redraw(mut lines: Vec<String>, height: usize) -> Result<usize> {
    let window = rustix::termios::tcgetwinsize(std::io::stdout()).ok();
    let rows = window.map(|it| usize::from(it.ws_row)).filter(|&rows| rows > 2).unwrap_or(24);
    if lines.len() >= rows {
        let hidden = lines.drain(rows - 2..).count();
        lines.push(format!("and {hidden} more; --once shows all"));
    }
    let up = if height > 0 { format!("\x1b[{height}A") } else { String::new() };
    let text = String::from_iter(lines.iter().map(|line| format!("\r\x1b[K{line}\n")));
    // Line wrapping (DECAWM) is off while drawing, so that each line takes one row.
    print(format!("{up}\x1b[?7l{text}\x1b[J\x1b[?7h"))?;
    Ok(lines.len())
}

impl CpuSample {
    fn read(source: &MetricSource<'_>) -> Self {
        let running = source.counters.iter().flat_map(|counters| &counters.running);
        // An exec that has ended since the shim responded is in neither sum, so the result is
        // unknown.
        let running: Option<f64> = running.map(|&pid| cpu_seconds(pid)).sum();
        let execs =
            (metrics::EXEC_CPU.read)(source).zip(running).map(|(ended, running)| ended + running);
        Self { at: Instant::now(), total: (metrics::CPU.read)(source), execs }
    }

    /// The fractions of one CPU used by the application and by the execs. If the execs' usage is
    /// unknown, everything counts as the application's.
    fn usage_since(self, before: Self) -> [Option<f64>; 2] {
        let elapsed = (self.at - before.at).as_secs_f64();
        let share = |now: Option<f64>, then: Option<f64>| Some((now? - then?).max(0.0) / elapsed);
        let (total, execs) = (share(self.total, before.total), share(self.execs, before.execs));
        [total.map(|total| (total - execs.unwrap_or(0.0)).max(0.0)), execs]
    }
}

/// The CPU time of a process and of the children that it has waited for.
fn cpu_seconds(pid: u32) -> Option<f64> {
    let stat = ProcStat::read(pid).ok()??;
    // The fields utime, stime, cutime and cstime of proc_pid_stat(5).
    let ticks: u64 = (14..=17).map(|field| stat.number(field)).sum::<Option<_>>()?;
    Some(ticks as f64 / rustix::param::clock_ticks_per_second() as f64)
}
