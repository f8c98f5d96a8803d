//! `berth logs`.

use std::io::{self, ErrorKind, IsTerminal, Write};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use berth_config::Quoted;
use berth_config::settings::Logs;
use berth_io::logs::{Fragment, LogDir, LogReader, ReadOptions, Stream, format_time, list_dirs};
use chrono::{DateTime, NaiveDate, NaiveTime};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use crate::output::terminal::escape_output;
use crate::selection;

/// Polling is needed besides inotify: no event reports that the writer has released its lock, and
/// the host may have run out of inotify instances.
const POLL_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 250_000_000 };
const BUFFER_BYTES: usize = 64 << 10;

/// Prints a container's output from berth's log files
///
/// Those exist with the annotation berth.log=file or both, or the setting logs.to. The container's
/// stdout goes to stdout and its stderr to stderr, byte for byte. On a terminal, control characters
/// other than colours are escaped.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  berth logs db\n  berth logs -f --tail 20 3f9c\n  berth logs -t --since 10m -n k8s.io 3f9c"
)]
pub struct Arguments {
    /// The container's id, or a prefix of it
    id: String,
    /// Its containerd namespace, needed only if several have the id
    #[arg(short, long)]
    namespace: Option<String>,
    /// Keep printing until the container's output ends
    #[arg(short, long)]
    follow: bool,
    /// Begin this many lines before the end, or "all"
    #[arg(long, value_name = "LINES", value_parser = parse_tail)]
    tail: Option<usize>,
    /// Begin at a time: 2027-01-15T08:00:00Z, 2027-01-15 (UTC), Unix seconds, or an age such as 1h30m
    #[arg(long, value_name = "TIME", value_parser = parse_since)]
    since: Option<SystemTime>,
    /// Begin each line with its time
    #[arg(short, long)]
    timestamps: bool,
}

pub fn run(logs: &Logs, arguments: &Arguments) -> Result<()> {
    let Arguments { follow, tail, since, timestamps, .. } = *arguments;
    let LogDir { path, .. } = find(logs, arguments)?;
    let context = || format!("read {path:?}");
    let start = ReadOptions::new(since, tail.filter(|&count| count < usize::MAX));
    let mut reader = LogReader::open(&path, start).with_context(context)?;
    ensure!(
        reader.has_timestamps()? || (since.is_none() && !timestamps),
        "--since and --timestamps need times, which logs.format = \"raw\" does not keep"
    );
    let inotify_fd =
        follow.then(|| inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok());
    let inotify_fd = inotify_fd.flatten().inspect(|inotify_fd| {
        let _ = inotify::add_watch(inotify_fd, &path, WatchFlags::MODIFY | WatchFlags::CLOSE_WRITE);
    });
    let mut printer = Printer::new(timestamps);
    loop {
        let keep_following = follow && reader.has_writer()?;
        reader.read(|fragment| printer.print(&fragment))?;
        printer.flush()?;
        if !keep_following {
            return Ok(());
        }
        let stdout = io::stdout();
        let mut watched = vec![PollFd::new(&stdout, PollFlags::empty())];
        watched.extend(inotify_fd.iter().map(|inotify_fd| PollFd::new(inotify_fd, PollFlags::IN)));
        rustix::io::retry_on_intr(|| poll(&mut watched, Some(&POLL_INTERVAL)))?;
        if !watched[0].revents().is_empty() {
            return Ok(()); // The reader of stdout has closed it.
        }
        while inotify_fd.as_ref().is_some_and(|it| rustix::io::read(it, &mut [0; 4096]).is_ok()) {}
    }
}

