//! One record of a framed log: a line, or a part of one, with its stream and its time.
//!
//! In both formats a record ends at the only newline in it, so no output can break or forge one.

use std::borrow::Cow;
use std::time::SystemTime;

use base64::prelude::{BASE64_STANDARD, Engine};
use berth_config::LogFormat;
use chrono::{DateTime, SecondsFormat, Utc};
use serde::Deserialize;

/// The most output in one record, besides its newline. Docker and containerd split there too.
pub const MAX_CONTENT: usize = 16 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Stream {
    Stdout,
    Stderr,
}

impl Stream {
    pub const BOTH: [Self; 2] = [Self::Stdout, Self::Stderr];

    pub fn name(self) -> &'static str {
        match self {
            Self::Stdout => "stdout",
            Self::Stderr => "stderr",
        }
    }
}

/// What the next record takes of `output`: a line with its newline, or as much of a long one as
/// fits without cutting a character. An unfinished line waits unless it is to be flushed.
pub fn next_piece(output: &[u8], flush: bool) -> Option<&[u8]> {
    match memchr::memchr(b'\n', &output[..output.len().min(MAX_CONTENT + 1)]) {
        Some(at) => Some(&output[..=at]),
        None if output.len() > MAX_CONTENT => {
            let starts_character = |at: &usize| output[*at] & 0xc0 != 0x80;
            let cut = (MAX_CONTENT - 3..=MAX_CONTENT).rev().find(starts_character);
            Some(&output[..cut.unwrap_or(MAX_CONTENT)])
        }
        None => Some(output).filter(|_| flush && !output.is_empty()),
    }
}

/// RFC 3339 in UTC, always with nine decimals.
pub fn format_time(time: SystemTime) -> String {
    DateTime::<Utc>::from(time).to_rfc3339_opts(SecondsFormat::Nanos, true)
}

/// Makes the records of one stream at one moment.
pub struct Encoder {
    is_json: bool,
    /// What all of them have in common.
    fields: String,
}

impl Encoder {
    pub fn new(format: LogFormat, stream: Stream, time: SystemTime) -> Self {
        let (stream, time) = (stream.name(), format_time(time));
        let is_json = format == LogFormat::Json;
        let fields = match is_json {
            true => format!(r#","stream":"{stream}","time":"{time}""#),
            false => format!("{time} {stream} "),
        };
        Self { is_json, fields }
    }

    pub fn encode(&self, piece: &[u8], record: &mut Vec<u8>) {
        if self.is_json {
            let text =
                str::from_utf8(piece).map_or_else(|_| String::from_utf8_lossy(piece), Cow::from);
            record.extend_from_slice(br#"{"log":"#);
            // A string cannot fail to be written to memory.
            let _ = serde_json::to_writer(&mut *record, &text);
            record.extend_from_slice(self.fields.as_bytes());
            if let Cow::Owned(_) = text {
                // JSON cannot hold these bytes. Other readers pass over the field.
                record.extend(format!(r#","base64":"{}""#, BASE64_STANDARD.encode(piece)).bytes());
            }
            record.extend_from_slice(b"}\n");
        } else {
            let is_full = piece.ends_with(b"\n");
            record.extend_from_slice(self.fields.as_bytes());
            record.extend_from_slice(if is_full { b"F " } else { b"P " });
            record.extend_from_slice(piece);
            record.extend((!is_full).then_some(b'\n'));
        }
    }
}

/// A record that has been read.
pub struct Record<'a> {
    pub stream: Stream,
    pub time: SystemTime,
    /// It ends in a newline if it ends a line.
    pub output: Cow<'a, [u8]>,
}

/// Reads a record of either format, which includes its newline.
pub fn decode(record: &[u8]) -> Option<Record<'_>> {
    let time = |text: &str| DateTime::parse_from_rfc3339(text).ok().map(SystemTime::from);
    if record.starts_with(b"{") {
        #[derive(Deserialize)]
        struct Json<'a> {
            log: String,
            stream: Stream,
            time: &'a str,
            base64: Option<&'a str>,
        }
        let json: Json<'_> = serde_json::from_slice(record).ok()?;
        let output = match json.base64 {
            Some(exact) => BASE64_STANDARD.decode(exact).ok()?,
            None => json.log.into_bytes(),
        };
        return Some(Record { stream: json.stream, time: time(json.time)?, output: output.into() });
    }
    let mut fields = record.splitn(4, |&byte| byte == b' ');
    let time = time(str::from_utf8(fields.next()?).ok()?)?;
    let name = fields.next()?;
    let stream = Stream::BOTH.into_iter().find(|stream| stream.name().as_bytes() == name)?;
    let output = match (fields.next()?, fields.next()?) {
        (b"F", line) => line,
        (b"P", part) => part.strip_suffix(b"\n")?,
        _ => return None,
    };
    Some(Record { stream, time, output: output.into() })
}
