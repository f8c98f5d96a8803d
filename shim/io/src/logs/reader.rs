//! Reading a container's output back from berth's own files, across rotations.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::SystemTime;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use super::directory;
use super::formats::decode;
use super::rotation::FileNames;
use super::stream::Stream;

/// Several times the size of the largest record. A longer raw line is returned in fragments.
const MAX_FRAGMENT_BYTES: u64 = 1 << 20;

/// A line of output, or a part of one.
#[non_exhaustive]
pub struct Fragment<'a> {
    /// The stream that it was written to.
    pub stream: Stream,
    /// When its line began. `None` for the raw format.
    pub time: Option<SystemTime>,
    /// The bytes, which end in a newline if they end a line.
    pub output: &'a [u8],
    /// Whether it is the first fragment of its line.
    pub starts_line: bool,
}

/// Which lines to skip at the beginning.
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct ReadOptions {
    /// Skip lines that began before this time.
    pub since: Option<SystemTime>,
    /// Skip all but this many lines. With the raw format, the count applies to each stream.
    pub tail: Option<usize>,
}

impl ReadOptions {
    /// With both `None`, everything is read.
    pub fn new(since: Option<SystemTime>, tail: Option<usize>) -> Self {
        Self { since, tail }
    }
}

/// Reads one container's log files in order, and can follow them as they grow and rotate.
pub struct LogReader {
    dir: OwnedFd,
    cursors: Vec<Cursor>,
    since: Option<SystemTime>,
}

/// A position in a sequence of rotated files.
#[derive(Clone, Copy, Default)]
struct Position {
    number: u64,
    offset: u64,
    /// For each stream, the line that has begun and not yet ended.
    lines: [Option<Line>; 2],
}

#[derive(Clone, Copy)]
struct Line {
    time: Option<SystemTime>,
    is_wanted: bool,
}

struct Cursor {
    names: FileNames,
    /// The stream, if the files are raw. Records name their own.
    raw: Option<Stream>,
    at: Position,
    /// Whether any file has been read. Until then, a missing file is not a loss.
    has_begun: bool,
    file: Option<BufReader<File>>,
}

impl LogReader {
    /// Opens a container's log directory, whatever the format of its files.
    pub fn open(path: &Path, options: ReadOptions) -> io::Result<Self> {
        let dir = directory::open(path)?;
        let raw = Stream::BOTH.map(|stream| Cursor::new(FileNames::raw(stream), Some(stream)));
        let mut cursors = Vec::from(raw);
        cursors.push(Cursor::new(FileNames::records(), None));
        // A container that restarted after a change of format has both raw files and records. The
        // older kind is read first.
        if cursors[2].last_written(dir.as_fd())? < cursors[0].last_written(dir.as_fd())? {
            cursors.rotate_right(1);
        }
        if let Some(count) = options.tail {
            cursors.iter_mut().try_for_each(|cursor| cursor.skip_to_tail(dir.as_fd(), count))?;
        }
        Ok(Self { dir, cursors, since: options.since })
    }

    /// Whether a shim still writes to the directory. To follow the output to its end, ask this
    /// before each [`read`](Self::read), and stop after the read that follows a `false`.
    pub fn has_writer(&self) -> io::Result<bool> {
        directory::is_locked(&self.dir)
    }

    /// Whether every fragment will have a time.
    pub fn has_timestamps(&self) -> io::Result<bool> {
        Ok(FileNames::raw(Stream::Stdout).numbers(self.dir.as_fd())?.next().is_none())
    }

    /// Calls `take` with each fragment that has been written since the last call.
    pub fn read(&mut self, mut take: impl FnMut(Fragment<'_>) -> io::Result<()>) -> io::Result<()> {
        let since = self.since;
        self.cursors.iter_mut().try_for_each(|cursor| {
            cursor.read(self.dir.as_fd(), true, |fragment, _| match fragment.time.zip(since) {
                Some((time, since)) if time < since => Ok(()),
                _ => take(fragment),
            })
        })
    }
}

impl Cursor {
    fn new(names: FileNames, raw: Option<Stream>) -> Self {
        Self { names, raw, at: Position::default(), has_begun: false, file: None }
    }

