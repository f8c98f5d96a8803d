//! The `berth` program. It has no daemon: it reads the ledger, the bundles and the kernel's files,
//! and asks the shims for what they have counted.

mod accounts;
mod cores;
mod doctor;
mod figures;
mod http;
mod inventory;
mod logs;
mod metrics;
mod plan;
mod ps;
mod selection;
mod setup;
mod stats;
mod table;
mod terminal;

use std::io::{self, ErrorKind, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use berth_config::{Settings, Source};
use clap::{CommandFactory, Parser, Subcommand};

use crate::fault::describe;

/// Shows and checks the containers that berth runs, and the CPUs that they hold
#[derive(Parser)]
#[command(name = "berth", version, max_term_width = 100, after_help = EXAMPLES)]
struct Arguments {
    /// The settings [default: $BERTH_CONFIG, else /etc/berth/config.toml]
    #[arg(long, global = true, value_name = "FILE", display_order = 100)]
    config: Option<String>,
    #[command(subcommand)]
    command: Command,
}

const EXAMPLES: &str = "Examples:
  berth setup docker --write   # add berth to Docker's runtimes
  berth cores 5                # who is on CPU 5, and why?
  berth doctor                 # is everything where it should be?";

#[derive(Subcommand)]
enum Command {
    Ps(ps::Arguments),
    Cores(cores::Arguments),
    Plan(plan::Arguments),
    Logs(logs::Arguments),
    Stats(stats::Arguments),
    Metrics(metrics::Arguments),
    Doctor(doctor::Arguments),
    Setup(setup::Arguments),
    /// Warns of the engines' files that still name berth; the package runs this before it goes
    #[command(hide = true, after_help = "Example:\n  berth before-removal")]
    BeforeRemoval,
    /// Prints a shell's completions for this program
    #[command(after_help = "Example:\n  berth completions bash >/etc/bash_completion.d/berth")]
    Completions {
        shell: clap_complete::Shell,
    },
    /// Writes this program's manual pages into a directory
    #[command(after_help = "Example:\n  berth man /usr/local/share/man/man1")]
    Man {
        dir: PathBuf,
    },
}

/// Runs `berth`.
pub fn main() -> ExitCode {
    berth_hooks::messages::to_stderr("berth");
    let has = |error: &anyhow::Error, kind| {
        error
            .chain()
            .filter_map(|cause| cause.downcast_ref())
            .any(|it: &io::Error| it.kind() == kind)
    };
    match run(Arguments::parse()) {
        Ok(status) => return status,
        Err(error) if has(&error, ErrorKind::BrokenPipe) => return ExitCode::SUCCESS,
        Err(error) if has(&error, ErrorKind::PermissionDenied) && !is_root() => {
            log::error!("{}; run this as root", describe(&error))
        }
        Err(error) => log::error!("{}", describe(&error)),
    }
    ExitCode::FAILURE
}

fn run(Arguments { config, command }: Arguments) -> Result<ExitCode> {
    let source = Source { path: config.unwrap_or_default(), body: Vec::new() };
    let settings = || Settings::load(&source);
    match command {
        Command::Ps(arguments) => ps::run(&settings()?, &arguments)?,
        Command::Cores(arguments) => cores::run(&settings()?, &arguments)?,
        Command::Plan(arguments) => return plan::run(&settings()?, &arguments),
        Command::Logs(arguments) => logs::run(&Settings::load_with_logs(&source)?.1, &arguments)?,
        Command::Stats(arguments) => stats::run(&settings()?, &arguments)?,
        Command::Metrics(arguments) => metrics::run(&settings()?, &arguments)?,
        Command::Doctor(arguments) => return doctor::run(&source, &arguments),
        Command::Setup(arguments) => setup::run(&source, &arguments)?,
        Command::BeforeRemoval => setup::references::warn(),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "berth", &mut script);
            print(script)?;
        }
        Command::Man { dir } => std::fs::create_dir_all(&dir)
            .and_then(|()| clap_mangen::generate_to(Arguments::command(), &dir))
            .with_context(|| format!("write into {dir:?}"))?,
    }
    Ok(ExitCode::SUCCESS)
}

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// Unlike `print!`, it does not panic on a closed pipe.
fn print(text: impl AsRef<[u8]>) -> Result<()> {
    Ok(io::stdout().write_all(text.as_ref()).and_then(|()| io::stdout().flush())?)
}

fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print(terminal::plain_json(&serde_json::to_string_pretty(value)?) + "\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_has_an_example_and_the_manual_has_every_flag() {
        let manual =
            concat!(include_str!("../../../docs/tool.md"), include_str!("../../../docs/logs.md"));
        for command in Arguments::command().get_subcommands() {
            let name = format!("berth {}", command.get_name());
            assert!(command.get_after_help().unwrap().to_string().contains(&name), "{name}");
            let section =
                manual.split("\n## ").find(|it| it.lines().next().unwrap().contains(&name));
            for flag in command.get_arguments().filter_map(clap::Arg::get_long) {
                assert!(section.unwrap().contains(&format!("--{flag}")), "{name} --{flag}");
            }
        }
    }
}
