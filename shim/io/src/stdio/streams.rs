//! The streams of a running process: connecting them, and closing them after its exit.

use std::cell::RefCell;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use berth_config::settings::{LogTo, Logs, WhenFull, WhenSlow};
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};

use super::batching::Batching;
use super::binary_logger::Logger;
use super::drain::{Client, Drain};
use super::endpoints::{OpenedDestination, OpenedStreams};
use super::fifo_sink::FifoSink;
use super::file_sink::{FileSink, FileTarget};
use super::input::{self, StdinFifo};
use super::output::Output;
use super::progress::{Progress, StreamCounters};
use super::source::Source;
use super::spool::Spool;
use super::terminal::{Terminal, open_slave};
use super::window_size::WindowSize;
use crate::blocking::{self, Task};
use crate::error::{Context, Error, Result};
use crate::logs::{LogConfig, Stream, prune};
use crate::stream_fd::StreamFd;

/// How long a delete waits for a stream's task to leave the call that it is in.
const CANCEL_TIMEOUT: Duration = Duration::from_millis(500);
/// How long a delete waits for old log files to be removed.
const PRUNE_TIMEOUT: Duration = Duration::from_secs(1);

/// The connected streams of one process. Dropping this closes them.
pub struct Streams {
    /// The container's or the exec's id, for messages.
    id: String,
    copiers: RefCell<Vec<Task<()>>>,
    stdin_writer: RefCell<Option<StreamFd>>,
    terminal: Terminal,
    /// A terminal's master reads as ended whenever no process has the slave open. A process may
    /// close and reopen its terminal, so the shim holds the slave open until the process exits.
    slave: RefCell<Option<StreamFd>>,
    /// The time of the process's exit.
    exited: watch::Sender<Option<Instant>>,
    drain: Drain,
    logger: RefCell<Option<Logger>>,
    /// The log settings, if the output goes to berth's own files.
    own_files: Option<Box<Logs>>,
}

impl OpenedStreams {
    /// Starts copying.
    ///
    /// `terminal` is the master of the process's terminal, if it has one. Only init has a
    /// `log_config`: an exec's output goes to its client alone, and blocks until the client reads
    /// it. `memory_limit` is the container's, in bytes, and decides whether pipes may be enlarged.
    pub async fn connect(
        self,
        terminal: Option<StreamFd>,
        log_config: Option<&LogConfig>,
        memory_limit: Option<i64>,
        client: Client,
    ) -> Result<Streams> {
        let Self { stdin, pipes: [feed, stdout, stderr], destinations, logger, id } = self;
        let client = if logger.is_some() { Client::Logger } else { client };
        let master = || terminal.as_ref().map(StreamFd::try_clone).transpose();
        let mut slave = None;
        if let Some(master) = master()? {
            let opened = blocking::run(move || open_slave(&master)).await;
            slave = Some(opened.with_context(|| "open the terminal".to_owned())?);
        }
        let mut writers = Vec::new();
        if let Some(log_config) = log_config.filter(|log_config| log_config.has_files()).cloned() {
            for writer in blocking::run(move || log_config.open_writers()).await? {
                writers.push((format!("{:?}", writer.path()), Arc::new(Mutex::new(writer))));
            }
        }
        let logs = log_config.map(|log_config| &log_config.logs);
        let when_full = logs.map_or(WhenFull::Block, |logs| logs.when_full);
        let when_slow = logs.map_or(WhenSlow::Block, |logs| logs.when_slow);
        let to = logs.map_or(LogTo::Engine, |logs| logs.to);
        let spools = logs.map_or([None, None], |logs| Spool::pair(logs).map(Some));

        let (exited, changed) = (watch::Sender::new(None), Arc::new(Notify::new()));
        let (mut copiers, mut outputs) = (Vec::new(), [None, None]);
        let sources = [stdout.map_or_else(master, |pipe| Ok(Some(pipe)))?, stderr];
        for (((stream, source), destination), spool) in
            Stream::BOTH.into_iter().zip(sources).zip(destinations).zip(spools)
        {
            // A terminal is always read, or it would fill up and block the process.
            let is_read = destination.is_some() || !writers.is_empty() || terminal.is_some();
            let Some(source) = source.filter(|_| is_read) else { continue };
            let label = format!("{id}'s {}", stream.name());
            let log = |(name, writer): &(String, _)| {
                FileSink::new(FileTarget::Log(Arc::clone(writer), stream), name.clone(), when_full)
            };
            let (mut file_sinks, mut fifo_sink, mut unused): (Vec<_>, _, _) =
                (writers.iter().map(log).collect(), None, None);
            match destination {
                // The unused destination is kept open, because container managers treat the end of
                // a stream as the end of the process.
                destination if to == LogTo::File => unused = destination,
                Some(OpenedDestination::Fifo(fifo)) => {
                    fifo_sink =
                        Some(FifoSink::new(fifo, spool, when_full, when_slow, label.clone()))
                }
                Some(OpenedDestination::File { file, name }) => {
                    file_sinks.push(FileSink::new(FileTarget::Plain(file), name, when_full))
                }
                None => {}
            }
            let fifo = fifo_sink.as_ref().map(|fifo_sink| &fifo_sink.fifo);
            let progress = Arc::new(Progress::new(fifo, Arc::clone(&changed)));
            outputs[stream as usize] = Some(Arc::clone(&progress));
            let (source, batching) = (Source::new(source)?, Batching::new(memory_limit));
            let background = (log_config.is_none() && terminal.is_none()).then_some(client);
            let output =
                Output::new(source, fifo_sink, file_sinks, batching, label, background, progress);
            let copying = output.run(exited.subscribe());
            copiers.push(blocking::spawn(async move {
                copying.await;
                if let Some(OpenedDestination::Fifo(fifo)) = unused {
                    fifo.wait_until_read().await;
                }
            }));
        }

        let feed = feed.or(stdin.as_ref().map(|_| master()).transpose()?.flatten());
        let terminal = Terminal::new(terminal);
        let mut stdin_writer = None;
        if let Some(StdinFifo { reader, writer }) = stdin {
            let process = feed.ok_or_else(|| Error::other("no terminal"))?;
            let feeding = feed_stdin(reader, process, terminal.clone(), exited.clone());
            copiers.push(blocking::spawn(feeding));
            stdin_writer = Some(writer);
        }
        Ok(Streams {
            id,
            copiers: RefCell::new(copiers),
            stdin_writer: RefCell::new(stdin_writer),
            terminal,
            slave: RefCell::new(slave),
            exited,
            drain: Drain::new(outputs, changed, client, when_slow),
            logger: RefCell::new(logger),
            own_files: logs.filter(|_| to != LogTo::Engine).cloned().map(Box::new),
        })
    }
}

