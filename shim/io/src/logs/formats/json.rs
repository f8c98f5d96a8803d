//! The format of Docker's `json-file` driver: `{"log":CONTENT,"stream":STREAM,"time":TIME}`.
//!
//! JSON cannot hold invalid UTF-8. Such content is replaced lossily in `log`, and kept exactly in
//! an added `base64` field, which other readers ignore.

use std::borrow::Cow;
use std::time::SystemTime;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;

use super::record::{Record, format_time, parse_time};
use crate::logs::stream::Stream;

pub struct Encoder {
    /// The `stream` and `time` fields.
    fields: String,
}

impl Encoder {
    pub fn new(stream: Stream, time: SystemTime) -> Self {
        let (stream, time) = (stream.name(), format_time(time));
        Self { fields: format!(r#","stream":"{stream}","time":"{time}""#) }
    }

    pub fn encode(&self, content: &[u8], batch: &mut Vec<u8>) {
        let text =
            str::from_utf8(content).map_or_else(|_| String::from_utf8_lossy(content), Cow::from);
        batch.extend_from_slice(br#"{"log":"#);
        // Serializing a string into memory cannot fail.
        let _ = serde_json::to_writer(&mut *batch, &text);
        batch.extend_from_slice(self.fields.as_bytes());
        if let Cow::Owned(_) = text {
            batch.extend(format!(r#","base64":"{}""#, BASE64_STANDARD.encode(content)).bytes());
        }
        batch.extend_from_slice(b"}\n");
    }
}

#[derive(Deserialize)]
struct JsonRecord<'a> {
    log: String,
    stream: Stream,
    time: &'a str,
    base64: Option<&'a str>,
}

pub fn decode(record: &[u8]) -> Option<Record<'_>> {
    let json: JsonRecord<'_> = serde_json::from_slice(record).ok()?;
    let output = match json.base64 {
        Some(exact) => BASE64_STANDARD.decode(exact).ok()?,
        None => json.log.into_bytes(),
    };
    Some(Record { stream: json.stream, time: parse_time(json.time)?, output: output.into() })
}
