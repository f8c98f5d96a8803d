//! Exclusive `fcntl` locks with a bounded wait.
//!
//! Such a lock belongs to the process: a fork does not inherit it, and it is freed when its holder
//! dies or closes any descriptor of the file. `F_SETLKW` has no timeout, so a waiter polls.

use std::fmt;
use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::io::Errno;
use rustix::process::{FlockType, fcntl_getlk};

use crate::files::{self, FileError};
use crate::proc_stat::ProcStat;

/// The shortest and the longest pause between two attempts.
const PAUSES: [Duration; 2] = [Duration::from_micros(100), Duration::from_millis(5)];
/// A stopped holder is not slow, so it gets no more time than this.
const STOPPED_TIMEOUT: Duration = Duration::from_secs(2);
/// While the lock changes hands, a wait lasts up to this many times its timeout.
const TIMEOUTS_IN_ALL: u32 = 6;

/// The process that holds a lock.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Holder {
    /// `None` if it is in another PID namespace.
    pub pid: Option<u32>,
    /// Its name in `/proc`.
    pub name: String,
    /// Whether a signal or a tracer has stopped it.
    pub is_stopped: bool,
}

/// Takes the lock, and holds it until the file is closed. Fails as
/// [`TimedOut`](io::ErrorKind::TimedOut), naming the holder, if one process keeps it for `timeout`.
pub fn acquire(path: &Path, timeout: Duration) -> Result<File, FileError> {
    let began = Instant::now();
    let (mut file, mut seen) = (open(path)?, None);
    loop {
        if try_lock(&file, path)? {
            if is_linked(&file) {
                return Ok(file);
            }
            // Whoever opens the path from now on gets another file.
            file = open(path)?;
        } else if let Some(pid) = holder_pid(&file) {
            let holding = (pid, file.metadata().and_then(|meta| meta.modified()).ok());
            let since =
                seen.filter(|&(last, _)| last == holding).map_or_else(Instant::now, |(_, at)| at);
            seen = Some((holding, since));
            let held = since.elapsed();
            if held >= timeout || (held >= STOPPED_TIMEOUT && Holder::of(pid).is_stopped) {
                let holder = Holder::of(pid);
                let message = format!("{holder} has held it for {held:.0?}; {}", holder.remedy());
                return Err(timed_out(path, message));
            }
        }
        let waited = began.elapsed();
        if let Some(((pid, _), _)) = seen.filter(|_| waited >= timeout * TIMEOUTS_IN_ALL) {
            let last = Holder::of(pid);
            let message = format!("others have held it for {waited:.0?}, last {last}; try again");
            return Err(timed_out(path, message));
        }
        std::thread::sleep((waited / 8).clamp(PAUSES[0], PAUSES[1]));
    }
}

/// Takes the lock if it is free.
pub fn try_acquire(path: &Path) -> Result<Option<File>, FileError> {
    let file = open(path)?;
    Ok((try_lock(&file, path)? && is_linked(&file)).then_some(file))
}

/// Shows the waiters that the holder makes progress, so that their timeout starts again.
pub fn renew(lock: &File) {
    let _ = lock.set_modified(std::time::SystemTime::now());
}

/// Who holds the lock now. A process that holds it must not ask, because that would free it.
pub fn holder(path: &Path) -> Option<Holder> {
    holder_pid(&File::open(path).ok()?).map(Holder::of)
}

impl Holder {
    fn of(pid: Option<u32>) -> Self {
        let stat = pid.and_then(|pid| ProcStat::read(pid).ok()?);
        let name = stat.as_ref().map_or("", ProcStat::name).to_owned();
        Self { pid, name, is_stopped: stat.is_some_and(|stat| stat.is_stopped()) }
    }

    /// What an operator can do about a holder that does not let go.
    pub fn remedy(&self) -> String {
        match (self.pid, self.is_stopped) {
            (Some(pid), true) => format!("run kill -CONT {pid}, or kill -KILL {pid}"),
            (Some(pid), false) => format!("if it is stuck, run kill -KILL {pid}"),
            (None, _) => "if it is stuck, find it with lslocks on the host, and kill it".to_owned(),
        }
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(pid) = self.pid else { return f.write_str("a process of another PID namespace") };
        let state = if self.is_stopped { ", stopped" } else { "" };
        write!(f, "process {pid} ({}{state})", self.name.escape_debug())
    }
}

/// Creates the file, and its directory, if they are missing.
fn open(path: &Path) -> Result<File, FileError> {
    let mut options = OpenOptions::new();
    options.write(true).create(true).truncate(false).mode(0o600);
    let open = || options.open(path).map_err(FileError::at("open", path));
    match (open(), path.parent()) {
        (Err(_), Some(dir)) => files::private_dir(dir).and_then(|()| open()),
        (opened, _) => opened,
    }
}

fn try_lock(file: &File, path: &Path) -> Result<bool, FileError> {
    match fcntl_lock(file, FlockOperation::NonBlockingLockExclusive) {
        Ok(()) => Ok(true),
        Err(Errno::AGAIN | Errno::ACCESS) => Ok(false),
        Err(errno) => Err(FileError::at("lock", path)(errno)),
    }
}

fn is_linked(file: &File) -> bool {
    !file.metadata().is_ok_and(|meta| meta.nlink() == 0)
}

/// `None` if the lock is free, and `Some(None)` if its holder has no pid here.
fn holder_pid(file: &File) -> Option<Option<u32>> {
    let conflict = fcntl_getlk(file, &FlockType::WriteLock.into()).ok()??;
    Some(conflict.pid.and_then(|pid| pid.as_raw_pid().try_into().ok()))
}

fn timed_out(path: &Path, message: String) -> FileError {
    FileError::at("lock", path)(io::Error::new(io::ErrorKind::TimedOut, message))
}
