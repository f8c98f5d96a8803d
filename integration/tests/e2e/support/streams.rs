//! The container manager's end of a stream, and test data to send through it.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;

use anyhow::{Context, Result};
use berth_integration::{TestEnv, default_timeout};
use rustix::event::{PollFd, PollFlags, poll};

/// Makes a FIFO in the sandbox, and returns its path there.
pub fn fifo(env: &TestEnv, name: &str) -> Result<String> {
    let path = format!("/run/tmp/{name}");
    rustix::fs::mkfifoat(rustix::fs::CWD, env.path(&path), 0o700.into())?;
    Ok(path)
}

/// A FIFO's read end. A read blocks for at most the default timeout.
pub struct Reader(pub File);

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.0.read(buffer) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                result => return result,
            }
            let limit = default_timeout().try_into().ok();
            if poll(&mut [PollFd::new(&self.0, PollFlags::IN)], limit.as_ref())? == 0 {
                return Err(io::ErrorKind::TimedOut.into());
            }
        }
    }
}

/// Opens one without waiting for a writer.
pub fn reader(env: &TestEnv, path: &str) -> Result<Reader> {
    Ok(Reader(File::options().read(true).custom_flags(libc::O_NONBLOCK).open(env.path(path))?))
}

/// The output of `seq 1 last`.
pub fn numbers(last: u32) -> String {
    (1..=last).map(|number| format!("{number}\n")).collect()
}

/// Splits `text` at the markers of dropped output. Returns the parts, and the number of bytes that
/// the markers report.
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
pub fn random_bytes(count: usize) -> Vec<u8> {
    let mut bytes = vec![0; count];
    super::seeded_rng().fill(&mut bytes);
    bytes
}
