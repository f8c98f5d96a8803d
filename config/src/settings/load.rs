//! Finds the settings and parses them.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::IgnoredAny;
use toml::de::{DeTable, DeValue};

use super::error::SettingsError;
use super::source::{Source, is_setting};
use super::values::{Cgroups, Cores, Engine, Settings};
use crate::deserialize::optional_absolute_path;
use crate::logs::Logs;
use crate::text::Quoted;

const DEFAULT_FILE: &str = "/etc/berth/config.toml";
const MAX_BYTES: usize = 1 << 20;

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

impl Settings {
    /// Loads the first that is present of: `source`, the file `$BERTH_CONFIG`,
    /// `/etc/berth/config.toml`, the defaults. Only the last of these files may be missing.
    pub fn load(source: &Source) -> Result<Self, SettingsError> {
        let from_env = std::env::var_os("BERTH_CONFIG").filter(|path| !path.is_empty());
        Document::find(source, from_env.as_deref().map(Path::new), Path::new(DEFAULT_FILE))
            .map(Self::from)
    }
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

impl Document {
    fn find(
        source: &Source,
        from_env: Option<&Path>,
        default: &Path,
    ) -> Result<Self, SettingsError> {
        if !source.path.is_empty() {
            return Self::read(Path::new(&source.path));
        }
        let body = Self::parse_filtered(&source.body, "in the runtime's options", is_setting)?;
        if !body.is_empty() {
            return Ok(body);
        }
        match Self::read(from_env.unwrap_or(default)) {
            Err(SettingsError::Read { source, .. })
                if from_env.is_none() && source.kind() == io::ErrorKind::NotFound =>
            {
                Ok(Self::default())
            }
            document => document,
        }
    }

    fn read(path: &Path) -> Result<Self, SettingsError> {
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
            .map_err(|source| SettingsError::Read { path: path.to_owned(), source })?;
        Self::parse(&bytes, &format!("{path:?}"))
    }

    fn parse(bytes: &[u8], origin: &str) -> Result<Self, SettingsError> {
        Self::parse_filtered(bytes, origin, |_, _| true)
    }

