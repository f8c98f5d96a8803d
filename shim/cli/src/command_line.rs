//! Parses the command line, runs the subcommand, and turns its result into an exit status.

use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use berth_config::settings::{Settings, Source};
use berth_ledger::events::run_writer;
use berth_ledger::{detached, watch_host};
use berth_sys::describe;
use clap::{CommandFactory, Parser, Subcommand};

use crate::host::process::is_root;
use crate::output::print;
use crate::shim_client::ShimClient;
use crate::{
    cores, device_plugin, doctor, events, logs, metrics, noise, plan, ps, release, resize, setup,
    stats,
};

/// Shows and checks the containers that berth runs, and the CPUs that they reserve
#[derive(Parser)]
#[command(name = "berth", version, max_term_width = 100, after_help = EXAMPLES)]
struct Arguments {
    /// The settings file [default: $BERTH_CONFIG, else /etc/berth/config.toml]
    #[arg(long, global = true, value_name = "FILE", display_order = 100)]
    config: Option<String>,
    #[command(subcommand)]
    command: Command,
}

const EXAMPLES: &str = "Examples:
  berth setup docker --write   # add berth to Docker's runtimes
  berth cores 5                # show which containers can run on CPU 5, and why
  berth doctor                 # check the host and the containers' placement";

#[derive(Subcommand)]
enum Command {
    Ps(ps::Arguments),
    Cores(cores::Arguments),
    Plan(plan::Arguments),
    Resize(resize::Arguments),
    Release(release::Arguments),
    Events(events::Arguments),
    Logs(logs::Arguments),
    Stats(stats::Arguments),
    Noise(noise::Arguments),
    Metrics(metrics::Arguments),
    DevicePlugin(device_plugin::Arguments),
    Doctor(doctor::Arguments),
    Setup(setup::Arguments),
    /// Warns about configuration files that still refer to berth; run on package removal
    #[command(hide = true, after_help = "Example:\n  berth before-removal")]
    BeforeRemoval,
    /// Appends the queued events to their log; berth runs this by itself
    #[command(name = detached::WRITE_EVENTS, hide = true, after_help = "Example:\n  berth write-events /run/berth")]
    WriteEvents {
        state_dir: PathBuf,
    },
    /// Keeps interrupts off quiet CPUs while any are reserved; berth runs this by itself
    #[command(name = detached::WATCH_HOST, hide = true, after_help = "Example:\n  berth watch-host /run/berth")]
    WatchHost {
        state_dir: PathBuf,
    },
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

/// Runs `berth` with the arguments of this process.
pub fn main(client: &'static dyn ShimClient) -> ExitCode {
    berth_sys::logger::init_for_command("berth");
    let is_caused_by = |error: &anyhow::Error, kind| {
        error
            .chain()
            .filter_map(|cause| cause.downcast_ref())
            .any(|it: &io::Error| it.kind() == kind)
    };
    let result = run(Arguments::parse(), client);
    detached::start_needed();
    match result {
        Ok(status) => return status,
        Err(error) if is_caused_by(&error, ErrorKind::BrokenPipe) => return ExitCode::SUCCESS,
        Err(error) if is_caused_by(&error, ErrorKind::PermissionDenied) && !is_root() => {
            log::error!("{}; run this as root", describe(error.as_ref()))
        }
        Err(error) => log::error!("{}", describe(error.as_ref())),
    }
    ExitCode::FAILURE
}

fn run(Arguments { config, command }: Arguments, client: &dyn ShimClient) -> Result<ExitCode> {
    let source = Source { path: config.unwrap_or_default(), body: Vec::new() };
    let settings = || Settings::load(&source);
    match command {
        Command::Ps(arguments) => ps::run(&settings()?, &arguments)?,
        Command::Cores(arguments) => cores::run(&settings()?, &arguments)?,
        Command::Plan(arguments) => return plan::run(&settings()?, &arguments),
        Command::Resize(arguments) => resize::run(&settings()?, &arguments, client)?,
        Command::Release(arguments) => release::run(&settings()?, &arguments)?,
        Command::Events(arguments) => events::run(&settings()?, &arguments)?,
        Command::Logs(arguments) => logs::run(&settings()?, &arguments)?,
        Command::Stats(arguments) => stats::run(&settings()?, &arguments, client)?,
        Command::Noise(arguments) => noise::run(&settings()?, &arguments)?,
        Command::Metrics(arguments) => metrics::run(&source, &arguments, client)?,
        Command::DevicePlugin(arguments) => device_plugin::run(&source, &arguments)?,
        Command::Doctor(arguments) => return doctor::run(&source, &arguments, client),
        Command::Setup(arguments) => setup::run(&source, &arguments)?,
        Command::BeforeRemoval => setup::references::warn(),
        Command::WriteEvents { state_dir } => run_writer(&state_dir)?,
        Command::WatchHost { state_dir } => watch_host(&state_dir)?,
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_subcommand_has_an_example() {
        for command in Arguments::command().get_subcommands() {
            let name = format!("berth {}", command.get_name());
            assert!(command.get_after_help().unwrap().to_string().contains(&name), "{name}");
        }
    }

    /// `berth-integration` checks the manual against the same list.
    #[test]
    fn the_list_of_flags_is_complete() {
        let line = |command: &clap::Command| {
            let flags = command.get_arguments().filter_map(clap::Arg::get_long);
            let flags = String::from_iter(flags.map(|flag| format!(" --{flag}")));
            format!("berth {}{flags}\n", command.get_name())
        };
        let flags = String::from_iter(Arguments::command().get_subcommands().map(line));
        assert_eq!(flags, include_str!("../testdata/flags.txt"));
    }
}
