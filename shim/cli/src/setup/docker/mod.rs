//! Adds berth's runtime to Docker's `daemon.json`, and removes it.

mod json;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use berth_config::names::RUNTIME_TYPE;
use serde_json::Value;

use super::edit::{Edit, Original, resolve};
use super::goal::{Goal, NAME};
use crate::host::daemon::Daemon;
use crate::host::subprocess;

pub const FILE: &str = "/etc/docker/daemon.json";
const TEMPLATE: &str = include_str!("../../../templates/daemon.json");
const DEFAULT: &str = "default-runtime";

/// The content of a `daemon.json`. A file that is not JSON counts as empty.
pub struct DaemonConfig(Value);

impl DaemonConfig {
    pub fn read(path: &Path) -> Self {
        Self::parse(&Original::read(path).map(|file| file.text).unwrap_or_default())
    }

    fn parse(text: &str) -> Self {
        Self(serde_json::from_str(text).unwrap_or_default())
    }

    pub fn default_runtime(&self) -> Option<&str> {
        self.0[DEFAULT].as_str().filter(|name| !name.is_empty())
    }

    pub fn hosts(&self) -> impl Iterator<Item = &str> {
        self.0["hosts"].as_array().into_iter().flatten().filter_map(Value::as_str)
    }

    pub fn has_runtime(&self, name: &str) -> bool {
        self.0["runtimes"][name].is_object()
    }

    /// Whether a runtime's name stands for berth.
    pub fn is_berth(&self, name: &str) -> bool {
        let runtime_type = self.0["runtimes"][name]["runtimeType"].as_str().unwrap_or(name);
        runtime_type == RUNTIME_TYPE
            || Path::new(runtime_type).ends_with(berth_config::names::SHIM_BINARY)
    }

    /// The runtime names that refer to berth.
    pub fn aliases(&self) -> impl Iterator<Item = &str> {
        let runtimes = self.0["runtimes"].as_object().into_iter().flatten();
        runtimes.map(|(name, _)| name.as_str()).filter(|name| self.is_berth(name))
    }
}

pub fn file_of(daemon: &Daemon) -> PathBuf {
    daemon.path(&["config-file"], FILE)
}

pub fn runtime_snippet(default: bool) -> Result<String> {
    add("", default)
}

pub(super) fn plan(path: &Path, goal: Goal) -> Result<Vec<Edit>> {
    let file = Original::read(path)?;
    let text = match goal {
        Goal::Add { default } => add(&file.text, default)?,
        Goal::Remove => remove(&file.text, &file.backups())?,
    };
    if text != file.text {
        validate(&file, &text)?;
    }
    warn(&DaemonConfig::parse(&file.text), &DaemonConfig::parse(&text), goal);
    Ok(Vec::from_iter(file.replace(text)))
}

