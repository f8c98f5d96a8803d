//! Parses settings from TOML, and merges those of several files.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::IgnoredAny;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::error::SettingsError;
use super::source::is_setting;
use super::values::{Cgroups, Cores, Engine, Settings};
use crate::deserialize::optional_absolute_path;
use crate::logs::Logs;
use crate::text::Quoted;

const MAX_BYTES: usize = 1 << 20;

/// TOML from one place.
pub struct Text {
    bytes: Vec<u8>,
    /// Where it is from, for messages.
    origin: String,
    /// Whether it has other entries than settings, which are ignored.
    is_mixed: bool,
}

/// The TOML document as written. Absent fields stay `None`, which shows whether it has any setting.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Document {
    #[serde(deserialize_with = "optional_absolute_path")]
    state_dir: Option<PathBuf>,
    engine: Option<String>,
    cores: Option<Cores>,
    cgroups: Option<Cgroups>,
    logs: Option<Logs>,
    // A file may be a copy of a handler's options, which have these keys of containerd's.
    #[serde(rename = "SystemdCgroup")]
    _systemd_cgroup: IgnoredAny,
    #[serde(rename = "ConfigPath")]
    _config_path: IgnoredAny,
    #[serde(rename = "TypeUrl")]
    _type_url: IgnoredAny,
}

impl From<Document> for Settings {
    fn from(document: Document) -> Self {
        let defaults = Self::default();
        Self {
            state_dir: document.state_dir.unwrap_or(defaults.state_dir),
            engine: document.engine.as_deref().map_or(defaults.engine, Engine::from_name),
            cores: document.cores.unwrap_or(defaults.cores),
            cgroups: document.cgroups.unwrap_or(defaults.cgroups),
            logs: document.logs.unwrap_or(defaults.logs),
        }
    }
}

impl Text {
    pub fn new(bytes: &[u8], origin: &str) -> Self {
        Self { bytes: bytes.into(), origin: origin.to_owned(), is_mixed: false }
    }

    /// A CRI handler's options.
    pub fn of_options(body: &[u8]) -> Self {
        Self { is_mixed: true, ..Self::new(body, "in the runtime's options") }
    }

    pub fn read(path: &Path) -> Result<Self, SettingsError> {
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
            .map_err(|source| SettingsError::Read { path: path.to_owned(), source })?;
        Ok(Self::new(&bytes, &format!("{path:?}")))
    }

    /// Whether it has any setting.
    pub fn has_settings(&self) -> Result<bool, SettingsError> {
        let Document { state_dir, engine, cores, cgroups, logs, .. } = self.parse()?.1;
        Ok(state_dir.is_some()
            || engine.is_some()
            || cores.is_some()
            || cgroups.is_some()
            || logs.is_some())
    }

    /// Whether it sets `TABLE.KEY`.
    pub fn sets(&self, key: &str) -> Result<bool, SettingsError> {
        let (table, key) = key.split_once('.').unwrap_or_default();
        Ok(self.parse()?.0.get_ref().get(table).and_then(|it| it.get_ref().get(key)).is_some())
    }

    fn parse(&self) -> Result<(Spanned<DeTable<'_>>, Document), SettingsError> {
        if self.bytes.len() > MAX_BYTES {
            return Err(self.invalid(format!("larger than {MAX_BYTES} bytes")));
        }
        let text = str::from_utf8(&self.bytes).map_err(|error| {
            let line = self.bytes[..error.valid_up_to()].split(|&byte| byte == b'\n').count();
            self.invalid(format!("line {line} is not UTF-8; save the file in that encoding"))
        })?;
        let text = text.trim_start_matches('\u{feff}');
        let parsed = DeTable::parse(text).and_then(|mut table| {
            let entries = std::mem::take(table.get_mut()).into_iter();
            *table.get_mut() = entries
                .filter(|(key, value)| !self.is_mixed || is_setting(key.get_ref(), value.get_ref()))
                .collect();
            Ok((table.clone(), Document::deserialize(toml::Deserializer::from(table))?))
        });
        parsed.map_err(|error| self.invalid(describe_error(text, &error)))
    }

    fn invalid(&self, problem: String) -> SettingsError {
        SettingsError::Invalid { origin: self.origin.clone(), problem }
    }
}

/// The settings of `texts`. A later one overrides an earlier one key by key.
pub fn merge(texts: &[Text]) -> Result<Settings, SettingsError> {
    let Some((first, others)) = texts.split_first() else { return Ok(Settings::default()) };
    let (mut all, mut document) = first.parse()?;
    for text in others {
        for (name, value) in text.parse()?.0.into_inner() {
            match (all.get_mut().get_mut(&name).map(Spanned::get_mut), value.get_ref()) {
                (Some(DeValue::Table(table)), DeValue::Table(keys)) => table.extend(keys.clone()),
                _ => drop(all.get_mut().insert(name, value)),
            }
        }
        document = Document::deserialize(toml::Deserializer::from(all.clone()))
            .map_err(|error| text.invalid(error.message().to_owned()))?;
    }
    Ok(document.into())
}

/// A one-line message with the line number, the text of that line and the parser's reason.
fn describe_error(text: &str, error: &toml::de::Error) -> String {
    let reason = error.message().replace(char::is_control, " ");
    let Some(before) = error.span().and_then(|span| text.get(..span.start)) else {
        return reason;
    };
    let index = before.matches('\n').count();
    let line = Quoted::new(text.lines().nth(index).unwrap_or_default().trim());
    format!("line {}, {line}: {reason}", index + 1)
}
