//! The operator's settings: where they come from and what they may say.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde::de::{Error as _, IgnoredAny};
use serde::{Deserialize, Deserializer};
use toml::de::{DeTable, DeValue};

use crate::text::some_absolute_path;
use crate::{CgroupPath, CpuSet, Logs};

const DEFAULT_FILE: &str = "/etc/berth/config.toml";
const MAX_BYTES: usize = 1 << 20;
/// The top-level keys of [`Document`].
const KEYS: [&str; 5] = ["state_dir", "engine", "cores", "cgroups", "logs"];

/// Checked settings. [`Default`] gives what applies when there is no file.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Settings {
    /// Holds the ledger; one per node.
    pub state_dir: PathBuf,
    /// What launches containers.
    pub engine: Engine,
    /// The `[cores]` table.
    pub cores: Cores,
    /// The `[cgroups]` table.
    pub cgroups: Cgroups,
}

/// The `engine` setting.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Engine {
    /// Let berth choose.
    #[default]
    Auto,
    /// berth's own.
    Native,
    /// An OCI runtime, by name or path.
    Runtime(String),
}

/// Bounds on what containers can reserve.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Cores {
    /// Never reserved. Unset: CPU 0 and, given a second core, its siblings.
    pub system: Option<CpuSet>,
    /// Whether shared containers may run on the `system` CPUs.
    pub share_system: bool,
    /// Whether containers may ask for `berth.isolation=host`.
    pub allow_host_isolation: bool,
    /// The most CPUs one container may reserve.
    pub max_per_container: Option<usize>,
    /// The most CPUs reserved at one time.
    pub max_reserved: Option<usize>,
}

/// Where containers' cgroups go.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Cgroups {
    /// Replaces the engine's default parent for reserved containers; `None` keeps it.
    #[serde(deserialize_with = "path_or_empty")]
    pub reserved_parent: Option<CgroupPath>,
    /// The same for all other containers.
    #[serde(deserialize_with = "path_or_empty")]
    pub shared_parent: Option<CgroupPath>,
    /// `berth.cgroup-parent` must lie under one of these.
    pub allowed_parents: Vec<CgroupPath>,
}

/// Settings that an engine sent with the runtime's options. Empty fields were not sent.
#[derive(Debug, Clone, Default, PartialEq, Eq, serde::Serialize, Deserialize)]
pub struct Source {
    /// `ConfigPath`: a settings file.
    pub path: String,
    /// `ConfigBody`: a CRI handler's whole `options` table, of which the settings are a part.
    pub body: Vec<u8>,
}

impl Source {
    /// The entries of the body that are no settings: runc's options, which containerd merges into
    /// the handler named `runc`, and any others. A body that is not TOML has none;
    /// [`Settings::load`] reports it.
    pub fn other_options(&self) -> Vec<(String, DeValue<'_>)> {
        let text = str::from_utf8(&self.body).unwrap_or_default().trim_start_matches('\u{feff}');
        let entries = DeTable::parse(text).into_iter().flat_map(toml::Spanned::into_inner);
        let entries =
            entries.map(|(key, value)| (key.into_inner().into_owned(), value.into_inner()));
        entries.filter(|(key, value)| !is_setting(key, value)).collect()
    }
}

/// Whether an entry of a handler's options is meant as a setting. A misspelled one is, so that it
/// is refused. So is every table, since runc's options have none.
fn is_setting(key: &str, value: &DeValue<'_>) -> bool {
    let key = String::from_iter(key.chars().take(64)).to_lowercase();
    value.is_table() || KEYS.iter().any(|known| strsim::damerau_levenshtein(&key, known) <= 1)
}

/// Why settings could not be used.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum SettingsError {
    #[error("read settings {path:?}")]
    Read { path: PathBuf, source: io::Error },
    #[error("settings {origin}: {problem}")]
    Invalid { origin: String, problem: String },
}

/// The file as written. Absent fields stay `None`, to tell whether it says anything to berth.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Document {
    #[serde(deserialize_with = "some_absolute_path")]
    state_dir: Option<PathBuf>,
    engine: Option<String>,
    cores: Option<Cores>,
    cgroups: Option<Cgroups>,
    logs: Option<Logs>,
    // A file may be a copy of a handler's options, with these keys of containerd's.
    #[serde(rename = "SystemdCgroup")]
    _systemd_cgroup: IgnoredAny,
    #[serde(rename = "ConfigPath")]
    _config_path: IgnoredAny,
    #[serde(rename = "TypeUrl")]
    _type_url: IgnoredAny,
}

impl Settings {
    /// Takes the first of: the engine's options, `$BERTH_CONFIG`, `/etc/berth/config.toml`, the
    /// defaults. Only the last file may be missing.
    pub fn load(source: &Source) -> Result<Self, SettingsError> {
        Self::load_with_logs(source).map(|(settings, _)| settings)
    }

    /// [`load`](Self::load), and the `[logs]` table, which only the shim needs.
    pub fn load_with_logs(source: &Source) -> Result<(Self, Logs), SettingsError> {
        let named = std::env::var_os("BERTH_CONFIG").filter(|path| !path.is_empty());
        let mut document =
            Document::find(source, named.as_deref().map(Path::new), Path::new(DEFAULT_FILE))?;
        let logs = document.logs.take().unwrap_or_default();
        Ok((document.into(), logs))
    }
}

