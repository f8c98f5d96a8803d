//! `berth stats`.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use berth_config::Settings;
use berth_hooks::Stat;
use serde_json::Value;

use super::figures::{self, Figure, Subject};
use super::inventory::{self, Container};
use super::selection::Selection;
use super::table::{self, or_absent, size};
use super::{accounts, print, print_json, terminal};

const HEADINGS: [&str; 12] = [
    "ID",
    "CPUS",
    ">APP%",
    ">EXEC%",
    ">MEM",
    ">LIMIT",
    ">EXECS",
    ">FAILED",
    ">EXEC-MEM",
    ">OUTPUT",
    ">DROPPED",
    "NAME",
];

/// Shows what each container uses, with the cost of its execs apart
///
/// APP% and EXEC% are shares of one CPU. EXEC-MEM is the peak of any exec, and OUTPUT the total so
/// far. A dash stands for what was not measured. On a terminal the table refreshes until Ctrl-C.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  berth stats\n  berth stats --once -n k8s.io\n  berth stats --json 3f9c"
)]
pub struct Arguments {
    #[command(flatten)]
    selection: Selection,
    /// The time over which CPU use is taken, such as 2 or 500ms
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = interval)]
    interval: Duration,
    /// Print one table, as when the output is not a terminal
    #[arg(long)]
    once: bool,
    /// Print an array with each container's figures at this moment, named as in berth metrics
    #[arg(long)]
    json: bool,
}

/// CPU seconds so far: in all, and of execs.
#[derive(Clone, Copy)]
struct Spent {
    at: Instant,
    all: Option<f64>,
    execs: Option<f64>,
}

pub fn run(settings: &Settings, arguments: &Arguments) -> Result<()> {
    let is_selected = arguments.selection.resolve(&inventory::list(settings)?)?;
    // A warning has been given by now, and would break up the table.
    log::set_max_level(log::LevelFilter::Error);
    let is_live = !arguments.once && terminal::is_capable();
    let (mut before, mut height) = (BTreeMap::new(), 0);
    for round in 0.. {
        let mut containers = inventory::list(settings)?;
        containers.retain(&is_selected);
        let accounts = accounts::of(&containers)?;
        let subjects = containers.iter().zip(&accounts);
        let subjects =
            subjects.map(|(container, account)| Subject { container, account: account.as_ref() });
        if arguments.json {
            return print_json(&subjects.map(|it| entry(&it)).collect::<Result<Vec<_>>>()?);
        }
        let mut now = BTreeMap::new();
        let rows = subjects.map(|subject| {
            let (key, spent) = (key(subject.container), Spent::of(&subject));
            let shares = before.get(&key).map(|&before| spent.since(before)).unwrap_or_default();
            now.insert(key, spent);
            row(&subject, shares)
        });
        let lines = table::lines(HEADINGS, rows);
        if is_live {
            height = redraw(lines, height)?;
        } else if round > 0 {
            return print(lines.join("\n") + "\n");
        }
        before = now;
        std::thread::sleep(arguments.interval);
    }
    Ok(())
}

/// A container that was started again has another init.
fn key(container: &Container) -> (String, Option<u32>) {
    (container.claim.cgroup.to_string(), container.pid())
}

fn entry(subject: &Subject<'_>) -> Result<Value> {
    let mut entry = serde_json::to_value(&subject.container.identity)?;
    for figure in figures::ALL {
        if let Some(value) = (figure.read)(subject) {
            let is_time = figure.name.contains("seconds");
            entry[figure.name] = if is_time { value.into() } else { (value as u64).into() };
        }
    }
    Ok(entry)
}

fn row(subject: &Subject<'_>, shares: [Option<f64>; 2]) -> [String; 12] {
    let read = |figure: Figure| (figure.read)(subject);
    let [app, execs] = shares.map(|share| or_absent(share.map(|it| format!("{:.1}", it * 100.0))));
    let output =
        [figures::STDOUT, figures::STDERR].into_iter().filter_map(read).reduce(|a, b| a + b);
    [
        subject.container.short_id().to_owned(),
        or_absent(subject.container.cpus()),
        app,
        execs,
        or_absent(read(figures::MEMORY).map(size)),
        or_absent(read(figures::LIMIT).map(size)),
        or_absent(read(figures::EXECS)),
        or_absent(read(figures::EXEC_FAILURES)),
        or_absent(read(figures::EXEC_PEAK).map(size)),
        or_absent(output.map(size)),
        or_absent(read(figures::DROPPED).map(size)),
        subject.container.name().unwrap_or_default(),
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
    // Wrapping is off meanwhile, so that each line takes one row.
    print(format!("{up}\x1b[?7l{text}\x1b[J\x1b[?7h"))?;
    Ok(lines.len())
}

impl Spent {
    fn of(subject: &Subject<'_>) -> Self {
        let running = subject.account.iter().flat_map(|account| &account.running);
        // One that has ended since the shim answered is in neither figure.
        let running: Option<f64> = running.map(|&pid| cpu_seconds(pid)).sum();
        let execs =
            (figures::EXEC_CPU.read)(subject).zip(running).map(|(ended, running)| ended + running);
        Self { at: Instant::now(), all: (figures::CPU.read)(subject), execs }
    }

    /// The application's share of a CPU, and the execs'. Where those are unknown, all is the application's.
    fn since(self, before: Self) -> [Option<f64>; 2] {
        let elapsed = (self.at - before.at).as_secs_f64();
        let share = |now: Option<f64>, then: Option<f64>| Some((now? - then?).max(0.0) / elapsed);
        let (all, execs) = (share(self.all, before.all), share(self.execs, before.execs));
        [all.map(|all| (all - execs.unwrap_or(0.0)).max(0.0)), execs]
    }
}

/// Of a process, and of the children that it has waited for.
fn cpu_seconds(pid: u32) -> Option<f64> {
    let stat = Stat::read(pid).ok()??;
    let ticks: u64 = (14..=17).map(|field| stat.number(field)).sum::<Option<_>>()?;
    Some(ticks as f64 / rustix::param::clock_ticks_per_second() as f64)
}

fn interval(text: &str) -> Result<Duration, &'static str> {
    let seconds = || Duration::try_from_secs_f64(text.trim().parse().ok()?).ok();
    let time = seconds().or_else(|| humantime::parse_duration(&text.to_lowercase()).ok());
    let range = Duration::from_millis(100)..=Duration::from_secs(3600);
    time.filter(|time| range.contains(time)).ok_or("give a time from 100ms to 1h")
}
