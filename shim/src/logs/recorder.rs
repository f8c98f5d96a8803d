//! Writing one container's output to one folder.

use std::io;
use std::io::ErrorKind::{QuotaExceeded, StorageFull};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::Context;
use berth_config::{LogFormat, Logs};

use super::record::{Encoder, next_piece};
use super::series::{Naming, Series};
use super::{Stream, nomad, store};

/// Records are written once they come to this. Empty lines grow fortyfold as records.
const BATCH_BYTES: usize = 64 << 10;

pub struct Recorder {
    place: Place,
    /// `None` until the disk has had room for it.
    dir: Option<OwnedFd>,
    format: LogFormat,
    /// One for each stream if the format is raw.
    series: Vec<Series>,
}

enum Place {
    Own(PathBuf),
    Nomads(nomad::Task),
}

impl Recorder {
    pub(super) fn own(logs: &Logs, namespace: &str, id: &str) -> anyhow::Result<Self> {
        let namings = match logs.format {
            LogFormat::Raw => Stream::BOTH.map(Naming::raw).into(),
            LogFormat::Cri | LogFormat::Json => vec![Naming::framed()],
        };
        let series = namings.into_iter().map(|naming| Series::new(naming, 0o640, logs)).collect();
        Self::open(Place::Own(store::path(&logs.dir, namespace, id)?), logs.format, series)
    }

    pub(super) fn nomads(logs: &Logs, task: nomad::Task) -> anyhow::Result<Self> {
        let series =
            Stream::BOTH.map(|it| Series::new(Naming::nomads(&task.name, it), 0o644, logs));
        Self::open(Place::Nomads(task), LogFormat::Raw, series.into())
    }

    fn open(place: Place, format: LogFormat, series: Vec<Series>) -> anyhow::Result<Self> {
        let mut recorder = Self { place, dir: None, format, series };
        let opened = recorder.place.open().and_then(|dir| {
            let (dir, whole_lines) = (&*recorder.dir.insert(dir), format != LogFormat::Raw);
            recorder
                .series
                .iter_mut()
                .try_for_each(|it| it.current(dir.as_fd(), whole_lines).map(drop))
        });
        match opened {
            // What happens on a full disk is the container's choice.
            Err(error) if matches!(error.kind(), StorageFull | QuotaExceeded) => {}
            opened => {
                opened.with_context(|| format!("open the log folder {:?}", recorder.path()))?
            }
        }
        Ok(recorder)
    }

    /// The folder, for messages.
    pub fn path(&self) -> PathBuf {
        self.place.path()
    }

    /// Writes `output`, and advances it past what has been written, also on failure. What is left
    /// after a success is an unfinished line, unless that was to be flushed.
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
        let at = if self.format == LogFormat::Raw { stream as usize } else { 0 };
        let dir = self.dir.take().map_or_else(|| self.place.open(), Ok)?;
        let (series, dir) = (&mut self.series[at], OwnedFd::as_fd(self.dir.insert(dir)));
        series.forget_if_removed();
        if self.format == LogFormat::Raw {
            return write_raw(series, dir, output, flush);
        }
        write_framed(
            series,
            dir,
            &Encoder::new(self.format, stream, SystemTime::now()),
            output,
            flush,
        )
    }
}

impl Place {
    fn open(&self) -> io::Result<OwnedFd> {
        match self {
            Self::Own(path) => store::occupy(path),
            Self::Nomads(task) => task.open_folder(),
        }
    }

    fn path(&self) -> PathBuf {
        match self {
            Self::Own(path) => path.clone(),
            Self::Nomads(task) => task.folder(),
        }
    }
}

fn is_removed(dir: &OwnedFd) -> bool {
    rustix::fs::fstat(dir).is_ok_and(|stat| stat.st_nlink == 0)
}

fn write_framed(
    series: &mut Series,
    dir: BorrowedFd<'_>,
    encoder: &Encoder,
    output: &mut &[u8],
    flush: bool,
) -> io::Result<()> {
    let mut batch = Vec::with_capacity(BATCH_BYTES.min(output.len() * 2 + 128));
    while next_piece(output, flush).is_some() {
        let (current, room) = series.current(dir, true)?;
        let (mut rest, mut is_full) = (*output, false);
        batch.clear();
        while let Some(piece) = next_piece(rest, flush).filter(|_| batch.len() < BATCH_BYTES) {
            let before = batch.len();
            encoder.encode(piece, &mut batch);
            // A record that is larger than a file gets one to itself.
            is_full = batch.len() > room && (before > 0 || current.size > 0);
            if is_full {
                batch.truncate(before);
                break;
            }
            rest = &rest[piece.len()..];
        }
        current.append_whole(&batch)?;
        *output = rest;
        if is_full {
            series.rotate(dir)?;
        }
    }
    Ok(())
}

/// Rotates between lines where it can. What is flushed is not cut short by a failure.
fn write_raw(
    series: &mut Series,
    dir: BorrowedFd<'_>,
    output: &mut &[u8],
    flush: bool,
) -> io::Result<()> {
    while !output.is_empty() {
        let (current, room) = series.current(dir, false)?;
        let fitting = match output.get(..room).filter(|_| output.len() > room) {
            None => output.len(),
            Some(head) => match memchr::memrchr(b'\n', head) {
                Some(at) => at + 1,
                None if current.ends_line && current.size > 0 => 0,
                None => room,
            },
        };
        let written = match &output[..fitting] {
            [] => series.rotate(dir).map(|()| 0),
            bytes if flush => current.append_whole(bytes).map(|()| fitting),
            bytes => current.append(bytes),
        };
        *output = &output[written?..];
    }
    Ok(())
}
