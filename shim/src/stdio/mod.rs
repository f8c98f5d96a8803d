//! A process's standard streams, moved by the server's own event loop.
//!
//! The process gets pipes or a terminal, never the engine's FIFOs. That keeps it writing through an
//! engine's restart, and lets the server end a stream that some background child still holds.

mod copy;
mod output;
mod sink;

use std::cell::RefCell;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use anyhow::{Context, Result};
use rustix::fs::{Mode, OFlags};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer};
use rustix::termios::{Winsize, tcsetwinsize};
use tokio::sync::watch;
use tokio::task::JoinSet;

use self::copy::{Copier, Source, Until};
use self::output::Ending;
use self::sink::Sink;
use crate::worker::Size;

/// The process's ends of stdin, stdout and stderr. It gets the null device for a missing one.
pub type ChildEnds = [Option<OwnedFd>; 3];

/// Where the engine wants a process's streams. An empty one is not wanted.
#[derive(Debug, Clone, Default)]
pub struct Endpoints {
    pub stdin: String,
    pub stdout: String,
    pub stderr: String,
    pub terminal: bool,
}

/// Streams that are open, for a process that does not exist yet.
pub struct Opened {
    stdin: Option<EngineInput>,
    /// Our end of the stdin pipe.
    feed: Option<OwnedFd>,
    /// Each with our end of its pipe, or with none if a terminal is to fill it.
    outputs: Vec<(Option<OwnedFd>, Sink)>,
}

/// The engine's stdin FIFO. Holding a writer of our own keeps a restart of the engine from being
/// taken for the end of input.
struct EngineInput {
    reader: OwnedFd,
    writer: OwnedFd,
}

/// The streams of a process that exists. Dropping them closes them.
pub struct Streams {
    _copiers: JoinSet<()>,
    stdin_writer: RefCell<Option<OwnedFd>>,
    terminal: Option<OwnedFd>,
    /// A master reads as ended whenever nobody has its terminal open. A process may close the
    /// terminal and open it again, so it is held open until the process exits.
    slave: RefCell<Option<OwnedFd>>,
    /// Each output holds a receiver for as long as it wants the exit held back.
    ending: watch::Sender<Ending>,
}

impl Endpoints {
    /// Fails on a target that could never be opened.
    pub fn check(&self) -> Result<()> {
        [&self.stdout, &self.stderr].into_iter().try_for_each(|target| Sink::check(target))
    }

    /// Opens the engine's side, without waiting for the engine to open its own.
    pub fn open(&self) -> Result<(Opened, ChildEnds)> {
        let mut child = ChildEnds::default();
        let mut opened = Opened { stdin: None, feed: None, outputs: Vec::new() };
        if !self.stdin.is_empty() {
            let input = EngineInput::open(&self.stdin);
            opened.stdin = Some(input.with_context(|| format!("open stdin {:?}", self.stdin))?);
        }
        if self.terminal {
            // A terminal that nobody reads would fill up and stop the process.
            let target = if self.stdout.is_empty() { "/dev/null" } else { &self.stdout };
            opened.outputs.push((None, Sink::open(target)?));
            return Ok((opened, child));
        }
        if opened.stdin.is_some() {
            let (theirs, ours) = pipe_with(PipeFlags::CLOEXEC)?;
            (child[0], opened.feed) = (Some(theirs), Some(ours));
        }
        for (end, target) in child[1..].iter_mut().zip([&self.stdout, &self.stderr]) {
            if !target.is_empty() {
                let (ours, theirs) = pipe_with(PipeFlags::CLOEXEC)?;
                opened.outputs.push((Some(ours), Sink::open(target)?));
                *end = Some(theirs);
            }
        }
        Ok((opened, child))
    }
}

impl EngineInput {
    fn open(path: &str) -> Result<Self> {
        let open = |access| {
            rustix::fs::open(path, access | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())
        };
        let reader = open(OFlags::RDONLY)?;
        anyhow::ensure!(sink::is_fifo(&reader)?, "it is not a FIFO");
        Ok(Self { reader, writer: open(OFlags::WRONLY)? })
    }
}

impl Opened {
    /// Starts copying. `terminal` is the master that the process made, if it was to make one.
    pub fn connect(self, terminal: Option<OwnedFd>) -> Result<Streams> {
        // Each direction waits on a descriptor of its own.
        let master =
            || Ok::<_, anyhow::Error>(terminal.as_ref().context("no terminal")?.try_clone()?);
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let slave = terminal.as_ref().map(|master| ioctl_tiocgptpeer(master, flags));
        let slave = RefCell::new(slave.transpose().context("open the terminal")?);
        let (ending, _) = watch::channel(Ending::default());
        let mut copiers = JoinSet::new();
        for (pipe, sink) in self.outputs {
            let source = Source::new(pipe.map_or_else(master, Ok)?)?;
            copiers.spawn_local(output::deliver(source, sink, ending.subscribe()));
        }
        let mut stdin_writer = None;
        if let Some(EngineInput { reader, writer }) = self.stdin {
            let sink = Rc::new(Sink::process(self.feed.map_or_else(master, Ok)?)?);
            let mut copier = Copier::new(Source::new(reader)?, sink);
            copiers.spawn_local(async move {
                // A process may close its input or exit whenever it likes.
                if let Err(error) = copier.copy(Until::End).await {
                    log::debug!("stdin: {error}");
                }
            });
            stdin_writer = Some(writer);
        }
        Ok(Streams {
            _copiers: copiers,
            stdin_writer: RefCell::new(stdin_writer),
            terminal,
            slave,
            ending,
        })
    }
}

impl Streams {
    /// The process reads the end of its input once the engine has closed its writer too.
    pub fn close_stdin(&self) {
        self.stdin_writer.take();
    }

    /// Does nothing to a process without a terminal.
    pub fn resize(&self, Size { rows, columns }: Size) -> Result<()> {
        let size = Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
        Ok(self.terminal.iter().try_for_each(|master| tcsetwinsize(master, size))?)
    }

    /// For a process that has exited: returns when its output has been delivered, or when waiting
    /// longer would be waiting for a reader that is not reading.
    pub async fn settle(&self) {
        self.close_stdin();
        self.slave.take();
        self.ending.send_modify(|ending| ending.exited = true);
        self.ending.closed().await;
    }

    /// Someone has sent SIGKILL and is waiting for the exit.
    pub fn hurry(&self) {
        self.ending.send_modify(|ending| ending.hurried = true);
    }
}
