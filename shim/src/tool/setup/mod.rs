//! `berth setup`.
//!
//! Each engine's module turns its files into a list of edits, which it checks and does not make.

pub mod containerd;
mod crio;
pub mod daemon;
pub mod docker;
mod edit;
mod hooks;
mod nomad;
pub mod references;

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use berth_config::{Source, plain};

use self::edit::Edit;
use self::hooks::Hooks;
use super::print;

const RUNTIME_CLASS: &str = include_str!("../../../../config/examples/runtimeclass.yaml");
/// Of berth's handler in containerd, and of its runtime in Docker.
const NAME: &str = "berth";

/// Prints an engine's configuration for berth, or merges it into the engine's file
///
/// A file keeps its other content, and a copy of it is left beside it. Where containerd or dockerd
/// is installed, it checks the result first. No engine is restarted.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth setup docker --write --default
  berth setup containerd --write --file /opt/containerd/config.toml
  berth setup containerd --remove
  berth setup kubernetes | kubectl apply -f -")]
pub struct Arguments {
    #[arg(ignore_case = true)]
    engine: Engine,
    /// Merge it into the engine's file
    #[arg(long)]
    write: bool,
    /// That file, if it is not the usual one; for podman and crio, the hooks' directory
    #[arg(long, value_name = "PATH")]
    file: Option<PathBuf>,
    /// Also make berth the default of containerd's CRI, or of Docker
    #[arg(long)]
    default: bool,
    /// Take berth out of the engine's file, and put the earlier default back
    #[arg(long, conflicts_with = "default")]
    remove: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Engine {
    /// A CRI handler, in /etc/containerd/config.toml; ctr needs none
    Containerd,
    /// A runtime named berth, in /etc/docker/daemon.json
    Docker,
    /// The cluster's RuntimeClass; with --write, also this node's handler
    Kubernetes,
    /// The client's plugin block, as /etc/nomad.d/berth.hcl
    Nomad,
    /// Three hooks, in /etc/containers/oci/hooks.d
    Podman,
    /// Two hooks, in CRI-O's hooks_dir
    #[value(alias = "cri-o")]
    Crio,
}

/// What is to become of an engine's files.
#[derive(Clone, Copy, PartialEq)]
enum Goal {
    Add { default: bool },
    Remove,
}

pub fn run(source: &Source, arguments: &Arguments) -> Result<()> {
    let Arguments { engine, write, ref file, default, remove } = *arguments;
    let goal = if remove { Goal::Remove } else { Goal::Add { default } };
    let (file, prints) = (file.as_deref(), !write && !remove);
    let or = |usual: &'static str| file.unwrap_or(Path::new(usual));
    let handler = || {
        let path = or(containerd::FILE);
        change(path, goal, "systemctl restart containerd", containerd::plan(path, goal))
    };
    let hooks = |hooks: Hooks, next| match goal {
        _ if prints => print(hooks.print()?),
        Goal::Add { .. } => change(&hooks.dir, goal, next, hooks.add()),
        Goal::Remove => change(&hooks.dir, goal, "", hooks.remove()),
    };
    match engine {
        Engine::Containerd if prints => print(containerd::section(or(containerd::FILE), default)?),
        Engine::Containerd => handler(),
        Engine::Kubernetes if prints => {
            ensure!(!default, "a node's default is set in its own file; add --write");
            print(RUNTIME_CLASS)
        }
        Engine::Kubernetes if remove => handler(),
        Engine::Kubernetes => handler().and_then(|()| print(RUNTIME_CLASS)),
        Engine::Docker if prints => print(docker::example(default)?),
        Engine::Docker => {
            // A reload keeps the value of a key that the file no longer has.
            let next = if remove { "systemctl restart docker" } else { "systemctl reload docker" };
            change(or(docker::FILE), goal, next, docker::plan(or(docker::FILE), goal))
        }
        Engine::Nomad => {
            ensure!(!default, "Nomad has no default runtime; use berth setup docker --default");
            let (path, next) = (or(nomad::FILE), "systemctl restart nomad");
            match goal {
                _ if prints => print(nomad::plugin(source)?),
                Goal::Add { .. } => change(path, goal, next, nomad::add(path, source)),
                Goal::Remove => change(path, goal, next, nomad::remove(path)),
            }
        }
        Engine::Podman | Engine::Crio if default => {
            anyhow::bail!("hooks run for every container already; leave --default out")
        }
        Engine::Podman => {
            let podmans = Hooks::of_podman(file);
            if !remove {
                podmans.warn_of_crio();
            }
            hooks(podmans, "give that hooks_dir to Podman; for CRI-O, use berth setup crio")
        }
        Engine::Crio => hooks(Hooks::of_crio(file)?, "have that directory in CRI-O's hooks_dir"),
    }
}

/// Makes the edits, and tells what became of each file. Standard output is left to what can be
/// piped on.
fn change(path: &Path, goal: Goal, next: &str, edits: Result<Vec<Edit>>) -> Result<()> {
    let applied = edits.and_then(|edits| edit::apply(&edits));
    let mut reports = applied.with_context(|| format!("{path:?} was not changed"))?;
    match (reports.last_mut(), goal) {
        (Some(_), _) if next.is_empty() => {}
        (Some(last), _) => *last += &format!("; next: {next}"),
        (None, Goal::Add { .. }) => reports.push(format!("{path:?} is already set up")),
        (None, Goal::Remove) => reports.push(format!("{path:?} has nothing to remove")),
    }
    for report in reports {
        let _ = writeln!(std::io::stderr(), "berth: {}", plain(report));
    }
    Ok(())
}

/// The path of one of berth's programs: beside this one, or else on `PATH`.
fn sibling(name: &str) -> Result<String> {
    let beside = std::env::current_exe().map(|own| own.with_file_name(name)).ok();
    let path = beside.filter(|path| path.is_file()).or_else(|| crate::program::find(name));
    let path = path.and_then(|path| path.into_os_string().into_string().ok());
    path.with_context(|| {
        format!("{name} is neither beside this program nor on PATH; install it first")
    })
}
