//! `berth setup`.

pub mod containerd;
pub mod docker;
mod edit;

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use berth_config::{Settings, Source, plain};
use serde_json::Value;

use self::edit::edit;
use super::print;
use crate::BINARY;

const RUNTIME_CLASS: &str = include_str!("../../../../config/examples/runtimeclass.yaml");
const NOMAD: &str = include_str!("../../../../config/examples/nomad.hcl");
const NOMAD_FILE: &str = "/etc/nomad.d/berth.hcl";
const HOOKS_DIR: &str = "/etc/containers/oci/hooks.d";
const HOOKS: [(&str, &str); 3] = [
    (
        "berth-precreate.json",
        include_str!("../../../../config/examples/hooks.d/berth-precreate.json"),
    ),
    (
        "berth-create-runtime.json",
        include_str!("../../../../config/examples/hooks.d/berth-create-runtime.json"),
    ),
    (
        "berth-poststop.json",
        include_str!("../../../../config/examples/hooks.d/berth-poststop.json"),
    ),
];

/// Prints an engine's configuration for berth, or merges it into the engine's file
///
/// A file keeps its other content, and a copy of it is left beside it. No engine is restarted.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth setup docker --write
  berth setup containerd --write --file /opt/containerd/config.toml
  berth setup kubernetes | kubectl apply -f -")]
pub struct Arguments {
    #[arg(ignore_case = true)]
    engine: Engine,
    /// Merge it into the engine's file
    #[arg(long)]
    write: bool,
    /// That file, if it is not the usual one; for podman, the hooks' directory
    #[arg(long, value_name = "PATH")]
    file: Option<PathBuf>,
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
}

pub fn run(source: &Source, Arguments { engine, write, file }: &Arguments) -> Result<()> {
    let or = |usual: &'static str| file.as_deref().unwrap_or(Path::new(usual));
    let add_handler = || {
        let shim = sibling(BINARY)?;
        merge(or(containerd::FILE), "systemctl restart containerd", |old| {
            containerd::merge(old, &shim)
        })
    };
    match (engine, write) {
        (Engine::Containerd, false) => {
            let present = std::fs::read_to_string(or(containerd::FILE)).unwrap_or_default();
            print(containerd::section(&present, &sibling(BINARY)?)?)
        }
        (Engine::Containerd, true) => add_handler(),
        (Engine::Docker, false) => print(docker::EXAMPLE),
        (Engine::Docker, true) => merge(or(docker::FILE), "systemctl reload docker", docker::merge),
        (Engine::Kubernetes, false) => print(RUNTIME_CLASS),
        (Engine::Kubernetes, true) => add_handler().and_then(|()| print(RUNTIME_CLASS)),
        (Engine::Nomad, false) => print(nomad_plugin(source)?),
        (Engine::Nomad, true) => write_nomad(or(NOMAD_FILE), &nomad_plugin(source)?),
        (Engine::Podman, _) => HOOKS.into_iter().try_for_each(|(name, example)| {
            let (path, mut hook) =
                (or(HOOKS_DIR).join(name), serde_json::from_str::<Value>(example)?);
            hook["hook"]["path"] = sibling("berth-hook")?.into();
            match write {
                true => merge(&path, "give Podman that hooks_dir", |old| merge_hook(old, &hook)),
                false => print(format!("# {}\n{hook:#}\n", path.display())),
            }
        }),
    }
}

/// A file that is there keeps its options and its conditions, and gets the program's path.
fn merge_hook(old: &str, hook: &Value) -> Result<String> {
    if old.trim().is_empty() {
        return Ok(format!("{hook:#}\n"));
    }
    let present: Value = serde_json::from_str(old).context("it is not JSON")?;
    let path = &present["hook"]["path"];
    ensure!(
        path.as_str().is_some_and(|it| it.ends_with("/berth-hook")),
        "it is another program's hook"
    );
    Ok(old.replacen(&path.to_string(), &hook["hook"]["path"].to_string(), 1))
}

/// Edits a file, and tells what became of it. Standard output is left to what can be piped on.
fn merge(path: &Path, next: &str, change: impl FnOnce(&str) -> Result<String>) -> Result<()> {
    let report = match edit(path, change).with_context(|| format!("{path:?} was not changed"))? {
        edit::Outcome::Unchanged => format!("{path:?} is already set up"),
        edit::Outcome::Created => format!("wrote {path:?}; next: {next}"),
        edit::Outcome::Replaced { backup } => {
            format!("changed {path:?}, and kept {backup:?}; next: {next}")
        }
    };
    let _ = writeln!(std::io::stderr(), "berth: {}", plain(report));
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

/// Nomad's collection may be turned off only if berth will write the files in its place.
fn nomad_plugin(source: &Source) -> Result<String> {
    Ok(match Settings::load_with_logs(source)?.1.nomad_alloc_dir {
        Some(_) => NOMAD.to_owned(),
        None => NOMAD.replace("disable_log_collection", "# disable_log_collection"),
    })
}

/// Nomad lets the last `plugin "docker"` block replace the others whole, so none may be added to one.
fn write_nomad(path: &Path, plugin: &str) -> Result<()> {
    let by_hand = "add what berth setup nomad prints to it by hand";
    let dir = path.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."));
    for other in std::fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path()) {
        let is_read = other.extension().is_some_and(|it| it == "hcl" || it == "json");
        let text = std::fs::read_to_string(&other).unwrap_or_default();
        let has_block = text.contains("plugin") && text.contains("docker");
        ensure!(
            !is_read || !has_block || other.file_name() == path.file_name(),
            "{other:?} configures the docker plugin already; {by_hand}"
        );
    }
    merge(path, "systemctl restart nomad", |old| {
        let is_ours = old.replace("# disable_log_collection", "disable_log_collection") == NOMAD;
        ensure!(is_ours || old.trim().is_empty(), "it has other content; {by_hand}");
        Ok(plugin.to_owned())
    })
}