fn add(old: &str, default: bool) -> Result<String> {
    let mut text = if old.trim().is_empty() { TEMPLATE } else { old }.to_owned();
    if json::get(&text, &["runtimes", NAME])?.is_none() {
        text = json::set(
            &text,
            &["runtimes", NAME],
            &format!(r#"{{"runtimeType": "{RUNTIME_TYPE}"}}"#),
        )?;
    }
    let config = DaemonConfig(serde_json::from_str(&text).context("it is not JSON")?);
    ensure!(config.is_berth(NAME), "it has another runtime named berth; remove that first");
    if default && !config.default_runtime().is_some_and(|name| config.is_berth(name)) {
        text = json::set(&text, &[DEFAULT], &format!("{NAME:?}"))?;
    }
    Ok(text)
}

/// Removes the runtime. The default runtime is restored from the newest backup in which it was not
/// berth, if that runtime still exists.
fn remove(old: &str, backups: &[String]) -> Result<String> {
    let (mut text, config) = (old.to_owned(), DaemonConfig::parse(old));
    if old.trim().is_empty() {
        return Ok(text);
    }
    let is_other_runtime = json::get(old, &["runtimes", NAME])?.is_some() && !config.is_berth(NAME);
    let is_removed = |name: &str| name == RUNTIME_TYPE || (name == NAME && !is_other_runtime);
    if config.default_runtime().is_some_and(is_removed) {
        let mut backups = backups.iter().map(|backup| DaemonConfig::parse(backup));
        let earlier = backups.find(|backup| !backup.default_runtime().is_some_and(is_removed));
        let exists =
            |name: &&str| *name == "runc" || name.contains('.') || config.has_runtime(name);
        text = match earlier.as_ref().and_then(DaemonConfig::default_runtime).filter(exists) {
            Some(name) => json::set(&text, &[DEFAULT], &Value::from(name).to_string())?,
            None => json::remove(&text, &[DEFAULT])?,
        };
    }
    if config.is_berth(NAME) {
        text = json::remove(&text, &["runtimes", NAME])?;
        if config.0["runtimes"].as_object().is_some_and(|runtimes| runtimes.len() == 1) {
            text = json::remove(&text, &["runtimes"])?;
        }
    }
    Ok(text)
}

fn warn(before: &DaemonConfig, after: &DaemonConfig, goal: Goal) {
    let [old, new] = [before, after].map(|it| it.default_runtime().unwrap_or("runc"));
    match goal {
        Goal::Add { .. } if old != new && !["runc", "crun"].contains(&old) => log::warn!(
            "the default runtime was {old:?}; containers that need it must now name it with --runtime"
        ),
        Goal::Add { .. } => {}
        Goal::Remove => {
            if old != new {
                log::warn!("the default runtime is now {new:?}");
            }
            for alias in after.aliases() {
                log::warn!("the runtime {alias:?} is berth too; take it out by hand");
            }
        }
    }
}

/// Runs `dockerd --validate` on the new text, if dockerd is installed. The flags of a daemon that
/// uses this file are passed too, since dockerd rejects an option that is set both by a flag and in
/// the file (moby's `findConfigurationConflicts`).
fn validate(file: &Original, text: &str) -> Result<()> {
    let uses_file = |daemon: &Daemon| resolve(&file_of(daemon)) == resolve(&file.path);
    let daemon = Daemon::all("dockerd").into_iter().find(uses_file);
    let program = daemon.as_ref().and_then(Daemon::program);
    let Some(program) = program.or_else(|| berth_sys::program::find("dockerd")) else {
        return Ok(());
    };
    let candidate = tempfile::NamedTempFile::new().context("create a temporary file")?;
    std::fs::write(&candidate, file.encode(text)).context("write a temporary file")?;

    let mut command = Command::new(&program);
    command.arg("--validate");
    if let Some(daemon) = &daemon {
        // dockerd searches `PATH` for docker-proxy.
        command.envs(daemon.process.env_var("PATH").map(|path| ("PATH", path)));
        command.args(&daemon.arguments);
    }
    subprocess::output(command.arg("--config-file").arg(candidate.path())).map(drop).map_err(
        |error| {
            let [candidate, real] = [candidate.path(), &file.path].map(Path::to_string_lossy);
            let reason = format!("{error:#}").replace(&*candidate, &real);
            anyhow::anyhow!("{program:?} --validate refuses the result: {reason}")
        },
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_runtime_is_added_and_only_once() {
        let berth = r#""berth": {"runtimeType": "io.containerd.berth.v2"}"#;
        for (old, new) in [
            (" {}\n", r#" {"runtimes": {B}}"#.to_owned() + "\n"),
            ("{\n\t\"mtu\": 1e3\n}", "{\n\t\"runtimes\": {B},\n\t\"mtu\": 1e3\n}".to_owned()),
            (
                r#"{"é": "runtimes", "runtimes": { }}"#,
                r#"{"é": "runtimes", "runtimes": {B }}"#.to_owned(),
            ),
            (r#"{"runtimes": { "crun": {}}}"#, r#"{"runtimes": { B, "crun": {}}}"#.to_owned()),
        ] {
            let merged = add(old, false).unwrap();
            assert_eq!([&merged, &add(&merged, false).unwrap()], [&new.replace('B', berth); 2]);
        }
    }

    #[test]
    fn removing_restores_the_original_bytes() {
        for old in [
            "{}",
            "{\n  \"mtu\": 1\n}\n",
            r#"{"runtimes": {"nvidia": {"path": "x"}}, "default-runtime" : "nvidia"}"#,
        ] {
            let added = add(old, false).unwrap();
            let default = add(&added, true).unwrap();
            assert_eq!(DaemonConfig::parse(&default).default_runtime(), Some("berth"));
            assert_eq!(remove(&default, &[default.clone(), added, old.into()]).unwrap(), old);
        }
    }

    #[test]
    fn a_default_that_is_unknown_or_gone_is_left_to_docker() {
        let old = r#"{"a": 1, "default-runtime": "io.containerd.berth.v2"}"#;
        for backups in [vec![], vec![r#"{"default-runtime": "gone"}"#.to_owned()]] {
            assert_eq!(remove(old, &backups).unwrap(), r#"{"a": 1}"#);
        }
        let other_runtime = r#"{"default-runtime": "berth", "runtimes": {"berth": {"path": "x"}}}"#;
        assert_eq!(remove(other_runtime, &[]).unwrap(), other_runtime);
    }

    #[test]
    fn what_docker_could_not_read_is_refused() {
        for old in
            ["[]", "{} // note", r#"{"runtimes": 1}"#, r#"{"runtimes": {"berth": {"path": "x"}}}"#]
        {
            assert!(add(old, false).is_err(), "{old}");
        }
    }

    #[test]
    fn fuzz_a_file_that_is_accepted_stays_json_and_gains_and_loses_the_runtime() {
        berth_fuzz::fuzz(&[r#"{"a": [1], "runtimes": {"b": {}}}"#, " { }"], |_, text| {
            if let Ok(merged) = add(text, true) {
                assert!(DaemonConfig::parse(&merged).is_berth(NAME));
                assert_eq!(add(&merged, true).unwrap(), merged);
                let removed = remove(&merged, &[]).unwrap();
                let removed = DaemonConfig::parse(&removed);
                assert!(removed.0.is_object() && !removed.has_runtime(NAME));
                assert_ne!(removed.default_runtime(), Some(NAME));
            }
        });
    }
}
