//! Finds the settings: in the runtime's options, or in a file and the `config.d` beside it.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use super::document::{Text, merge};
use super::error::SettingsError;
use super::source::Source;
use super::values::Settings;

const DEFAULT_FILE: &str = "/etc/berth/config.toml";
const DROP_INS: &str = "config.d";
/// The keys that a shim of commit 4b80264 refuses. It does not read `config.d`.
const NEW_KEYS: [&str; 4] = ["cores.hold_for", "cores.wait", "cores.isolation", "logs.when_slow"];

/// Where the settings are.
pub(super) struct Found {
    /// `None` if there is no file.
    main: Option<Text>,
    /// `None` if the settings are in the runtime's options.
    drop_ins: Option<PathBuf>,
}

impl Settings {
    /// Loads the first that is present of: `source`, the file `$BERTH_CONFIG`,
    /// `/etc/berth/config.toml`, the defaults. Only the last of these files may be missing. The
    /// files `config.d/*.toml` beside it override it, in the order of their names.
    pub fn load(source: &Source) -> Result<Self, SettingsError> {
        Found::on_host(source)?.load()
    }

    /// [`load`](Self::load) without `config.d`.
    pub(crate) fn load_main(source: &Source) -> Result<Self, SettingsError> {
        merge(Found::on_host(source)?.main.as_slice())
    }

    /// The keys outside `config.d` for which a shim of commit 4b80264 fails every create.
    pub fn keys_unknown_to_first_release(
        source: &Source,
    ) -> Result<Vec<&'static str>, SettingsError> {
        let Some(main) = Found::on_host(source)?.main else { return Ok(Vec::new()) };
        let if_set = |key| main.sets(key).map(|is_set| is_set.then_some(key)).transpose();
        NEW_KEYS.into_iter().filter_map(if_set).collect()
    }
}

impl Found {
    fn on_host(source: &Source) -> Result<Self, SettingsError> {
        let from_env = std::env::var_os("BERTH_CONFIG").filter(|path| !path.is_empty());
        Self::find(source, from_env.as_deref().map(Path::new), Path::new(DEFAULT_FILE))
    }

    pub fn find(
        source: &Source,
        from_env: Option<&Path>,
        default: &Path,
    ) -> Result<Self, SettingsError> {
        let options = Text::of_options(&source.body);
        if source.path.is_empty() && options.has_settings()? {
            return Ok(Self { main: Some(options), drop_ins: None });
        }
        let named = Some(Path::new(&source.path)).filter(|_| !source.path.is_empty()).or(from_env);
        let path = named.unwrap_or(default);
        let main = match Text::read(path) {
            Err(SettingsError::Read { source, .. })
                if named.is_none() && source.kind() == ErrorKind::NotFound =>
            {
                None
            }
            text => Some(text?),
        };
        Ok(Self { main, drop_ins: Some(path.with_file_name(DROP_INS)) })
    }

    pub fn load(self) -> Result<Settings, SettingsError> {
        let mut texts = Vec::from_iter(self.main);
        if let Some(dir) = self.drop_ins {
            let paths = list(&dir).map_err(|source| SettingsError::Read { path: dir, source })?;
            for path in paths {
                texts.push(Text::read(&path)?);
            }
        }
        merge(&texts)
    }
}

/// What a shell makes of `DIR/*.toml`: sorted, and without the hidden files that editors leave.
fn list(dir: &Path) -> io::Result<Vec<PathBuf>> {
    let entries = match fs::read_dir(dir) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries?,
    };
    let mut names = entries.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
    names.retain(|name| {
        name.as_encoded_bytes().ends_with(b".toml") && !name.as_encoded_bytes().starts_with(b".")
    });
    names.sort();
    Ok(names.iter().map(|name| dir.join(name)).collect())
}
