//! Numbered files of bounded size, of which the newest few are kept.
//!
//! No file is ever renamed, so a reader that follows one loses nothing. The folder may be writable
//! by the container: every name in it is distrusted.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::{FileExt, MetadataExt};

use berth_config::Logs;
use rustix::fs::{AtFlags, Dir, FallocateFlags, Mode, OFlags, openat};
use rustix::io::Errno;

use super::Stream;

/// A higher number was not written by a logger, and would leave none to count on with.
const MAX_NUMBER: u64 = 1 << 48;
/// How many names in a row may be taken by something else.
const ATTEMPTS: u64 = 100;

/// How the files of a series are named.
#[derive(Debug, Clone)]
pub struct Naming {
    prefix: String,
    digits: usize,
    suffix: &'static str,
}

impl Naming {
    pub fn framed() -> Self {
        Self { prefix: String::new(), digits: 8, suffix: ".log" }
    }

    pub fn raw(stream: Stream) -> Self {
        Self { prefix: format!("{}.", stream.name()), digits: 8, suffix: "" }
    }

    pub fn nomads(task: &str, stream: Stream) -> Self {
        Self { prefix: format!("{task}.{}.", stream.name()), digits: 1, suffix: "" }
    }

    pub fn name(&self, number: u64) -> String {
        format!("{}{number:0digits$}{}", self.prefix, self.suffix, digits = self.digits)
    }

    pub fn last(&self, dir: BorrowedFd<'_>) -> io::Result<Option<u64>> {
        Ok(self.numbers(dir)?.max())
    }

    /// The numbers that `dir` has, in no order.
    pub fn numbers(&self, dir: BorrowedFd<'_>) -> io::Result<impl Iterator<Item = u64>> {
        Ok(Dir::read_from(dir)?.map_while(Result::ok).filter_map(|entry| {
            let name = entry.file_name().to_str().ok()?;
            let number =
                name.strip_prefix(&self.prefix)?.strip_suffix(self.suffix)?.parse().ok()?;
            (number <= MAX_NUMBER && self.name(number) == name).then_some(number)
        }))
    }
}

pub struct Series {
    naming: Naming,
    mode: Mode,
    max_size: u64,
    max_files: u64,
    current: Option<Current>,
    /// No number is used twice, or a follower would take the new file for the old.
    next: u64,
}

/// The newest file.
pub struct Current {
    file: File,
    pub size: u64,
    /// Whether it is empty or ends in a newline.
    pub ends_line: bool,
    is_failing: bool,
}

impl Series {
    pub fn new(naming: Naming, mode: u32, logs: &Logs) -> Self {
        let (max_size, max_files) = (logs.max_size.0, logs.max_files.get().into());
        Self { naming, mode: Mode::from(mode), max_size, max_files, current: None, next: 0 }
    }

    /// The newest file and the room in it. An earlier run's is continued, unless it is to hold
    /// `whole_lines` and was cut off within one.
    pub fn current(
        &mut self,
        dir: BorrowedFd<'_>,
        whole_lines: bool,
    ) -> io::Result<(&mut Current, usize)> {
        let current = match self.current.take() {
            Some(current) => current,
            None => match self.naming.last(dir)?.filter(|&last| last >= self.next) {
                None => self.create(dir)?,
                Some(last) => {
                    self.next = last + 1;
                    match self.resume(dir, last) {
                        Ok(current) if current.ends_line || !whole_lines => current,
                        _ => self.create(dir)?,
                    }
                }
            },
        };
        let room = self.max_size.saturating_sub(current.size).try_into().unwrap_or(usize::MAX);
        Ok((self.current.insert(current), room))
    }

    pub fn rotate(&mut self, dir: BorrowedFd<'_>) -> io::Result<()> {
        self.current = Some(self.create(dir)?);
        Ok(())
    }

    /// Lets go of a file that someone has removed, to free its space.
    pub fn forget_if_removed(&mut self) {
        self.current.take_if(|current| current.file.metadata().is_ok_and(|it| it.nlink() == 0));
    }

    /// Opening a device or a FIFO has effects of its own, so what a name leads to is checked first.
    fn resume(&self, dir: BorrowedFd<'_>, number: u64) -> io::Result<Current> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let found = File::from(openat(dir, self.naming.name(number), flags, Mode::empty())?);
        let meta = found.metadata()?;
        if !meta.is_file() || meta.nlink() != 1 {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        // Without blocking, or a lease on the file would hold this up.
        let flags = OFlags::RDWR | OFlags::APPEND | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let same = format!("/proc/self/fd/{}", found.as_raw_fd());
        let (file, mut last) = (File::from(rustix::fs::open(same, flags, Mode::empty())?), *b"\n");
        file.read_at(&mut last, meta.len().saturating_sub(1))?;
        Ok(Current { file, size: meta.len(), ends_line: last == *b"\n", is_failing: false })
    }

    /// Makes the next file whose name is free, and removes the oldest.
    fn create(&mut self, dir: BorrowedFd<'_>) -> io::Result<Current> {
        let flags = OFlags::WRONLY | OFlags::APPEND | OFlags::CREATE | OFlags::EXCL;
        for number in self.next..self.next + ATTEMPTS {
            self.next = number;
            let file =
                match openat(dir, self.naming.name(number), flags | OFlags::CLOEXEC, self.mode) {
                    Err(Errno::EXIST) => continue,
                    file => File::from(file?),
                };
            self.next += 1;
            for old in self.naming.numbers(dir)?.filter(|old| old + self.max_files <= number) {
                // Only a directory of that name stays.
                let _ = rustix::fs::unlinkat(dir, self.naming.name(old), AtFlags::empty());
            }
            return Ok(Current { file, size: 0, ends_line: true, is_failing: false });
        }
        Err(io::ErrorKind::AlreadyExists.into())
    }
}

impl Current {
    /// Appends some of `bytes`, and returns how many.
    pub fn append(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.file.write(bytes)?;
        let last = bytes[..count].last().ok_or(io::ErrorKind::WriteZero)?;
        (self.size, self.ends_line) = (self.size + count as u64, *last == b'\n');
        Ok(count)
    }

    /// Appends all of `bytes` or none.
    pub fn append_whole(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        let before = (self.size, self.ends_line);
        if self.is_failing {
            // Taking back the last attempt may have failed too.
            if self.file.metadata()?.len() > self.size {
                self.file.set_len(self.size)?;
            }
            // Collectors start over when a file shrinks, so there should be no second time.
            let size = bytes.len() as u64;
            match rustix::fs::fallocate(&self.file, FallocateFlags::KEEP_SIZE, self.size, size) {
                Err(errno @ (Errno::NOSPC | Errno::DQUOT)) => return Err(errno.into()),
                _ => self.is_failing = false,
            }
        }
        while !bytes.is_empty() {
            match self.append(bytes) {
                Ok(count) => bytes = &bytes[count..],
                Err(error) => {
                    if self.size != before.0 {
                        let _ = self.file.set_len(before.0);
                    }
                    ((self.size, self.ends_line), self.is_failing) = (before, true);
                    return Err(error);
                }
            }
        }
        Ok(())
    }
}
