//! The CRI log format: `TIME STREAM TAG CONTENT`, as containerd's `redirectLogs` writes it.
//!
//! The tag is `F` for a record that ends a line, and `P` for a partial one.

use std::time::SystemTime;

use super::record::{Record, format_time, parse_time};
use crate::logs::stream::Stream;

pub struct Encoder {
    /// The time and the stream.
    prefix: String,
}

impl Encoder {
    pub fn new(stream: Stream, time: SystemTime) -> Self {
        Self { prefix: format!("{} {} ", format_time(time), stream.name()) }
    }

    pub fn encode(&self, content: &[u8], batch: &mut Vec<u8>) {
        let is_full = content.ends_with(b"\n");
        batch.extend_from_slice(self.prefix.as_bytes());
        batch.extend_from_slice(if is_full { b"F " } else { b"P " });
        batch.extend_from_slice(content);
        batch.extend((!is_full).then_some(b'\n'));
    }
}

pub fn decode(record: &[u8]) -> Option<Record<'_>> {
    let mut fields = record.splitn(4, |&byte| byte == b' ');
    let time = parse_time(str::from_utf8(fields.next()?).ok()?)?;
    let name = fields.next()?;
    let stream = Stream::BOTH.into_iter().find(|stream| stream.name().as_bytes() == name)?;
    let output = match (fields.next()?, fields.next()?) {
        (b"F", line) => line,
        (b"P", part) => part.strip_suffix(b"\n")?,
        _ => return None,
    };
    Some(Record { stream, time, output: output.into() })
}
