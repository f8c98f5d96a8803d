//! The `[logs]` table: where containers' output goes.

use std::num::NonZeroU32;
use std::path::PathBuf;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};

use crate::Size;
use crate::text::{absolute_path, some_absolute_path, words};

/// Checked log settings. [`Default`] gives what applies when there are none.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Logs {
    /// The default of `berth.log`.
    pub to: LogTo,
    /// Holds berth's own files, and the spools.
    #[serde(deserialize_with = "absolute_path")]
    pub dir: PathBuf,
    /// The format of those files.
    pub format: LogFormat,
    /// The size at which a file is rotated.
    #[serde(deserialize_with = "not_zero")]
    pub max_size: Size,
    /// How many files a container keeps.
    pub max_files: NonZeroU32,
    /// How much the files of containers that have ended may take, together.
    pub keep: Size,
    /// How much of a container's output is held while the engine is away.
    pub spool: Size,
    /// The default of `berth.log-full`.
    pub when_full: WhenFull,
    /// Nomad's log files are written for the allocations beneath this.
    #[serde(deserialize_with = "some_absolute_path", skip_serializing_if = "Option::is_none")]
    pub nomad_alloc_dir: Option<PathBuf>,
}

/// Where a container's output goes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LogTo {
    /// Wherever the engine asks for it.
    Engine,
    /// To berth's own files.
    File,
    /// To both.
    Both,
}

/// The format of berth's own files.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LogFormat {
    /// That of Kubernetes' container runtime interface.
    Cri,
    /// That of Docker's `json-file` driver.
    Json,
    /// The bytes alone, in one series of files for each stream.
    Raw,
}

/// What happens to output for which there is no room.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum WhenFull {
    /// The application waits.
    Block,
    /// It is counted and lost.
    Drop,
}

words!(LogTo { "engine" => Engine, "file" => File, "both" => Both });
words!(LogFormat { "cri" => Cri, "json" => Json, "raw" => Raw });
words!(WhenFull { "block" => Block, "drop" => Drop });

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
            nomad_alloc_dir: None,
        }
    }
}

fn not_zero<'de, D: Deserializer<'de>>(input: D) -> Result<Size, D::Error> {
    Some(Size::deserialize(input)?)
        .filter(|size| size.0 > 0)
        .ok_or_else(|| D::Error::custom("the size must be above 0"))
}
