//! Delivering a stream to a file: one that the container manager named, or a log file.

use std::fs::File;
use std::io::{self, Write};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use berth_config::settings::WhenFull;
use tokio::time::Instant;

use super::dropped::{DroppedBytes, when_full_effect};
use super::warn_once::WarnOnce;
use crate::logs::{LogWriter, Stream};

/// How long an unfinished line is buffered before it is written as a partial record.
const FLUSH_AFTER: Duration = Duration::from_secs(1);

pub enum FileTarget {
    /// A file to which the bytes are appended unchanged.
    Plain(File),
    /// Log files, whose writer is shared with the container's other stream.
    Log(Arc<Mutex<LogWriter>>, Stream),
}

/// Its writes block, and so can closing it.
pub struct FileSink {
    target: FileTarget,
    when_full: WhenFull,
    /// An unfinished line, or the bytes left over from a failed write.
    unwritten: Vec<u8>,
    dropped: DroppedBytes,
    warning: WarnOnce,
    /// When the pending output must be flushed.
    flush_at: Option<Instant>,
}

impl FileSink {
    pub fn new(target: FileTarget, name: String, when_full: WhenFull) -> Self {
        let (dropped, warning) = (DroppedBytes::new(name), WarnOnce::default());
        Self { target, when_full, unwritten: Vec::new(), dropped, warning, flush_at: None }
    }

    /// When the sink must be flushed. `None` if nothing is pending.
    pub fn flush_at(&self) -> Option<Instant> {
        self.flush_at
    }

    pub fn backlog(&self) -> u64 {
        self.unwritten.len() as u64
    }

    pub fn dropped(&self) -> u64 {
        self.dropped.total()
    }

    pub fn push(&mut self, output: &[u8]) {
        self.unwritten.extend_from_slice(output);
    }

    /// Writes or drops the buffered output. An unfinished line stays buffered unless `flush` is
    /// set. Returns false if a write failed and must be retried.
    pub fn write(&mut self, flush: bool) -> bool {
        if !self.has_pending() {
            return true;
        }
        let (before, written) = (self.backlog(), self.try_write(flush));
        let (effect, name) = (when_full_effect(self.when_full), &self.dropped.name);
        let is_written =
            self.warning.check(written, || format!("{effect} until {name} can be written"));
        if !is_written && self.when_full == WhenFull::Drop {
            self.dropped.add(std::mem::take(&mut self.unwritten).len());
        }
        // Appending to an unfinished line does not postpone its flush.
        let same_line = self.flush_at.filter(|_| !flush && self.backlog() == before);
        self.flush_at =
            self.has_pending().then(|| same_line.unwrap_or(Instant::now() + FLUSH_AFTER));
        is_written || self.when_full == WhenFull::Drop
    }

    /// Frees spare buffer capacity while the stream is idle.
    pub fn release_memory(&mut self) {
        self.unwritten.shrink_to_fit();
    }

    fn has_pending(&self) -> bool {
        self.backlog() > 0 || self.dropped.is_pending()
    }

    fn try_write(&mut self, flush: bool) -> io::Result<()> {
        if let Some(marker) = self.dropped.marker() {
            self.target.write(&mut &marker[..], true)?;
            self.dropped.clear_pending();
        }
        let mut rest = &self.unwritten[..];
        let written = self.target.write(&mut rest, flush);
        self.unwritten.drain(..self.unwritten.len() - rest.len());
        written
    }
}

impl FileTarget {
    /// Advances `output` past what has been written.
    fn write(&mut self, output: &mut &[u8], flush: bool) -> io::Result<()> {
        match self {
            Self::Log(writer, stream) => {
                writer.lock().unwrap_or_else(PoisonError::into_inner).write(*stream, output, flush)
            }
            Self::Plain(file) => {
                while !output.is_empty() {
                    match file.write(output)? {
                        0 => return Err(io::ErrorKind::WriteZero.into()),
                        count => *output = &output[count..],
                    }
                }
                Ok(())
            }
        }
    }
}
