//! The error for settings that cannot be loaded.

use std::io;
use std::path::PathBuf;

/// Why settings could not be loaded.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message documents its variant")]
#[non_exhaustive]
pub enum SettingsError {
    #[error("read settings {path:?}")]
    Read { path: PathBuf, source: io::Error },
    #[error("settings {origin}: {problem}")]
    Invalid { origin: String, problem: String },
}
