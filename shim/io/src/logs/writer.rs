//! Writing one container's output to one log directory.

use std::io;
use std::io::ErrorKind::{QuotaExceeded, StorageFull};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::time::SystemTime;

use berth_config::settings::{LogFormat, Logs};

use super::formats::record::next_content;
use super::formats::{Encoder, has_records, raw};
use super::rotation::{FileNames, RotatingFiles};
use super::stream::Stream;
use super::{directory, nomad};
use crate::error::{Context, Result};

/// A batch of records is written once it reaches this size. The bound matters because an empty line
/// grows fortyfold when it is encoded.
const BATCH_BYTES: usize = 64 << 10;

/// Appends both streams of a container to the files in one directory.
pub struct LogWriter {
    location: Location,
    /// `None` until the directory could be opened, which fails on a full disk.
    dir: Option<OwnedFd>,
    format: LogFormat,
    /// One sequence for both streams, or one for each if the format is raw.
    files: Vec<RotatingFiles>,
}

enum Location {
    Own(PathBuf),
    Nomad(nomad::Task),
}

impl LogWriter {
    pub(super) fn own(logs: &Logs, namespace: &str, id: &str) -> Result<Self> {
        let file_names = match has_records(logs.format) {
            false => Stream::BOTH.map(FileNames::raw).into(),
            true => vec![FileNames::records()],
        };
        let files =
            file_names.into_iter().map(|names| RotatingFiles::new(names, 0o640, logs)).collect();
        Self::open(Location::Own(directory::path(&logs.dir, namespace, id)?), logs.format, files)
    }

    pub(super) fn nomad(logs: &Logs, task: nomad::Task) -> Result<Self> {
        let files = Stream::BOTH
            .map(|it| RotatingFiles::new(FileNames::nomad(&task.name, it), 0o644, logs));
        Self::open(Location::Nomad(task), LogFormat::Raw, files.into())
    }

    fn open(location: Location, format: LogFormat, files: Vec<RotatingFiles>) -> Result<Self> {
        let mut writer = Self { location, dir: None, format, files };
        let opened = writer.location.open().and_then(|dir| {
            let (dir, whole_lines) = (&*writer.dir.insert(dir), has_records(format));
            writer
                .files
                .iter_mut()
                .try_for_each(|it| it.current(dir.as_fd(), whole_lines).map(drop))
        });
        match opened {
            // A full disk does not fail the create: `logs.when_full` applies when output comes.
            Err(error) if matches!(error.kind(), StorageFull | QuotaExceeded) => {}
            opened => {
                opened.with_context(|| format!("open the log directory {:?}", writer.path()))?
            }
        }
        Ok(writer)
    }

    /// The directory, for messages.
    pub fn path(&self) -> PathBuf {
        self.location.path()
    }

    /// Writes `output` and advances it past what was written, also on failure. After a success, at
    /// most an unfinished line is left, and nothing if `flush` is set.
    pub fn write(&mut self, stream: Stream, output: &mut &[u8], flush: bool) -> io::Result<()> {
        match self.attempt(stream, output, flush) {
            Err(_) if self.dir.as_ref().is_some_and(is_removed) => {
                self.dir = None;
                self.attempt(stream, output, flush)
            }
            written => written,
        }
    }

    fn attempt(&mut self, stream: Stream, output: &mut &[u8], flush: bool) -> io::Result<()> {
        let at = if has_records(self.format) { 0 } else { stream as usize };
        let dir = self.dir.take().map_or_else(|| self.location.open(), Ok)?;
        let (files, dir) = (&mut self.files[at], OwnedFd::as_fd(self.dir.insert(dir)));
        files.close_if_unlinked();
        match Encoder::new(self.format, stream, SystemTime::now) {
            Some(encoder) => write_records(files, dir, &encoder, output, flush),
            None => raw::write(files, dir, output, flush),
        }
    }
}

impl Location {
    fn open(&self) -> io::Result<OwnedFd> {
        match self {
            Self::Own(path) => directory::create_and_lock(path),
            Self::Nomad(task) => task.open_log_dir(),
        }
    }

    fn path(&self) -> PathBuf {
        match self {
            Self::Own(path) => path.clone(),
            Self::Nomad(task) => task.log_dir(),
        }
    }
}

fn is_removed(dir: &OwnedFd) -> bool {
    rustix::fs::fstat(dir).is_ok_and(|stat| stat.st_nlink == 0)
}

fn write_records(
    files: &mut RotatingFiles,
    dir: BorrowedFd<'_>,
    encoder: &Encoder,
    output: &mut &[u8],
    flush: bool,
) -> io::Result<()> {
    let mut batch = Vec::with_capacity(BATCH_BYTES.min(output.len() * 2 + 128));
    while next_content(output, flush).is_some() {
        let (current, room) = files.current(dir, true)?;
        let (mut rest, mut is_full) = (*output, false);
        batch.clear();
        while let Some(content) = next_content(rest, flush).filter(|_| batch.len() < BATCH_BYTES) {
            let before = batch.len();
            encoder.encode(content, &mut batch);
            // A record that exceeds `logs.max_size` gets a file to itself.
            is_full = batch.len() > room && (before > 0 || current.size > 0);
            if is_full {
                batch.truncate(before);
                break;
            }
            rest = &rest[content.len()..];
        }
        current.append_whole(&batch)?;
        *output = rest;
        if is_full {
            files.rotate(dir)?;
        }
    }
    Ok(())
}
