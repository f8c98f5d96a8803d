//! What the record formats share. A record is a line or a part of one, with its stream and time.
//!
//! In every format a record ends at its only newline, so no output can break or forge a record.

use std::borrow::Cow;
use std::time::SystemTime;

use chrono::{DateTime, SecondsFormat, Utc};

use crate::logs::stream::Stream;

/// The most content in one record, not counting its newline. Docker (`defaultBufSize` in its log
/// copier) and containerd (the default `MaxContainerLogLineSize`) split lines at the same size.
pub const MAX_CONTENT_BYTES: usize = 16 << 10;

/// The content of the next record: a line of `output` with its newline, or as much of a long line
/// as fits without splitting a UTF-8 character. An unfinished line is returned only with `flush`.
pub fn next_content(output: &[u8], flush: bool) -> Option<&[u8]> {
    match memchr::memchr(b'\n', &output[..output.len().min(MAX_CONTENT_BYTES + 1)]) {
        Some(at) => Some(&output[..=at]),
        None if output.len() > MAX_CONTENT_BYTES => {
            let starts_character = |at: &usize| output[*at] & 0xc0 != 0x80;
            let cut = (MAX_CONTENT_BYTES - 3..=MAX_CONTENT_BYTES).rev().find(starts_character);
            Some(&output[..cut.unwrap_or(MAX_CONTENT_BYTES)])
        }
        None => Some(output).filter(|_| flush && !output.is_empty()),
    }
}

/// Formats a time as RFC 3339 in UTC, always with nine decimals.
pub fn format_time(time: SystemTime) -> String {
    DateTime::<Utc>::from(time).to_rfc3339_opts(SecondsFormat::Nanos, true)
}

pub fn parse_time(text: &str) -> Option<SystemTime> {
    DateTime::parse_from_rfc3339(text).ok().map(SystemTime::from)
}

/// A decoded record.
pub struct Record<'a> {
    pub stream: Stream,
    pub time: SystemTime,
    /// It ends in a newline if it ends a line.
    pub output: Cow<'a, [u8]>,
}
