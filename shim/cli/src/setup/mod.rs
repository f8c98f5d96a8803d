//! `berth setup`.
//!
//! Each container manager has a module that computes and validates a list of edits; `edit` applies
//! them. The files in `templates/` are copies of those in `config/examples`, which a test in
//! `berth-integration` compares them with. `--remove` recognizes the installed Nomad and hook files
//! by their templates, so even a change to a comment there affects existing hosts.

pub mod containerd;
mod crio;
pub mod docker;
mod edit;
mod goal;
mod hooks;
mod nomad;
mod programs;
pub mod references;

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use berth_config::plain;
use berth_config::settings::Source;

use self::edit::Edit;
use self::goal::Goal;
use self::hooks::Hooks;
use crate::output::print;

const RUNTIME_CLASS: &str = include_str!("../../templates/runtimeclass.yaml");

/// Prints a container manager's configuration for berth, or merges it into that manager's file
///
/// A file keeps its other content, and a backup is left beside it. If containerd or dockerd is
/// installed, it validates the result first. No daemon is restarted.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth setup docker --write --default
  berth setup containerd --write --file /opt/containerd/config.toml
  berth setup containerd --remove
  berth setup kubernetes | kubectl apply -f -")]
pub struct Arguments {
    #[arg(ignore_case = true)]
    manager: Manager,
    /// Merge it into the container manager's file
    #[arg(long)]
    write: bool,
    /// That file, if it is not the usual one; for podman and crio, the hooks' directory
    #[arg(long, value_name = "PATH")]
    file: Option<PathBuf>,
    /// Also make berth the default of containerd's CRI, or of Docker
    #[arg(long)]
    default: bool,
    /// Remove berth from the container manager's file, and restore the earlier default
    #[arg(long, conflicts_with = "default")]
    remove: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Manager {
    /// A CRI handler, in /etc/containerd/config.toml; ctr needs none
    Containerd,
    /// A runtime named berth, in /etc/docker/daemon.json
    Docker,
    /// The cluster's RuntimeClass; with --write, also this host's handler
    Kubernetes,
    /// The client's plugin block and reserved cores, as /etc/nomad.d/berth.hcl
    Nomad,
    /// Three hooks, in /etc/containers/oci/hooks.d
    Podman,
    /// Two hooks, in CRI-O's hooks_dir
    #[value(alias = "cri-o")]
    Crio,
}

pub fn run(source: &Source, arguments: &Arguments) -> Result<()> {
    let Arguments { manager, write, ref file, default, remove } = *arguments;
    let goal = if remove { Goal::Remove } else { Goal::Add { default } };
    let (file, print_only) = (file.as_deref(), !write && !remove);
    let file_or = |default_path: &'static str| file.unwrap_or(Path::new(default_path));
    let edit_containerd = || {
        let path = file_or(containerd::FILE);
        apply_and_report(path, goal, "systemctl restart containerd", containerd::plan(path, goal))
    };
    let hooks = |hooks: Hooks, next_step| match goal {
        _ if print_only => print(hooks.render()?),
        Goal::Add { .. } => apply_and_report(&hooks.dir, goal, next_step, hooks.add()),
        Goal::Remove => apply_and_report(&hooks.dir, goal, "", hooks.remove()),
    };
    match manager {
        Manager::Containerd if print_only => {
            print(containerd::handler_snippet(file_or(containerd::FILE), default)?)
        }
        Manager::Containerd => edit_containerd(),
        Manager::Kubernetes if print_only => {
            ensure!(!default, "a node's default is set in its own file; add --write");
            print(RUNTIME_CLASS)
        }
        Manager::Kubernetes if remove => edit_containerd(),
        Manager::Kubernetes => edit_containerd().and_then(|()| print(RUNTIME_CLASS)),
        Manager::Docker if print_only => print(docker::runtime_snippet(default)?),
        Manager::Docker => {
            // A reload keeps the value of a removed key (moby's `reloadPlatform`).
            let next_step =
                if remove { "systemctl restart docker" } else { "systemctl reload docker" };
            let path = file_or(docker::FILE);
            apply_and_report(path, goal, next_step, docker::plan(path, goal))
        }
        Manager::Nomad => {
            ensure!(!default, "Nomad has no default runtime; use berth setup docker --default");
            let (path, next_step) = (file_or(nomad::FILE), "systemctl restart nomad");
            match goal {
                _ if print_only => print(nomad::blocks(source, true)?),
                Goal::Add { .. } => {
                    apply_and_report(path, goal, next_step, nomad::add(path, source))
                }
                Goal::Remove => apply_and_report(path, goal, next_step, nomad::remove(path)),
            }
        }
        Manager::Podman | Manager::Crio if default => {
            anyhow::bail!("hooks run for every container already; leave --default out")
        }
        Manager::Podman => {
            let podman_hooks = Hooks::of_podman(file);
            if !remove {
                podman_hooks.warn_of_crio();
            }
            hooks(podman_hooks, "give that hooks_dir to Podman; for CRI-O, use berth setup crio")
        }
        Manager::Crio => hooks(Hooks::of_crio(file)?, "have that directory in CRI-O's hooks_dir"),
    }
}

/// Applies the edits, and reports on each file to standard error. Standard output is kept for text
/// that can be piped to another program.
fn apply_and_report(
    path: &Path,
    goal: Goal,
    next_step: &str,
    edits: Result<Vec<Edit>>,
) -> Result<()> {
    let applied = edits.and_then(|edits| edit::apply(&edits));
    let mut reports = applied.with_context(|| format!("{path:?} was not changed"))?;
    match (reports.last_mut(), goal) {
        (Some(_), _) if next_step.is_empty() => {}
        (Some(last), _) => *last += &format!("; next: {next_step}"),
        (None, Goal::Add { .. }) => reports.push(format!("{path:?} is already set up")),
        (None, Goal::Remove) => reports.push(format!("{path:?} has nothing to remove")),
    }
    for report in reports {
        let _ = writeln!(std::io::stderr(), "berth: {}", plain(report));
    }
    Ok(())
}
