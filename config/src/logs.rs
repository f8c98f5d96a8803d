//! The `[logs]` table: where containers' output goes.

use std::num::NonZeroU32;
use std::path::PathBuf;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};

use crate::deserialize::{absolute_path, optional_absolute_path};
use crate::keyword::impl_keywords;
use crate::size::Size;

/// The validated `[logs]` table. [`Default`] gives the values that apply when it is absent.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Logs {
    /// The default of `berth.log`.
    pub to: LogTo,
    /// The directory for berth's own log files and for the spools.
    #[serde(deserialize_with = "absolute_path")]
    pub dir: PathBuf,
    /// The format of those files.
    pub format: LogFormat,
    /// The size at which a file is rotated.
    #[serde(deserialize_with = "not_zero")]
    pub max_size: Size,
    /// How many files a container keeps.
    pub max_files: NonZeroU32,
    /// The total size of the files that are kept for containers that have exited.
    pub keep: Size,
    /// How much of a container's output is spooled while the container manager is not running.
    pub spool: Size,
    /// The default of `berth.log-full`.
    pub when_full: WhenFull,
    /// The default of `berth.log-slow`.
    #[serde(skip_serializing_if = "WhenSlow::is_default")]
    pub when_slow: WhenSlow,
    /// berth writes Nomad's log files for the allocations under this directory.
    #[serde(deserialize_with = "optional_absolute_path", skip_serializing_if = "Option::is_none")]
    pub nomad_alloc_dir: Option<PathBuf>,
}

/// Where a container's output goes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LogTo {
    /// To the destination that the container manager gave.
    Engine,
    /// To berth's own files.
    File,
    /// To both.
    Both,
}

/// The format of berth's own files.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LogFormat {
    /// The log format of Kubernetes' Container Runtime Interface.
    Cri,
    /// The format of Docker's `json-file` driver.
    Json,
    /// The unmodified bytes, in separate files for stdout and stderr.
    Raw,
}

/// What happens to output for which there is no room.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum WhenFull {
    /// The application's write blocks.
    Block,
    /// The output is discarded, and counted.
    Drop,
}

/// What happens to output while its reader is behind.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum WhenSlow {
    /// The application's write blocks.
    #[default]
    Block,
    /// The output is spooled, as while there is no reader.
    Spool,
}

impl WhenSlow {
    fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

impl_keywords!(WhenSlow { "block" => Block, "spool" => Spool });
impl_keywords!(LogTo { "engine" => Engine, "file" => File, "both" => Both });
impl_keywords!(LogFormat { "cri" => Cri, "json" => Json, "raw" => Raw });
impl_keywords!(WhenFull { "block" => Block, "drop" => Drop });

impl Default for Logs {
    fn default() -> Self {
        Self {
            to: LogTo::Engine,
            dir: "/var/log/berth".into(),
            format: LogFormat::Cri,
            max_size: Size(10 << 20),
            max_files: NonZeroU32::MIN.saturating_add(4),
            keep: Size(512 << 20),
            spool: Size(64 << 20),
            when_full: WhenFull::Block,
            when_slow: WhenSlow::Block,
            nomad_alloc_dir: None,
        }
    }
}

fn not_zero<'de, D: Deserializer<'de>>(input: D) -> Result<Size, D::Error> {
    Some(Size::deserialize(input)?)
        .filter(|size| size.0 > 0)
        .ok_or_else(|| D::Error::custom("the size must be above 0"))
}
