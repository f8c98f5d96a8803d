//! Settings that arrive in containerd's runtime options.

use serde::{Deserialize, Serialize};
use toml::de::{DeTable, DeValue};

/// The top-level keys of a settings file.
pub(super) const KEYS: [&str; 5] = ["state_dir", "engine", "cores", "cgroups", "logs"];

/// Settings that containerd sent in the runtime options. Empty fields were not sent.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Source {
    /// `ConfigPath`: a settings file.
    pub path: String,
    /// `ConfigBody`: a CRI handler's whole `options` table, of which the settings are a part.
    pub body: Vec<u8>,
}

impl Source {
    /// The entries of the body that are not settings: runc's options, which containerd merges into
    /// the handler named `runc`, and any others. A body that is not TOML has none;
    /// `Settings::load` reports it.
    pub fn other_options(&self) -> Vec<(String, DeValue<'_>)> {
        let text = str::from_utf8(&self.body).unwrap_or_default().trim_start_matches('\u{feff}');
        let entries = DeTable::parse(text).into_iter().flat_map(toml::Spanned::into_inner);
        let entries =
            entries.map(|(key, value)| (key.into_inner().into_owned(), value.into_inner()));
        entries.filter(|(key, value)| !is_setting(key, value)).collect()
    }
}

/// Whether an entry of a handler's options is meant as a setting. A key one edit away from a
/// setting counts, so that a typo is rejected. So does every table, since runc's options have none.
pub(super) fn is_setting(key: &str, value: &DeValue<'_>) -> bool {
    let key = String::from_iter(key.chars().take(64)).to_lowercase();
    value.is_table() || KEYS.iter().any(|known| strsim::damerau_levenshtein(&key, known) <= 1)
}
