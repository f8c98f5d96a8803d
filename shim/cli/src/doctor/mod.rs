//! `berth doctor`.

mod audit;
mod boot;
mod confirm;
mod cri;
mod docker;
mod finding;
mod handlers;
mod host;
mod interrupts;
mod managers;
mod nomad;
mod other_processes;
mod pod_quota;
mod requests;
mod upgrade;

use std::io::IsTerminal;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use berth_cgroups::Layout;
use berth_config::plain;
use berth_config::settings::{Settings, Source};
use berth_ledger::{Ledger, detached};
use berth_sys::describe;

use self::finding::{Check, Finding, Status};
use crate::host::process::is_root;
use crate::output::terminal::{self, Palette};
use crate::output::text::wrap;
use crate::output::{print, print_json};
use crate::shim_client::ShimClient;

/// Checks the kernel, the container managers, the settings, and the CPU affinity of every thread
///
/// Each finding comes with a fix. The exit status is 1 if a check fails; a warning leaves it 0.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  berth doctor\n  berth doctor --repair")]
pub struct Arguments {
    /// First rebuild lost records, remove stale ones, and restore the CPUs of every container and shim
    #[arg(long)]
    repair: bool,
    /// Print an array of findings
    #[arg(long)]
    json: bool,
}

pub fn run(source: &Source, arguments: &Arguments, client: &dyn ShimClient) -> Result<ExitCode> {
    ensure!(is_root(), "doctor inspects every container and process; run this as root");
    let findings = run_checks(source, arguments.repair, client);
    let printed = if arguments.json { print_json(&findings) } else { print(render(&findings)) };
    // A failed check sets the exit status even if stdout is closed.
    match findings.iter().any(|finding| finding.status == Status::Fail) {
        true => Ok(ExitCode::FAILURE),
        false => printed.map(|()| ExitCode::SUCCESS),
    }
}

fn run_checks(source: &Source, repair: bool, client: &dyn ShimClient) -> Vec<Finding> {
    let (layout, loaded) = (Layout::detect(), Settings::load(source));
    let mut findings = vec![host::kernel(), host::cgroups(layout.as_ref())];
    let (of_managers, cri_sockets) = managers::check();
    findings.extend(of_managers);
    let settings = match loaded {
        Ok(loaded) => loaded,
        Err(error) => {
            let fix = "correct it; until then no container can be created";
            findings.push(Check("settings").fail(describe(&error), fix));
            return findings;
        }
    };
    let Ok(layout) = layout else { return findings };
    findings.extend(host::settings(&settings, &layout));
    findings.extend(upgrade::check(source, &settings));

    let failed = |error: anyhow::Error, fix| Check("ledger").fail(describe(error.as_ref()), fix);
    if repair
        && let Err(error) =
            Ledger::lock(&settings.state_dir, &layout).and_then(|mut it| it.repair())
    {
        findings.push(failed(error.into(), "remove that cause, and repair again"));
    }
    if repair {
        detached::need(detached::WRITE_EVENTS, &settings.state_dir);
        detached::start_needed();
    }
    let audit = || {
        let audited = audit::check(&settings, &layout, client, &cri_sockets);
        let fix = "make state_dir a directory that root can read";
        audited.unwrap_or_else(|error| vec![failed(error, fix)])
    };
    let mut audited = confirm::confirmed(audit, std::thread::sleep);
    let is_unrepaired = findings.iter().any(|finding| finding.check == "ledger");
    audited.retain(|it| !(is_unrepaired && it.check == "ledger" && it.status == Status::Ok));
    findings.extend(audited);
    findings
}

fn render(findings: &[Finding]) -> String {
    let palette = Palette::detect();
    // Elsewhere a finding stays on one line, for grep.
    let width = if std::io::stdout().is_terminal() { terminal::width() } else { usize::MAX };
    let line = |Finding { check, status, message, fix, .. }: &Finding| {
        let status = match status {
            Status::Ok => palette.paint(Palette::GREEN, "ok  "),
            Status::Warn => palette.paint(Palette::YELLOW, "warn"),
            Status::Fail => palette.paint(Palette::RED, "FAIL"),
        };
        let fix = fix.as_ref().map(|fix| wrap(&format!("{:18}fix: {}", "", plain(fix)), 23, width));
        wrap(&format!("{status}  {check:10}  {}", plain(message)), 18, width)
            + &fix.unwrap_or_default()
    };
    findings.iter().map(line).collect()
}
