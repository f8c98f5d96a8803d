//! The `berth-hook` program: its command line, and its exit status.

use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use berth_config::Quoted;
use berth_config::settings::{Settings, Source};
use berth_ledger::{RawSpec, detached, events, watch_host};
use berth_sys::{describe, logger};
use rustix::io::Errno;
use rustix::process::{PidfdFlags, PidfdGetfdFlags, getppid, pidfd_getfd, pidfd_open};

use crate::stage::{State, read_stdin};
use crate::{create_runtime, poststop, precreate};

const USAGE: &str = "\
berth's placement of containers on CPUs, as OCI hooks.

Usage: berth-hook STAGE [OPTION]...

Stages:
  precreate         Reads a spec, claims its CPUs, and prints it with its cgroup and cpuset.
  create-runtime    Reads a container's state, and gives it its CPUs before its program runs.
  poststop          Reads a container's state, and gives its CPUs back.

Options:
  --config FILE     The settings; default $BERTH_CONFIG, else /etc/berth/config.toml.
  --expire SECONDS  How long a claim of precreate waits for its container; default 60.
  --parent-stderr   Writes messages to the standard error of the program that runs the hook.
                    Podman and crun discard a hook's own.

Example:
  berth-hook precreate <spec.json >config.json && runc run db
";

const DEFAULT_LEASE: Duration = Duration::from_secs(60);

struct Flags {
    source: Source,
    lease: Duration,
}

/// Runs `berth-hook`.
pub fn main() -> ExitCode {
    logger::init_for_command("berth-hook");
    let arguments = std::env::args_os().skip(1);
    let result = run(&Vec::from_iter(arguments.map(|word| word.to_string_lossy().into_owned())));
    detached::start_needed();
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            log::error!("{}", describe(error.as_ref()));
            ExitCode::FAILURE
        }
    }
}

fn run(arguments: &[String]) -> Result<()> {
    let has = |flags: [&str; 2]| arguments.iter().any(|word| flags.contains(&word.as_str()));
    match arguments.split_first().map(|(stage, rest)| (stage.as_str(), rest)) {
        _ if has(["-h", "--help"]) => print(USAGE),
        _ if has(["-v", "--version"]) => {
            print(&format!("berth-hook {}\n", env!("CARGO_PKG_VERSION")))
        }
        Some(("precreate", rest)) => {
            let flags = Flags::parse(rest, true)?;
            let spec = RawSpec::parse(&read_stdin("an OCI spec")?)?;
            let output = |spec: &RawSpec| print(&format!("{}\n", spec.value()));
            precreate::run(&flags.settings()?, spec, flags.lease, output)
        }
        Some(("create-runtime", rest)) => {
            create_runtime::run(&Flags::parse(rest, false)?.settings()?, &State::read()?)
        }
        Some(("poststop", rest)) => {
            poststop::run(&Flags::parse(rest, false)?.settings()?, &State::read()?)
        }
        Some((detached::WATCH_HOST, [state_dir])) => Ok(watch_host(state_dir.as_ref())?),
        Some((detached::WRITE_EVENTS, [state_dir])) => Ok(events::run_writer(state_dir.as_ref())?),
        _ => bail!("give a stage: precreate, create-runtime or poststop; --help says more"),
    }
}

impl Flags {
    fn parse(words: &[String], is_precreate: bool) -> Result<Self> {
        let mut flags = Self { source: Source::default(), lease: DEFAULT_LEASE };
        let mut words = words.iter().map(String::as_str);
        while let Some(word) = words.next() {
            let (name, joined) = word.split_once('=').map_or((word, None), |(a, b)| (a, Some(b)));
            let mut value =
                || joined.or_else(|| words.next()).with_context(|| format!("{name} needs a value"));
            match name {
                "--config" => flags.source.path = value()?.to_owned(),
                "--expire" if is_precreate => {
                    let seconds =
                        value()?.parse().ok().filter(|seconds| (1..=86_400).contains(seconds));
                    flags.lease =
                        Duration::from_secs(seconds.context("--expire takes 1 to 86400 seconds")?);
                }
                // A failure leaves the messages where they would have gone anyway.
                "--parent-stderr" if joined.is_none() => drop(use_parents_stderr()),
                _ => bail!("this stage has no option {}; see --help", Quoted::new(word)),
            }
        }
        Ok(flags)
    }

    fn settings(&self) -> Result<Settings> {
        Ok(Settings::load(&self.source)?)
    }
}

fn use_parents_stderr() -> rustix::io::Result<()> {
    let parent = pidfd_open(getppid().ok_or(Errno::SRCH)?, PidfdFlags::empty())?;
    rustix::stdio::dup2_stderr(pidfd_getfd(parent, 2, PidfdGetfdFlags::empty())?)
}

fn print(text: &str) -> Result<()> {
    let mut stdout = std::io::stdout();
    stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()).context("write standard output")
}
