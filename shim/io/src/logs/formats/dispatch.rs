//! The one place that chooses among the log formats.

use std::time::SystemTime;

use berth_config::settings::LogFormat;

use super::record::Record;
use super::{cri, json};
use crate::logs::stream::Stream;

/// Whether both streams share files of timestamped records. If not, each stream has raw files.
pub fn has_records(format: LogFormat) -> bool {
    match format {
        LogFormat::Cri | LogFormat::Json => true,
        LogFormat::Raw => false,
    }
}

/// Encodes records that share a stream and a timestamp.
pub enum Encoder {
    Cri(cri::Encoder),
    Json(json::Encoder),
}

impl Encoder {
    /// `None` for a format without records, which does not read the clock.
    pub fn new(
        format: LogFormat,
        stream: Stream,
        now: impl FnOnce() -> SystemTime,
    ) -> Option<Self> {
        match format {
            LogFormat::Cri => Some(Self::Cri(cri::Encoder::new(stream, now()))),
            LogFormat::Json => Some(Self::Json(json::Encoder::new(stream, now()))),
            LogFormat::Raw => None,
        }
    }

    /// Appends one record to `batch`. `content` is a line with its newline, or a part of a line.
    pub fn encode(&self, content: &[u8], batch: &mut Vec<u8>) {
        match self {
            Self::Cri(encoder) => encoder.encode(content, batch),
            Self::Json(encoder) => encoder.encode(content, batch),
        }
    }
}

/// Decodes a record of any format, given with its newline. One file can mix formats, because a
/// container that restarts after a change of `logs.format` appends to it.
pub fn decode(record: &[u8]) -> Option<Record<'_>> {
    match record {
        [b'{', ..] => json::decode(record),
        _ => cri::decode(record),
    }
}
