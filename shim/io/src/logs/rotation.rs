//! Log rotation: numbered files of bounded size, of which the newest few are kept.
//!
//! No file is ever renamed, so a reader that follows one loses nothing. The container may be able
//! to write to the directory, so no entry in it is trusted.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::{FileExt, MetadataExt};

use berth_config::settings::Logs;
use rustix::fs::{AtFlags, Dir, FallocateFlags, Mode, OFlags, openat, statat};
use rustix::io::Errno;

use super::stream::Stream;

/// Higher numbers are ignored. No log writer produces them, and counting on from one could
/// overflow.
const MAX_NUMBER: u64 = 1 << 48;
/// How many consecutive names may already exist before creating a file fails.
const ATTEMPTS: u64 = 100;

#[cfg(test)]
thread_local!(pub static LISTINGS: std::cell::Cell<u32> = const { std::cell::Cell::new(0) });

/// The pattern for the names of one sequence of rotated files.
#[derive(Debug, Clone)]
pub struct FileNames {
    prefix: String,
    digits: usize,
    suffix: &'static str,
}

impl FileNames {
    pub fn records() -> Self {
        Self { prefix: String::new(), digits: 8, suffix: ".log" }
    }

    pub fn raw(stream: Stream) -> Self {
        Self { prefix: format!("{}.", stream.name()), digits: 8, suffix: "" }
    }

    pub fn nomad(task: &str, stream: Stream) -> Self {
        Self { prefix: format!("{task}.{}.", stream.name()), digits: 1, suffix: "" }
    }

    pub fn name(&self, number: u64) -> String {
        format!("{}{number:0digits$}{}", self.prefix, self.suffix, digits = self.digits)
    }

    pub fn last(&self, dir: BorrowedFd<'_>) -> io::Result<Option<u64>> {
        Ok(self.numbers(dir)?.max())
    }

    /// The lowest number above `number` that a file has. It takes a listing only at a gap.
    pub fn next(&self, dir: BorrowedFd<'_>, number: u64) -> io::Result<Option<u64>> {
        if number < MAX_NUMBER && statat(dir, self.name(number + 1), AtFlags::empty()).is_ok() {
            return Ok(Some(number + 1));
        }
        Ok(self.numbers(dir)?.filter(|&later| later > number).min())
    }

    /// The numbers of the matching files in `dir`, unsorted.
    pub fn numbers(&self, dir: BorrowedFd<'_>) -> io::Result<impl Iterator<Item = u64>> {
        #[cfg(test)]
        LISTINGS.set(LISTINGS.get() + 1);
        Ok(Dir::read_from(dir)?.map_while(Result::ok).filter_map(|entry| {
            let name = entry.file_name().to_str().ok()?;
            let number =
                name.strip_prefix(&self.prefix)?.strip_suffix(self.suffix)?.parse().ok()?;
            (number <= MAX_NUMBER && self.name(number) == name).then_some(number)
        }))
    }
}

/// One sequence of rotated files.
pub struct RotatingFiles {
    names: FileNames,
    mode: Mode,
    max_size: u64,
    max_files: u64,
    current: Option<ActiveFile>,
    /// The next file's number. None is reused, or a follower would mistake the new file for the
    /// old.
    next: u64,
    /// No file has a lower number, as far as is known. `None` until the directory has been listed.
    oldest: Option<u64>,
}

/// The newest file, which is being appended to.
pub struct ActiveFile {
    file: File,
    pub size: u64,
    /// Whether it is empty or ends in a newline.
    pub ends_line: bool,
    is_failing: bool,
}

impl RotatingFiles {
    pub fn new(names: FileNames, mode: u32, logs: &Logs) -> Self {
        let (max_size, max_files) = (logs.max_size.0, logs.max_files.get().into());
        let mode = Mode::from(mode);
        Self { names, mode, max_size, max_files, current: None, next: 0, oldest: None }
    }

    /// The newest file and the space left in it. A file from an earlier run is continued, unless
    /// `whole_lines` is set and the file ends in the middle of a line.
    pub fn current(
        &mut self,
        dir: BorrowedFd<'_>,
        whole_lines: bool,
    ) -> io::Result<(&mut ActiveFile, usize)> {
        let current = match self.current.take() {
            Some(current) => current,
            None => match self.names.last(dir)?.filter(|&last| last >= self.next) {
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

    /// Closes the active file if it has been unlinked, to free its space.
    pub fn close_if_unlinked(&mut self) {
        self.current.take_if(|current| current.file.metadata().is_ok_and(|it| it.nlink() == 0));
    }

    /// Reopens an existing file. Opening a device or a FIFO has side effects, so the type is first
    /// checked through an O_PATH descriptor.
    fn resume(&self, dir: BorrowedFd<'_>, number: u64) -> io::Result<ActiveFile> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let found = File::from(openat(dir, self.names.name(number), flags, Mode::empty())?);
        let meta = found.metadata()?;
        if !meta.is_file() || meta.nlink() != 1 {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        // O_NONBLOCK, or a file lease (F_SETLEASE in fcntl(2)) could block the open.
        let flags = OFlags::RDWR | OFlags::APPEND | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let same = format!("/proc/self/fd/{}", found.as_raw_fd());
        let (file, mut last) = (File::from(rustix::fs::open(same, flags, Mode::empty())?), *b"\n");
        file.read_at(&mut last, meta.len().saturating_sub(1))?;
        Ok(ActiveFile { file, size: meta.len(), ends_line: last == *b"\n", is_failing: false })
    }

    /// Creates the file with the next free number, and removes the oldest files.
    fn create(&mut self, dir: BorrowedFd<'_>) -> io::Result<ActiveFile> {
        let flags = OFlags::WRONLY | OFlags::APPEND | OFlags::CREATE | OFlags::EXCL;
        for number in self.next..self.next + ATTEMPTS {
            self.next = number;
            let file =
                match openat(dir, self.names.name(number), flags | OFlags::CLOEXEC, self.mode) {
                    Err(Errno::EXIST) => continue,
                    file => File::from(file?),
                };
            self.next += 1;
            self.remove_below(dir, self.next.saturating_sub(self.max_files))?;
            return Ok(ActiveFile { file, size: 0, ends_line: true, is_failing: false });
        }
        Err(io::ErrorKind::AlreadyExists.into())
    }

    /// Removes the files whose numbers are below `kept`. A listing takes as long as there are files,
    /// so there is one only at first, and after the numbers have jumped.
    fn remove_below(&mut self, dir: BorrowedFd<'_>, kept: u64) -> io::Result<()> {
        // Failure is ignored: the entry may be a directory, which stays.
        let remove = |old| _ = rustix::fs::unlinkat(dir, self.names.name(old), AtFlags::empty());
        match self.oldest.filter(|&oldest| kept <= oldest + ATTEMPTS) {
            Some(oldest) => (oldest..kept).for_each(remove),
            None => self.names.numbers(dir)?.filter(|&old| old < kept).for_each(remove),
        }
        self.oldest = Some(kept);
        Ok(())
    }
}

impl ActiveFile {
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
            // Truncating after the last failed write may have failed too.
            if self.file.metadata()?.len() > self.size {
                self.file.set_len(self.size)?;
            }
            // Log collectors reread a file that shrinks. Reserve the space first, so that a full
            // disk does not cause a second truncation.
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