async fn feed_stdin(
    reader: Source,
    process: StreamFd,
    terminal: Terminal,
    exited: watch::Sender<Option<Instant>>,
) {
    match input::feed(reader, process).await {
        // The end of input hangs up a terminal, as in containerd's `linuxPlatform.CopyConsole`. The
        // kernel hangs up when the last master closes. That is the output's, which closes once it has
        // read what is buffered.
        Ok(()) if terminal.close().await => end_outputs(&exited),
        Ok(()) => {}
        // Not a failure: a process may close its input or exit at any time.
        Err(error) => log::debug!("stdin: {error}"),
    }
}

impl Streams {
    /// Closes the shim's write end of stdin. The process reads end of file once the container
    /// manager has closed its write end too.
    pub fn close_stdin(&self) {
        self.stdin_writer.take();
    }

    /// The counters of stdout and stderr. `None` for a stream that is not being copied.
    pub fn counters(&self) -> [Option<StreamCounters>; 2] {
        self.drain.outputs.each_ref().map(|output| output.as_ref().map(|output| output.counters()))
    }

    /// Sets the terminal's size. Does nothing for a process without a terminal.
    pub async fn resize(&self, size: WindowSize) -> Result<()> {
        Ok(self.terminal.resize(size).await?)
    }

    /// Call this when the process has exited, before the exit is reported. Returns when waiting for
    /// the output would save none of it.
    ///
    /// A container manager that restarts and finds a task stopped may not read the rest of its
    /// output. So while a FIFO holds data without a reader, the wait goes on for as long as
    /// `manager_is_absent` returns true. Nobody is waiting for the exit during that time.
    pub async fn drain(&self, manager_is_absent: impl Fn() -> bool) {
        self.close_stdin();
        self.slave.take();
        end_outputs(&self.exited);
        self.drain.before_exit(manager_is_absent).await;
    }

    /// Records that the process was sent SIGKILL, which shortens the waits for its output.
    pub fn note_killed(&self) {
        self.drain.note_killed();
    }

    /// Call this when the process is deleted. Passes on the remaining output, closes the streams,
    /// stops the logger, and prunes old log files.
    pub async fn close(&self) {
        self.drain.before_delete().await;
        let is_unread = self.drain.may_have_unread_data();
        let cancelling = JoinSet::from_iter(self.copiers.take().into_iter().map(Task::cancel));
        if timeout(CANCEL_TIMEOUT, cancelling.join_all()).await.is_err() {
            let cause = "a disk has stalled, or another process holds a pipe's lock";
            log::warn!("{}: a stream is blocked, and its output is undelivered: {cause}", self.id);
        }
        if let Some(logger) = self.logger.take() {
            if is_unread {
                log::warn!("{}: the logger is stopped with some output undelivered", self.id);
            }
            logger.stop().await;
        }
        if let Some(logs) = self.own_files.clone() {
            let pruning = blocking::run(move || prune(&logs));
            if let Ok(Err(error)) = timeout(PRUNE_TIMEOUT, pruning).await {
                log::warn!("remove the log files of containers that have ended: {error}");
            }
        }
    }
}

/// Tells the outputs that the process has exited. The first call sets the time.
fn end_outputs(exited: &watch::Sender<Option<Instant>>) {
    exited.send_modify(|exited| *exited = exited.or(Some(Instant::now())));
}