    fn last_written(&self, dir: BorrowedFd<'_>) -> io::Result<Option<SystemTime>> {
        let last = self.names.last(dir)?.and_then(|number| self.open(dir, number).ok());
        last.map(|file| file.metadata()?.modified()).transpose()
    }

    /// Moves to the last `count` lines, counted in the order in which they begin.
    fn skip_to_tail(&mut self, dir: BorrowedFd<'_>, count: usize) -> io::Result<()> {
        let mut starts = VecDeque::new();
        self.read(dir, false, |fragment, before| {
            starts.extend(fragment.starts_line.then_some(before));
            if starts.len() > count {
                starts.pop_front();
            }
            Ok(())
        })?;
        self.at = starts.pop_front().unwrap_or(self.at);
        self.at.lines.iter_mut().flatten().for_each(|line| line.is_wanted = false);
        self.file = None;
        Ok(())
    }

    /// `take` also gets the position before each fragment. `warns` enables warnings about missing
    /// files and damaged records.
    fn read(
        &mut self,
        dir: BorrowedFd<'_>,
        warns: bool,
        mut take: impl FnMut(Fragment<'_>, Position) -> io::Result<()>,
    ) -> io::Result<()> {
        loop {
            // Checked before reading: once a later file exists, this one is complete.
            let later = self.names.next(dir, self.at.number)?;
            let file = match self.file.take() {
                Some(file) => Some(file),
                None => match self.open(dir, self.at.number) {
                    Err(Errno::NOENT) => None,
                    file => Some(BufReader::with_capacity(64 << 10, file?)),
                },
            };
            let is_missed = file.is_none() || later.is_some_and(|it| it > self.at.number + 1);
            if let Some(mut file) = file {
                self.read_file(&mut file, later.is_some(), warns, &mut take)?;
                (self.file, self.has_begun) = (Some(file), true);
            }
            let Some(number) = later else { return Ok(()) };
            if is_missed && self.has_begun && warns {
                log::warn!("some files were rotated away before they could be read");
            }
            (self.at.number, self.at.offset, self.file) = (number, 0, None);
        }
    }

    fn read_file(
        &mut self,
        file: &mut BufReader<File>,
        is_complete: bool,
        warns: bool,
        take: &mut impl FnMut(Fragment<'_>, Position) -> io::Result<()>,
    ) -> io::Result<()> {
        file.seek(SeekFrom::Start(self.at.offset))?;
        let mut bytes = Vec::new();
        loop {
            bytes.clear();
            let count = file.take(MAX_FRAGMENT_BYTES).read_until(b'\n', &mut bytes)? as u64;
            let is_truncated = self.raw.is_none() && !bytes.ends_with(b"\n");
            // The writer may not have finished the last record yet.
            if count == 0 || (is_truncated && !is_complete && count < MAX_FRAGMENT_BYTES) {
                return Ok(());
            }
            let before = self.at;
            self.at.offset += count;
            let (stream, time, output) = match (self.raw, is_truncated) {
                (Some(stream), _) => (stream, None, bytes[..].into()),
                (None, _) => match decode(&bytes).filter(|_| !is_truncated) {
                    Some(record) => (record.stream, Some(record.time), record.output),
                    None if warns => {
                        let name = self.names.name(before.number);
                        log::warn!("{name} has an invalid record at byte {}", before.offset);
                        continue;
                    }
                    None => continue,
                },
            };
            let begun = before.lines[stream as usize];
            let line = begun.unwrap_or(Line { time, is_wanted: true });
            self.at.lines[stream as usize] = Some(line).filter(|_| !output.ends_with(b"\n"));
            if line.is_wanted {
                let starts_line = begun.is_none();
                take(Fragment { stream, time: line.time, output: &output, starts_line }, before)?;
            }
        }
    }

    fn open(&self, dir: BorrowedFd<'_>, number: u64) -> Result<File, Errno> {
        let flags = OFlags::RDONLY | OFlags::CLOEXEC;
        rustix::fs::openat(dir, self.names.name(number), flags, Mode::empty()).map(File::from)
    }
}
