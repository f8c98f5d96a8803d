//! The `berth-hook` program.

mod live;
mod precreate;
mod runtime;

use std::io::{IsTerminal, Write};
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use berth_config::{ExecCpus, LogTo, Quoted, Settings, Source};
use rustix::io::Errno;
use rustix::process::{PidfdFlags, PidfdGetfdFlags, getppid, pidfd_getfd, pidfd_open};

use crate::{RawSpec, files, messages};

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
    messages::to_stderr("berth-hook");
    let arguments = std::env::args_os().skip(1);
    match run(&Vec::from_iter(arguments.map(|word| word.to_string_lossy().into_owned()))) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            log::error!("{error:#}");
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
            let spec = RawSpec::parse(&input("an OCI spec")?)?;
            let deliver = |spec: &RawSpec| print(&format!("{}\n", spec.value()));
            precreate::run(&flags.settings()?, spec, flags.lease, deliver)
        }
        Some(("create-runtime", rest)) => {
            runtime::create(&Flags::parse(rest, false)?.settings()?, &runtime::State::read()?)
        }
        Some(("poststop", rest)) => {
            runtime::stop(&Flags::parse(rest, false)?.settings()?, &runtime::State::read()?)
        }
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
                "--parent-stderr" if joined.is_none() => drop(borrow_parents_stderr()),
                _ => bail!("this stage has no option {}; see --help", Quoted::new(word)),
            }
        }
        Ok(flags)
    }

    fn settings(&self) -> Result<Settings> {
        Ok(Settings::load(&self.source)?)
    }
}

fn borrow_parents_stderr() -> rustix::io::Result<()> {
    let parent = pidfd_open(getppid().ok_or(Errno::SRCH)?, PidfdFlags::empty())?;
    rustix::stdio::dup2_stderr(pidfd_getfd(parent, 2, PidfdGetfdFlags::empty())?)
}

/// Whether the container can be placed. One that cannot, and asks for nothing, is left as it is.
fn check(spec: &RawSpec, obstacle: Option<&str>) -> Result<bool> {
    let request = spec.request()?;
    ensure!(
        request.exec_cpus == ExecCpus::All,
        "annotation berth.exec-cpus needs berth's shim: no hook runs for an exec"
    );
    if request.log.is_some_and(|to| to != LogTo::Engine) || request.log_full.is_some() {
        log::warn!(
            "annotations berth.log and berth.log-full need berth's shim: the engine keeps the output"
        );
    }
    let obstacle = obstacle.or(is_rootless().then_some("the engine does not run as root"));
    match obstacle {
        Some(obstacle) if request.reservation.is_some() || request.cgroup_parent.is_some() => {
            bail!("cannot place the container: {obstacle}")
        }
        Some(obstacle) => log::warn!("the container may run on reserved CPUs: {obstacle}"),
        None => {}
    }
    Ok(obstacle.is_none())
}

/// A rootless engine runs its hooks as the root of a user namespace.
fn is_rootless() -> bool {
    let map = files::read(Path::new("/proc/self/uid_map"));
    !rustix::process::geteuid().is_root()
        || map.is_ok_and(|map| !map.split_whitespace().eq(["0", "0", "4294967295"]))
}

fn input(what: &str) -> Result<Vec<u8>> {
    ensure!(!std::io::stdin().is_terminal(), "{what} must come on standard input");
    files::take_all(std::io::stdin(), RawSpec::MAX_BYTES).context("read standard input")
}

fn print(text: &str) -> Result<()> {
    let mut stdout = std::io::stdout();
    stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()).context("write standard output")
}