fn find(logs: &Logs, Arguments { id, namespace, .. }: &Arguments) -> Result<LogDir> {
    let dir = &logs.dir;
    let mut log_dirs = match list_dirs(dir) {
        Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            bail!("{dir:?} is not for this user to read; run this as root")
        }
        log_dirs => log_dirs.with_context(|| format!("read {dir:?}"))?,
    };
    log_dirs.retain(|log_dir| namespace.as_ref().is_none_or(|name| *name == log_dir.namespace));
    let names = log_dirs.iter().map(|log_dir| (log_dir.namespace.as_str(), log_dir.id.as_str()));
    let found = selection::find(names, id)?;
    let is_match = |log_dir: &&LogDir| Some((&*log_dir.namespace, &*log_dir.id)) == found;
    log_dirs.iter().find(is_match).cloned().with_context(|| {
        let id = Quoted::new(id);
        format!("{dir:?} has no logs of a container {id}; berth keeps them only with berth.log=file or both")
    })
}

/// Writes to stdout and stderr through one buffer, which preserves the order between them.
struct Printer {
    timestamps: bool,
    is_terminal: [bool; 2],
    stream: Stream,
    buffer: Vec<u8>,
}

impl Printer {
    fn new(timestamps: bool) -> Self {
        let is_terminal = [io::stdout().is_terminal(), io::stderr().is_terminal()];
        Self { timestamps, is_terminal, stream: Stream::Stdout, buffer: Vec::new() }
    }

    fn print(&mut self, fragment: &Fragment<'_>) -> io::Result<()> {
        if fragment.stream != self.stream || self.buffer.len() >= BUFFER_BYTES {
            self.flush()?;
            self.stream = fragment.stream;
        }
        if let Some(time) = fragment.time.filter(|_| self.timestamps && fragment.starts_line) {
            write!(self.buffer, "{} ", format_time(time))?;
        }
        match self.is_terminal[fragment.stream as usize] {
            true => self.buffer.write_all(escape_output(fragment.output).as_bytes()),
            false => self.buffer.write_all(fragment.output),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        match self.stream {
            Stream::Stdout => {
                io::stdout().write_all(&self.buffer).and_then(|()| io::stdout().flush())
            }
            Stream::Stderr => io::stderr().write_all(&self.buffer),
        }?;
        self.buffer.clear();
        Ok(())
    }
}

fn parse_tail(text: &str) -> Result<usize, &'static str> {
    match text.trim() {
        all if all.eq_ignore_ascii_case("all") => Ok(usize::MAX),
        count => count.parse().map_err(|_| "give a number of lines, or all"),
    }
}

fn parse_since(text: &str) -> Result<SystemTime, &'static str> {
    let text = text.trim();
    let exact = || DateTime::parse_from_rfc3339(text).ok().map(SystemTime::from);
    let day = || Some(text.parse::<NaiveDate>().ok()?.and_time(NaiveTime::MIN).and_utc().into());
    let unix = || {
        SystemTime::UNIX_EPOCH.checked_add(Duration::try_from_secs_f64(text.parse().ok()?).ok()?)
    };
    // `humantime` reads `M` as months, but whoever types it most likely means minutes.
    let age =
        || SystemTime::now().checked_sub(humantime::parse_duration(&text.to_lowercase()).ok()?);
    (exact().or_else(day).or_else(unix).or_else(age))
        .ok_or("give a time with its zone, such as 2027-01-15T08:00:00Z, or an age such as 10m")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_whitespace_around_a_time_is_ignored() {
        berth_fuzz::fuzz(&["2027-01-15T01:00:00+01:00", "1799971200.5", "1h 10m"], |_, text| {
            assert_eq!(parse_since(text).is_ok(), parse_since(&format!(" {text}\n")).is_ok());
        });
    }

    #[test]
    fn since_accepts_timestamps_dates_unix_seconds_and_ages() {
        let midnight = Ok(SystemTime::UNIX_EPOCH + Duration::from_secs(1_799_971_200));
        for text in
            ["2027-01-15T00:00:00Z", "2027-01-15 01:00:00+01:00", "2027-01-15", " 1799971200"]
        {
            assert_eq!(parse_since(text), midnight, "{text}");
        }
        let age = parse_since("1H 30M").unwrap().elapsed().unwrap();
        assert_eq!(age.as_secs() / 60, 90);
        for text in ["", "soon", "2027-01-15T00:00:00", "1e400", "-1", "99999999999999999999d"] {
            assert!(parse_since(text).is_err(), "{text}");
        }
    }
}
