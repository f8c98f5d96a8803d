//! `berth logs`.

use std::io::{self, ErrorKind, IsTerminal, Write};
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use berth_config::Quoted;
use berth_config::settings::Settings;
use berth_io::logs::{Fragment, LogDir, LogReader, ReadOptions, Stream, format_time, list_dirs};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use crate::arguments::parse_since;
use crate::output::terminal::escape_output;
use crate::{inventory, selection};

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
    /// The container's id, a prefix of it, or its name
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

pub fn run(settings: &Settings, arguments: &Arguments) -> Result<()> {
    let Arguments { follow, tail, since, timestamps, .. } = *arguments;
    let LogDir { path, .. } = find(settings, arguments)?;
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

fn find(settings: &Settings, Arguments { id, namespace, .. }: &Arguments) -> Result<LogDir> {
    let dir = &settings.logs.dir;
    let mut log_dirs = match list_dirs(dir) {
        Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            bail!("{dir:?} is not for this user to read; run this as root")
        }
        log_dirs => log_dirs.with_context(|| format!("read {dir:?}"))?,
    };
    log_dirs.retain(|log_dir| namespace.as_ref().is_none_or(|name| *name == log_dir.namespace));
    let names = log_dirs.iter().map(|log_dir| (log_dir.namespace.as_str(), log_dir.id.as_str()));
    // Only root can read the ledger, so others find names only with the files.
    let mut running = inventory::list(settings).unwrap_or_default();
    running.retain(|it| {
        selection::is_called(it, id) && namespace.iter().all(|name| *name == it.claim.namespace)
    });
    let started_as = |it: &LogDir| it.user_name().filter(|(name, _)| selection::is_name(name, id));
    let has_name = !running.is_empty() || log_dirs.iter().any(|it| started_as(it).is_some());
    let mut found = selection::by_id(names, id, has_name)?;
    if found.is_none() && !running.is_empty() {
        let claim = &selection::one(&running, None, id)?.claim;
        found = Some((&claim.namespace, &claim.id));
    }
    let log_dir = match found {
        Some(found) => log_dirs.iter().find(|it| (&*it.namespace, &*it.id) == found),
        // Of the containers that have had the name, the last.
        None => log_dirs.iter().filter_map(|it| Some((started_as(it)?.1, it))).max().map(|it| it.1),
    };
    log_dir.cloned().with_context(|| {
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
