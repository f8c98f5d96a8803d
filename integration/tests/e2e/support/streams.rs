//! The engine's side of a stream, and what goes through it.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;

use anyhow::{Context, Result};
use berth_integration::{Bed, patience};
use rustix::event::{PollFd, PollFlags, poll};

/// Makes a FIFO in the box, and returns its path there.
pub fn fifo(bed: &Bed, name: &str) -> Result<String> {
    let path = format!("/run/tmp/{name}");
    rustix::fs::mkfifoat(rustix::fs::CWD, bed.path(&path), 0o700.into())?;
    Ok(path)
}

/// A FIFO's read end. Reads from it wait for as long as patience lasts.
pub struct Reader(pub File);

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.0.read(buffer) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                result => return result,
            }
            let limit = patience().try_into().ok();
            if poll(&mut [PollFd::new(&self.0, PollFlags::IN)], limit.as_ref())? == 0 {
                return Err(io::ErrorKind::TimedOut.into());
            }
        }
    }
}

/// Opens one without waiting for a writer.
pub fn reader(bed: &Bed, path: &str) -> Result<Reader> {
    Ok(Reader(File::options().read(true).custom_flags(libc::O_NONBLOCK).open(bed.path(path))?))
}

/// The output of `seq 1 last`.
pub fn numbers(last: u32) -> String {
    (1..=last).map(|number| format!("{number}\n")).collect()
}

/// Takes the marks of dropped output out of `text`, and returns the bytes that they count.
pub fn without_gaps(text: &str) -> Result<(Vec<&str>, usize)> {
    let mut parts = text.split("\n[berth: dropped ");
    let (mut kept, mut lost) = (Vec::from_iter(parts.next()), 0);
    for part in parts {
        let (count, rest) = part.split_once(" bytes of output]\n").context("a broken mark")?;
        lost += count.parse::<usize>()?;
        kept.push(rest);
    }
    Ok((kept, lost))
}

/// Random bytes.
pub fn noise(count: usize) -> Vec<u8> {
    let mut bytes = vec![0; count];
    super::seeded().fill(&mut bytes);
    bytes
}
