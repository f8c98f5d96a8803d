//! The `berth` program.

mod logs;
mod terminal;

use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use anyhow::Result;
use berth_config::{Settings, Source};
use clap::{Parser, Subcommand};

use crate::fault::describe;

/// Looks at the containers that berth runs.
#[derive(Parser)]
#[command(name = "berth", version)]
struct Arguments {
    /// The settings [default: $BERTH_CONFIG, else /etc/berth/config.toml]
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<String>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Logs(logs::Arguments),
}

/// Runs `berth`.
pub fn main() -> ExitCode {
    if log::set_logger(&Stderr).is_ok() {
        log::set_max_level(log::LevelFilter::Warn);
    }
    let is_closed_pipe = |error: &std::io::Error| error.kind() == ErrorKind::BrokenPipe;
    match run(Arguments::parse()) {
        Err(error) if !error.downcast_ref().is_some_and(is_closed_pipe) => {
            log::error!("{}", describe(&error));
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

fn run(Arguments { config, command }: Arguments) -> Result<()> {
    let source = Source { path: config.unwrap_or_default(), body: Vec::new() };
    let (_, logs) = Settings::load_with_logs(&source)?;
    match command {
        Command::Logs(arguments) => logs::run(&logs, &arguments),
    }
}

struct Stderr;

impl log::Log for Stderr {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        let kind = if record.level() == log::Level::Warn { "warning: " } else { "" };
        let message = record.args().to_string().replace(char::is_control, " ");
        let _ = writeln!(std::io::stderr(), "berth: {kind}{message}");
    }

    fn flush(&self) {}
}