    /// Parses the top-level entries for which `wanted` is true, and ignores the others.
    fn parse_filtered(
        bytes: &[u8],
        origin: &str,
        wanted: fn(&str, &DeValue<'_>) -> bool,
    ) -> Result<Self, SettingsError> {
        let invalid = |problem| SettingsError::Invalid { origin: origin.to_owned(), problem };
        if bytes.is_empty() {
            return Ok(Self::default());
        }
        if bytes.len() > MAX_BYTES {
            return Err(invalid(format!("larger than {MAX_BYTES} bytes")));
        }
        let text = str::from_utf8(bytes).map_err(|error| {
            let line = bytes[..error.valid_up_to()].split(|&byte| byte == b'\n').count();
            invalid(format!("line {line} is not UTF-8; save the file in that encoding"))
        })?;
        let text = text.trim_start_matches('\u{feff}');
        let document = DeTable::parse(text).and_then(|mut table| {
            let entries = std::mem::take(table.get_mut()).into_iter();
            *table.get_mut() =
                entries.filter(|(key, value)| wanted(key.get_ref(), value.get_ref())).collect();
            Self::deserialize(toml::Deserializer::from(table))
        });
        document.map_err(|error| invalid(describe_error(text, &error)))
    }

    fn is_empty(&self) -> bool {
        self.state_dir.is_none()
            && self.engine.is_none()
            && self.cores.is_none()
            && self.cgroups.is_none()
            && self.logs.is_none()
    }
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::source::KEYS;

    fn parse(text: &str) -> Result<Settings, String> {
        Document::parse(text.as_bytes(), "here").map(Into::into).map_err(|error| error.to_string())
    }

    #[test]
    fn the_example_file_states_the_defaults() {
        let example = include_str!("../../examples/config.toml");
        assert_eq!(parse(example), Ok(Settings::default()));
        let logs = Document::parse(example.as_bytes(), "here").unwrap().logs;
        assert_eq!(logs, Some(Logs::default()));
    }

    #[test]
    fn a_bom_and_crlf_change_nothing() {
        let settings = parse("\u{feff}[cores]\r\nsystem = \"0-1\"\r\n").unwrap();
        assert_eq!(settings.cores.system, Some("0-1".parse().unwrap()));
    }

    #[test]
    fn values_ignore_case_and_white_space_and_numbers_need_no_quotes() {
        let typed = "engine = ' RunC '\nstate_dir = ' /a '\n[cores]\nsystem = 3\n\
                     [logs]\nformat = 'JSON'\nmax_size = 4096\nspool = '64 Mi'";
        let clean = "engine = 'runc'\nstate_dir = '/a'\n[cores]\nsystem = '3'\n\
                     [logs]\nformat = 'json'\nmax_size = '4k'\nspool = '64m'";
        assert_eq!(parse(typed).unwrap(), parse(clean).unwrap());
        for blank in ["", "\u{feff}", " \r\n", "engine = 'Auto'"] {
            assert_eq!(parse(blank), Ok(Settings::default()));
        }
    }

    #[test]
    fn invalid_utf8_is_rejected_with_its_line_number() {
        let error = Document::parse(b"\n# caf\xe9", "here").err().unwrap();
        assert!(error.to_string().contains("line 2 is not UTF-8"), "{error}");
    }

    #[test]
    fn an_empty_parent_keeps_the_container_managers_parent() {
        let cgroups = parse("[cgroups]\nshared_parent = ''").unwrap().cgroups;
        assert_eq!(cgroups.shared_parent, None);
        assert_eq!(cgroups.reserved_parent, Cgroups::default().reserved_parent);
    }

    #[test]
    fn errors_name_the_line_and_the_key() {
        for (text, expected) in [
            ("\n[cores]\nsytem = '0'", "line 3, \"sytem = '0'\": unknown field `sytem`"),
            ("[cores]\nsystem = '3-1'", "line 2, \"system = '3-1'\": the range 3-1 runs backwards"),
            ("state_dir = 'run'", "line 1, \"state_dir = 'run'\": the path must be absolute"),
            ("[cores\n", "line 1"),
            ("[logs]\nspool = 'lots'", "line 2, \"spool = 'lots'\": \"lots\" is not a size"),
            ("[logs]\nto = 'files'", "line 2, \"to = 'files'\": the nearest valid value is file"),
            ("[logs]\nmax_files = 0", "line 2, \"max_files = 0\""),
            ("[logs]\nmax_size = '0m'", "the size must be above 0"),
            ("[Cores]", "line 1, \"[Cores]\": unknown field `Cores`"),
            ("[cores]\nsystem = '0-4294967295'", "line 2"),
            ("[cores]\nmax_reserved = -1", "line 2, \"max_reserved = -1\""),
        ] {
            let error = parse(text).unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
    }

    #[test]
    fn sources_are_tried_in_order() {
        let dir = tempfile::tempdir().unwrap();
        let file = |name: &str| {
            let path = dir.path().join(name);
            std::fs::write(&path, format!("state_dir = '/{name}'")).unwrap();
            path
        };
        let (option, from_env, default) = (file("option"), file("named"), file("default"));
        let missing = dir.path().join("missing");
        let load = |path: &Path, body: &str, from_env: Option<&Path>, default: &Path| {
            let source = Source { path: path.to_str().unwrap().into(), body: body.into() };
            Document::find(&source, from_env, default).ok().map(|it| Settings::from(it).state_dir)
        };
        let (none, body) = (Path::new(""), "state_dir = '/body'");
        assert_eq!(load(&option, body, Some(&from_env), &default), Some("/option".into()));
        assert_eq!(load(none, body, Some(&from_env), &default), Some("/body".into()));
        assert_eq!(
            load(none, "SystemdCgroup = true", Some(&from_env), &default),
            Some("/named".into())
        );
        assert_eq!(load(none, "", None, &default), Some("/default".into()));
        assert_eq!(load(none, "", None, &missing), Some("/run/berth".into()));
        assert_eq!(load(none, "", Some(&missing), &default), None);
        assert_eq!(load(&missing, "", None, &default), None);
    }

    #[test]
    fn a_handlers_options_may_hold_other_keys_but_no_misspelled_setting() {
        let source = |body: &str| Source { body: body.into(), ..Source::default() };
        let load = |body| Document::find(&source(body), None, Path::new("/nonexistent"));
        let mixed = "BinaryName = ''\nRoot = '/r'\nnext_year = [1]\nengine = 'crun'\n[cores]";
        assert_eq!(load(mixed).unwrap().engine.as_deref(), Some("crun"));
        let others = Vec::from_iter(source(mixed).other_options().into_iter().map(|it| it.0));
        assert_eq!(others, ["BinaryName", "Root", "next_year"]);
        for body in ["Engine = 'runc'", "engnie = 'runc'", "StateDir = '/a'", "[cpus]", "cores.a=1"]
        {
            let error = load(body).err().unwrap().to_string();
            assert!(error.contains("unknown field"), "{error}");
        }
        let expected = KEYS.map(|key| format!("`{key}`, ")).concat() + "`SystemdCgroup`";
        assert!(parse("BinaryName = ''").unwrap_err().contains(&expected));
    }

    #[test]
    fn an_oversized_file_is_rejected() {
        let error = Document::read(Path::new("/dev/zero")).err().unwrap();
        assert!(error.to_string().contains("larger than"), "{error}");
    }

    #[test]
    fn fuzz_settings_parse_or_fail_with_a_one_line_error() {
        berth_fuzz::fuzz(
            &[
                "[cores]\nsystem = '0-1'\nmax_reserved = 4",
                "[logs]\nmax_size = '1m'\nto = 'file'\ndir = '/a'",
                "cgroups.allowed_parents = ['/a']",
            ],
            |bytes, _| {
                assert!(
                    Document::parse(bytes, "x")
                        .err()
                        .is_none_or(|it| !it.to_string().contains(char::is_control))
                );
            },
        );
    }
}
