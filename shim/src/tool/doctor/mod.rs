//! `berth doctor`.

mod audit;
mod cri;
mod docker;
mod engines;
mod handlers;
mod host;
pub(super) mod threads;

use std::fmt::Display;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use berth_config::{Settings, Source, plain};
use berth_hooks::Node;
use berth_hooks::cgroup::Layout;
use serde::Serialize;

use super::terminal::Palette;
use super::{is_root, print, print_json};
use crate::fault::describe;

/// An audit takes no lock. What it finds twice, this far apart, is no change under way.
const SECOND_LOOK: Duration = Duration::from_millis(500);

/// Checks the kernel, the engines, the settings, and that every thread is where it should be
///
/// Each finding comes with a fix. The exit status is 1 if a check fails; a warning leaves it 0.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  berth doctor\n  berth doctor --repair")]
pub struct Arguments {
    /// First clear dead records, and give every container and shim the CPUs that it is due
    #[arg(long)]
    repair: bool,
    /// Print an array of findings
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    Warn,
    Fail,
}

#[derive(PartialEq, Serialize)]
struct Finding {
    check: &'static str,
    status: Status,
    message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    fix: Option<String>,
    /// What a second look must find again to confirm it. The message may have details that differ.
    #[serde(skip)]
    subject: String,
}

impl Finding {
    fn about(self, subject: impl Display) -> Self {
        Self { subject: subject.to_string(), ..self }
    }
}

/// The name of a check, which makes its findings.
#[derive(Clone, Copy)]
struct Check(&'static str);

impl Check {
    fn ok(self, message: impl Display) -> Finding {
        let (subject, message) = (message.to_string(), message.to_string());
        Finding { check: self.0, status: Status::Ok, message, fix: None, subject }
    }

    fn warn(self, message: impl Display, fix: impl Display) -> Finding {
        Finding { status: Status::Warn, fix: Some(fix.to_string()), ..self.ok(message) }
    }

    fn fail(self, message: impl Display, fix: impl Display) -> Finding {
        Finding { status: Status::Fail, ..self.warn(message, fix) }
    }
}

pub fn run(source: &Source, arguments: &Arguments) -> Result<ExitCode> {
    ensure!(is_root(), "doctor looks at every container and process; run this as root");
    let findings = examine(source, arguments.repair);
    let printed = if arguments.json { print_json(&findings) } else { print(tell(&findings)) };
    // The status counts even if nobody reads the text.
    match findings.iter().any(|finding| finding.status == Status::Fail) {
        true => Ok(ExitCode::FAILURE),
        false => printed.map(|()| ExitCode::SUCCESS),
    }
}

fn examine(source: &Source, repair: bool) -> Vec<Finding> {
    let (layout, loaded) = (Layout::detect(), Settings::load_with_logs(source));
    let mut findings = vec![host::kernel(), host::cgroups(layout.as_ref())];
    findings.extend(engines::check());
    let (settings, logs) = match loaded {
        Ok(loaded) => loaded,
        Err(error) => {
            let fix = "correct it; until then no container can be created";
            findings.push(Check("settings").fail(describe(&error.into()), fix));
            return findings;
        }
    };
    let Ok(layout) = layout else { return findings };
    findings.extend(host::settings(&settings, &logs, &layout));

    let failed = |error, fix| Check("ledger").fail(describe(&error), fix);
    if repair
        && let Err(error) = Node::lock(&settings.state_dir, &layout).and_then(|mut it| it.repair())
    {
        findings.push(failed(error.into(), "remove that cause, and repair again"));
    }
    match audit_twice(&settings, &layout) {
        Ok(audited) => findings.extend(audited),
        Err(error) => findings.push(failed(error, "make state_dir a directory that root can read")),
    }
    findings
}

fn audit_twice(settings: &Settings, layout: &Layout) -> Result<Vec<Finding>> {
    let first = audit::check(settings, layout)?;
    if first.iter().all(|finding| finding.status != Status::Fail) {
        return Ok(first);
    }
    std::thread::sleep(SECOND_LOOK);
    let confirm = |finding: Finding| match finding.status {
        Status::Fail if first.iter().all(|earlier| earlier.subject != finding.subject) => {
            Check(finding.check).warn(finding.message, "look again; it may be a change under way")
        }
        _ => finding,
    };
    Ok(audit::check(settings, layout)?.into_iter().map(confirm).collect())
}

fn tell(findings: &[Finding]) -> String {
    let palette = Palette::detect();
    let tell = |Finding { check, status, message, fix, .. }: &Finding| {
        let status = match status {
            Status::Ok => palette.paint(Palette::GREEN, "ok  "),
            Status::Warn => palette.paint(Palette::YELLOW, "warn"),
            Status::Fail => palette.paint(Palette::RED, "FAIL"),
        };
        let fix = fix.as_ref().map(|fix| format!("{:18}fix: {}\n", "", plain(fix)));
        format!("{status}  {check:10}  {}\n{}", plain(message), fix.unwrap_or_default())
    };
    findings.iter().map(tell).collect()
}
