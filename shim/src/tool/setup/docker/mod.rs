//! berth's runtime in Docker's `daemon.json`.

mod json;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::daemon::{self, Daemon};
use super::edit::{Edit, Original, resolve};
use super::{Goal, NAME};
use crate::RUNTIME;

pub const FILE: &str = "/etc/docker/daemon.json";
const EXAMPLE: &str = include_str!("../../../../../config/examples/daemon.json");
const DEFAULT: &str = "default-runtime";

/// What a `daemon.json` says. One that is not JSON says nothing.
pub struct Settings(Value);

impl Settings {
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
        runtime_type == RUNTIME || Path::new(runtime_type).ends_with(crate::BINARY)
    }

    /// The names that it gives to berth.
    pub fn aliases(&self) -> impl Iterator<Item = &str> {
        let runtimes = self.0["runtimes"].as_object().into_iter().flatten();
        runtimes.map(|(name, _)| name.as_str()).filter(|name| self.is_berth(name))
    }
}

pub fn file_of(daemon: &Daemon) -> PathBuf {
    daemon.path(&["config-file"], FILE)
}

pub fn example(default: bool) -> Result<String> {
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
    warn(&Settings::parse(&file.text), &Settings::parse(&text), goal);
    Ok(Vec::from_iter(file.replace(text)))
}

fn add(old: &str, default: bool) -> Result<String> {
    let mut text = if old.trim().is_empty() { EXAMPLE } else { old }.to_owned();
    if json::get(&text, &["runtimes", NAME])?.is_none() {
        text =
            json::set(&text, &["runtimes", NAME], &format!(r#"{{"runtimeType": "{RUNTIME}"}}"#))?;
    }
    let settings = Settings(serde_json::from_str(&text).context("it is not JSON")?);
    ensure!(settings.is_berth(NAME), "it has another runtime named berth; remove that first");
    if default && !settings.default_runtime().is_some_and(|name| settings.is_berth(name)) {
        text = json::set(&text, &[DEFAULT], &format!("{NAME:?}"))?;
    }
    Ok(text)
}

/// The default becomes that of the newest backup in which it was not berth, if that still exists.
fn remove(old: &str, backups: &[String]) -> Result<String> {
    let (mut text, settings) = (old.to_owned(), Settings::parse(old));
    if old.trim().is_empty() {
        return Ok(text);
    }
    let is_anothers = json::get(old, &["runtimes", NAME])?.is_some() && !settings.is_berth(NAME);
    let goes = |name: &str| name == RUNTIME || (name == NAME && !is_anothers);
    if settings.default_runtime().is_some_and(goes) {
        let mut backups = backups.iter().map(|backup| Settings::parse(backup));
        let earlier = backups.find(|backup| !backup.default_runtime().is_some_and(goes));
        let exists =
            |name: &&str| *name == "runc" || name.contains('.') || settings.has_runtime(name);
        text = match earlier.as_ref().and_then(Settings::default_runtime).filter(exists) {
            Some(name) => json::set(&text, &[DEFAULT], &Value::from(name).to_string())?,
            None => json::remove(&text, &[DEFAULT])?,
        };
    }
    if settings.is_berth(NAME) {
        text = json::remove(&text, &["runtimes", NAME])?;
        if settings.0["runtimes"].as_object().is_some_and(|runtimes| runtimes.len() == 1) {
            text = json::remove(&text, &["runtimes"])?;
        }
    }
    Ok(text)
}

fn warn(before: &Settings, after: &Settings, goal: Goal) {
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

/// Has dockerd read the new text, if it is installed. One that runs on this file lends its flags,
/// since dockerd does not start with a setting that is both a flag and in the file.
fn validate(file: &Original, text: &str) -> Result<()> {
    let reads_it = |daemon: &Daemon| resolve(&file_of(daemon)) == resolve(&file.path);
    let daemon = Daemon::all("dockerd").into_iter().find(reads_it);
    let program = daemon.as_ref().and_then(Daemon::program);
    let Some(program) = program.or_else(|| crate::program::find("dockerd")) else { return Ok(()) };
    let draft = tempfile::NamedTempFile::new().context("create a temporary file")?;
    std::fs::write(&draft, file.encode(text)).context("write a temporary file")?;

    let mut command = Command::new(&program);
    command.arg("--validate");
    if let Some(daemon) = &daemon {
        // It looks for docker-proxy there.
        command.envs(daemon.process.variable("PATH").map(|path| ("PATH", path)));
        command.args(&daemon.arguments);
    }
    daemon::output(command.arg("--config-file").arg(draft.path())).map(drop).map_err(|error| {
        let [draft, real] = [draft.path(), &file.path].map(Path::to_string_lossy);
        let reason = format!("{error:#}").replace(&*draft, &real);
        anyhow::anyhow!("{program:?} --validate refuses the result: {reason}")
    })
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
    fn removing_gives_back_the_bytes_from_before_the_default() {
        for old in [
            "{}",
            "{\n  \"mtu\": 1\n}\n",
            r#"{"runtimes": {"nvidia": {"path": "x"}}, "default-runtime" : "nvidia"}"#,
        ] {
            let added = add(old, false).unwrap();
            let default = add(&added, true).unwrap();
            assert_eq!(Settings::parse(&default).default_runtime(), Some("berth"));
            assert_eq!(remove(&default, &[default.clone(), added, old.into()]).unwrap(), old);
        }
    }

    #[test]
    fn a_default_that_is_unknown_or_gone_is_left_to_docker() {
        let old = r#"{"a": 1, "default-runtime": "io.containerd.berth.v2"}"#;
        for backups in [vec![], vec![r#"{"default-runtime": "gone"}"#.to_owned()]] {
            assert_eq!(remove(old, &backups).unwrap(), r#"{"a": 1}"#);
        }
        let anothers = r#"{"default-runtime": "berth", "runtimes": {"berth": {"path": "x"}}}"#;
        assert_eq!(remove(anothers, &[]).unwrap(), anothers);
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
        crate::fuzz::fuzz(&[r#"{"a": [1], "runtimes": {"b": {}}}"#, " { }"], |_, text| {
            if let Ok(merged) = add(text, true) {
                assert!(Settings::parse(&merged).is_berth(NAME));
                assert_eq!(add(&merged, true).unwrap(), merged);
                let removed = remove(&merged, &[]).unwrap();
                assert!(Settings::parse(&removed).0.is_object() && !removed.contains(NAME));
            }
        });
    }
}
