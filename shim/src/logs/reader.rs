//! Reading a container's output back from berth's own files, across rotations.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::SystemTime;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use super::Stream;
use super::record::decode;
use super::series::Naming;

/// Several times the largest record. A raw line is given out in pieces of this size.
const MAX_PIECE_BYTES: u64 = 1 << 20;

/// A line of output, or a part of one.
pub struct Piece<'a> {
    pub stream: Stream,
    /// When its line began. Raw files do not say.
    pub time: Option<SystemTime>,
    pub output: &'a [u8],
    pub starts_line: bool,
}

/// Which lines to leave out at the beginning.
#[derive(Debug, Clone, Copy, Default)]
pub struct Start {
    /// Those before this.
    pub since: Option<SystemTime>,
    /// All but this many; of each stream, if the files are raw.
    pub tail: Option<usize>,
}

pub struct Reader {
    dir: OwnedFd,
    cursors: Vec<Cursor>,
    since: Option<SystemTime>,
}

/// A place in a series.
#[derive(Clone, Copy, Default)]
struct Position {
    number: u64,
    offset: u64,
    /// For each stream, the line that it is in the middle of.
    lines: [Option<Line>; 2],
}

#[derive(Clone, Copy)]
struct Line {
    time: Option<SystemTime>,
    is_wanted: bool,
}

struct Cursor {
    naming: Naming,
    /// The stream of a raw series.
    raw: Option<Stream>,
    at: Position,
    /// Whether `at` is where the reader has got to, rather than before the oldest file.
    has_begun: bool,
    file: Option<BufReader<File>>,
}

impl Reader {
    pub fn new(dir: OwnedFd, start: Start) -> io::Result<Self> {
        let raw = Stream::BOTH.map(|stream| Cursor::new(Naming::raw(stream), Some(stream)));
        let mut cursors = Vec::from(raw);
        cursors.push(Cursor::new(Naming::framed(), None));
        // A container that was started again after a change of format has both kinds.
        if cursors[2].last_written(dir.as_fd())? < cursors[0].last_written(dir.as_fd())? {
            cursors.rotate_right(1);
        }
        if let Some(count) = start.tail {
            cursors.iter_mut().try_for_each(|cursor| cursor.skip_to_tail(dir.as_fd(), count))?;
        }
        Ok(Self { dir, cursors, since: start.since })
    }

    pub fn dir(&self) -> BorrowedFd<'_> {
        self.dir.as_fd()
    }

    /// Whether every piece will have a time.
    pub fn has_times(&self) -> io::Result<bool> {
        Ok(Naming::raw(Stream::Stdout).numbers(self.dir())?.next().is_none())
    }

    /// Gives `take` what has been written since the last call.
    pub fn read(&mut self, mut take: impl FnMut(Piece<'_>) -> io::Result<()>) -> io::Result<()> {
        let since = self.since;
        self.cursors.iter_mut().try_for_each(|cursor| {
            cursor.read(self.dir.as_fd(), true, |piece, _| match piece.time.zip(since) {
                Some((time, since)) if time < since => Ok(()),
                _ => take(piece),
            })
        })
    }
}

impl Cursor {
    fn new(naming: Naming, raw: Option<Stream>) -> Self {
        Self { naming, raw, at: Position::default(), has_begun: false, file: None }
    }

    fn last_written(&self, dir: BorrowedFd<'_>) -> io::Result<Option<SystemTime>> {
        let last = self.naming.last(dir)?.and_then(|number| self.open(dir, number).ok());
        last.map(|file| file.metadata()?.modified()).transpose()
    }

    /// Lines count in the order in which they begin.
    fn skip_to_tail(&mut self, dir: BorrowedFd<'_>, count: usize) -> io::Result<()> {
        let mut starts = VecDeque::new();
        self.read(dir, false, |piece, before| {
            starts.extend(piece.starts_line.then_some(before));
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

    /// `take` also gets the position before each piece.
    fn read(
        &mut self,
        dir: BorrowedFd<'_>,
        complains: bool,
        mut take: impl FnMut(Piece<'_>, Position) -> io::Result<()>,
    ) -> io::Result<()> {
        loop {
            // Looked for first: once there is a later file, this one is complete.
            let later = self.naming.numbers(dir)?.filter(|&number| number > self.at.number).min();
            let file = match self.file.take() {
                Some(file) => Some(file),
                None => match self.open(dir, self.at.number) {
                    Err(Errno::NOENT) => None,
                    file => Some(BufReader::with_capacity(64 << 10, file?)),
                },
            };
            let is_missed = file.is_none() || later.is_some_and(|it| it > self.at.number + 1);
            if let Some(mut file) = file {
                self.read_file(&mut file, later.is_some(), complains, &mut take)?;
                (self.file, self.has_begun) = (Some(file), true);
            }
            let Some(number) = later else { return Ok(()) };
            if is_missed && self.has_begun && complains {
                log::warn!("some files were rotated away before they could be read");
            }
            (self.at.number, self.at.offset, self.file) = (number, 0, None);
        }
    }

    fn read_file(
        &mut self,
        file: &mut BufReader<File>,
        is_complete: bool,
        complains: bool,
        take: &mut impl FnMut(Piece<'_>, Position) -> io::Result<()>,
    ) -> io::Result<()> {
        file.seek(SeekFrom::Start(self.at.offset))?;
        let mut bytes = Vec::new();
        loop {
            bytes.clear();
            let count = file.take(MAX_PIECE_BYTES).read_until(b'\n', &mut bytes)? as u64;
            let is_torn = self.raw.is_none() && !bytes.ends_with(b"\n");
            // The rest of a record may still be on its way.
            if count == 0 || (is_torn && !is_complete && count < MAX_PIECE_BYTES) {
                return Ok(());
            }
            let before = self.at;
            self.at.offset += count;
            let (stream, time, output) = match (self.raw, is_torn) {
                (Some(stream), _) => (stream, None, bytes[..].into()),
                (None, _) => match decode(&bytes).filter(|_| !is_torn) {
                    Some(record) => (record.stream, Some(record.time), record.output),
                    None if complains => {
                        let name = self.naming.name(before.number);
                        log::warn!("{name} has no record at byte {}", before.offset);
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
                take(Piece { stream, time: line.time, output: &output, starts_line }, before)?;
            }
        }
    }

    fn open(&self, dir: BorrowedFd<'_>, number: u64) -> Result<File, Errno> {
        let flags = OFlags::RDONLY | OFlags::CLOEXEC;
        rustix::fs::openat(dir, self.naming.name(number), flags, Mode::empty()).map(File::from)
    }
}