impl Document {
    fn find(source: &Source, named: Option<&Path>, default: &Path) -> Result<Self, SettingsError> {
        if !source.path.is_empty() {
            return Self::read(Path::new(&source.path));
        }
        let body = Self::parse_part(&source.body, "in the runtime's options", is_setting)?;
        if !body.is_blank() {
            return Ok(body);
        }
        match Self::read(named.unwrap_or(default)) {
            Err(SettingsError::Read { source, .. })
                if named.is_none() && source.kind() == io::ErrorKind::NotFound =>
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
        Self::parse_part(bytes, origin, |_, _| true)
    }

    /// Reads only the top-level entries that are `wanted`.
    fn parse_part(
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
        document.map_err(|error| invalid(locate(text, &error)))
    }

    fn is_blank(&self) -> bool {
        self.state_dir.is_none()
            && self.engine.is_none()
            && self.cores.is_none()
            && self.cgroups.is_none()
            && self.logs.is_none()
    }
}

/// One line that gives the place, the text found there and the parser's reason.
fn locate(text: &str, error: &toml::de::Error) -> String {
    let reason = error.message().replace(char::is_control, " ");
    let Some(before) = error.span().and_then(|span| text.get(..span.start)) else {
        return reason;
    };
    let index = before.matches('\n').count();
    let line = crate::Quoted::new(text.lines().nth(index).unwrap_or_default().trim());
    format!("line {}, {line}: {reason}", index + 1)
}

fn path_or_empty<'de, D: Deserializer<'de>>(input: D) -> Result<Option<CgroupPath>, D::Error> {
    match String::deserialize(input)?.trim() {
        "" => Ok(None),
        path => path.parse().map(Some).map_err(D::Error::custom),
    }
}

impl From<Document> for Settings {
    fn from(document: Document) -> Self {
        Self {
            state_dir: document.state_dir.unwrap_or_else(|| "/run/berth".into()),
            engine: match document.engine.as_deref().unwrap_or_default().trim() {
                name if name.is_empty() || name.eq_ignore_ascii_case("auto") => Engine::Auto,
                name if name.eq_ignore_ascii_case("native") => Engine::Native,
                name if ["runc", "crun"].iter().any(|known| name.eq_ignore_ascii_case(known)) => {
                    Engine::Runtime(name.to_ascii_lowercase())
                }
                runtime => Engine::Runtime(runtime.to_owned()),
            },
            cores: document.cores.unwrap_or_default(),
            cgroups: document.cgroups.unwrap_or_default(),
        }
    }
}

impl Default for Settings {
    fn default() -> Self {
        Document::default().into()
    }
}

impl Default for Cores {
    fn default() -> Self {
        Self {
            system: None,
            share_system: true,
            allow_host_isolation: false,
            max_per_container: None,
            max_reserved: None,
        }
    }
}

impl Default for Cgroups {
    fn default() -> Self {
        Self {
            reserved_parent: "/berth/reserved".parse().ok(),
            shared_parent: "/berth/shared".parse().ok(),
            allowed_parents: Vec::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Settings, String> {
        Document::parse(text.as_bytes(), "here").map(Into::into).map_err(|error| error.to_string())
    }

    #[test]
    fn the_example_file_states_the_defaults() {
        let example = include_str!("../examples/config.toml");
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
    fn values_may_have_spaces_and_capitals_and_numbers_need_no_quotes() {
        let typed = "engine = ' RunC '\nstate_dir = ' /a '\n[cores]\nsystem = 3\n\
                     [logs]\nformat = 'JSON'\nmax_size = 4096\nspool = '64 Mi'";
        let clean = "engine = 'runc'\nstate_dir = '/a'\n[cores]\nsystem = '3'";
        assert_eq!(parse(typed).unwrap(), parse(clean).unwrap());
        for blank in ["", "\u{feff}", " \r\n", "engine = 'Auto'"] {
            assert_eq!(parse(blank), Ok(Settings::default()));
        }
    }

    #[test]
    fn another_encoding_is_refused_at_its_line() {
        let error = Document::parse(b"\n# caf\xe9", "here").err().unwrap();
        assert!(error.to_string().contains("line 2 is not UTF-8"), "{error}");
    }

    #[test]
    fn an_empty_parent_keeps_the_engines() {
        let cgroups = parse("[cgroups]\nshared_parent = ''").unwrap().cgroups;
        assert_eq!(cgroups.shared_parent, None);
        assert_eq!(cgroups.reserved_parent, Cgroups::default().reserved_parent);
    }

    #[test]
    fn mistakes_name_the_line_and_the_key() {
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
        let (option, named, default) = (file("option"), file("named"), file("default"));
        let missing = dir.path().join("missing");
        let load = |path: &Path, body: &str, named: Option<&Path>, default: &Path| {
            let source = Source { path: path.to_str().unwrap().into(), body: body.into() };
            Document::find(&source, named, default).ok().map(|it| Settings::from(it).state_dir)
        };
        let (none, body) = (Path::new(""), "state_dir = '/body'");
        assert_eq!(load(&option, body, Some(&named), &default), Some("/option".into()));
        assert_eq!(load(none, body, Some(&named), &default), Some("/body".into()));
        assert_eq!(
            load(none, "SystemdCgroup = true", Some(&named), &default),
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
    fn an_endless_file_is_refused() {
        let error = Document::read(Path::new("/dev/zero")).err().unwrap();
        assert!(error.to_string().contains("larger than"), "{error}");
    }

    #[test]
    fn fuzz_settings_are_read_or_refused_in_one_line() {
        crate::fuzz::fuzz(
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
