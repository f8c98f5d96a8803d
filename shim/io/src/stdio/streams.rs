//! The streams of a running process: connecting them, and draining them after its exit.

use std::cell::{Cell, RefCell};
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use berth_config::settings::{LogTo, Logs, WhenFull};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer};
use rustix::termios::{Winsize, tcsetwinsize};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout, timeout_at};

use super::background::{self, Background};
use super::batching::Batching;
use super::binary_logger::Logger;
use super::endpoints::{OpenedDestination, OpenedStreams};
use super::fifo_sink::FifoSink;
use super::file_sink::{FileSink, FileTarget};
use super::input;
use super::input::StdinFifo;
use super::output::Output;
use super::progress::{Progress, StreamCounters};
use super::source::Source;
use super::spool::Spool;
use super::window_size::WindowSize;
use crate::blocking;
use crate::error::{Context, Error, Result};
use crate::logs::{LogConfig, Stream, prune};

/// How often outputs are checked for a stall, which no event signals.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// How often a drain checks whether the container manager has returned.
const ABSENT_POLL_INTERVAL: Duration = Duration::from_millis(250);
/// The longest that draining delays the exit of a killed process, even if its output advances.
const KILLED_DRAIN_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a delete waits for old log files to be removed.
const PRUNE_TIMEOUT: Duration = Duration::from_secs(1);

/// The connected streams of one process. Dropping this closes them.
pub struct Streams {
    copiers: RefCell<JoinSet<()>>,
    stdin_writer: RefCell<Option<OwnedFd>>,
    terminal: Rc<RefCell<Option<OwnedFd>>>,
    /// A terminal's master reads as ended whenever no process has the slave open. A process may
    /// close and reopen its terminal, so the shim holds the slave open until the process exits.
    slave: RefCell<Option<OwnedFd>>,
    /// The time of the process's exit. Each output holds a receiver until it has ended.
    exited: watch::Sender<Option<Instant>>,
    /// Each output holds a receiver while it delivers what background children write after the
    /// exit.
    delivering: watch::Sender<()>,
    outputs: [Option<Rc<Progress>>; 2],
    is_killed: Cell<bool>,
    logger: RefCell<Option<Logger>>,
    /// The log settings, if the output goes to berth's own files.
    own_files: Option<Box<Logs>>,
}

impl OpenedStreams {
    /// Starts copying, in tasks on the current `LocalSet`.
    ///
    /// `terminal` is the master of the process's terminal, if it has one. Only init has a
    /// `log_config`: an exec's output goes to its client alone, and blocks until the client reads
    /// it. `memory_limit` is the container's, in bytes, and decides whether pipes may be enlarged.
    pub async fn connect(
        self,
        terminal: Option<OwnedFd>,
        log_config: Option<&LogConfig>,
        memory_limit: Option<i64>,
    ) -> Result<Streams> {
        let Self { stdin, pipes: [feed, stdout, stderr], destinations, logger, id } = self;
        // Input and output each need a descriptor of their own to register with the event loop.
        let master = || terminal.as_ref().map(OwnedFd::try_clone).transpose();
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let slave = terminal.as_ref().map(|master| ioctl_tiocgptpeer(master, flags));
        let slave =
            RefCell::new(slave.transpose().with_context(|| "open the terminal".to_owned())?);
        let mut writers = Vec::new();
        if let Some(log_config) = log_config.filter(|log_config| log_config.has_files()).cloned() {
            for writer in blocking::once(move || log_config.open_writers()).await? {
                writers.push((format!("{:?}", writer.path()), Arc::new(Mutex::new(writer))));
            }
        }
        let logs = log_config.map(|log_config| &log_config.logs);
        let when_full = logs.map_or(WhenFull::Block, |logs| logs.when_full);
        let to = logs.map_or(LogTo::Engine, |logs| logs.to);
        let spools = logs.map_or([None, None], |logs| Spool::pair(logs).map(Some));

        let (exited, mut copiers, mut outputs) =
            (watch::Sender::new(None), JoinSet::new(), [None, None]);
        let delivering = watch::Sender::new(());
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
                    fifo_sink = Some(FifoSink::new(fifo, spool, when_full, label.clone()))
                }
                Some(OpenedDestination::File { file, name }) => {
                    file_sinks.push(FileSink::new(FileTarget::Plain(file), name, when_full))
                }
                None => {}
            }
            let background = (log_config.is_none() && terminal.is_none())
                .then(|| Background::new(delivering.clone(), label.clone()));
            let (source, batching) = (Source::new(source)?, Batching::new(memory_limit));
            let output = Output::new(source, fifo_sink, file_sinks, batching, label, background);
            outputs[stream as usize] = Some(output.progress());
            let copying = output.run(exited.subscribe());
            copiers.spawn_local(async move {
                copying.await;
                if let Some(OpenedDestination::Fifo(fifo)) = unused {
                    fifo.wait_until_read().await;
                }
            });
        }

        let feed = feed.or(stdin.as_ref().map(|_| master()).transpose()?.flatten());
        let terminal = Rc::new(RefCell::new(terminal));
        let mut stdin_writer = None;
        if let Some(StdinFifo { reader, writer }) = stdin {
            let process = feed.ok_or_else(|| Error::other("no terminal"))?;
            let (terminal, exited) = (Rc::clone(&terminal), exited.clone());
            copiers.spawn_local(async move {
                match input::feed(reader, process).await {
                    // The end of input hangs up a terminal, as in containerd's
                    // `linuxPlatform.CopyConsole`. The kernel hangs up when the last master closes.
                    // That is the output's, which closes once it has read what is buffered.
                    Ok(()) if terminal.take().is_some() => end_outputs(&exited),
                    Ok(()) => {}
                    // Not a failure: a process may close its input or exit at any time.
                    Err(error) => log::debug!("stdin: {error}"),
                }
            });
            stdin_writer = Some(writer);
        }
        Ok(Streams {
            copiers: RefCell::new(copiers),
            stdin_writer: RefCell::new(stdin_writer),
            terminal,
            slave,
            exited,
            delivering,
            outputs,
            is_killed: Cell::new(false),
            logger: RefCell::new(logger),
            own_files: logs.filter(|_| to != LogTo::Engine).cloned().map(Box::new),
        })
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
        self.outputs.each_ref().map(|output| output.as_ref().map(|output| output.counters()))
    }

    /// Sets the terminal's size. Does nothing for a process without a terminal.
    pub fn resize(&self, WindowSize { rows, columns }: WindowSize) -> Result<()> {
        let size = Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
        Ok(self.terminal.borrow().iter().try_for_each(|master| tcsetwinsize(master, size))?)
    }

    /// Call this when the process has exited, before the exit is reported. Returns when the output
    /// has been delivered, or when its destinations have stalled.
    ///
    /// A container manager that restarts and finds a task stopped may not read the rest of its
    /// output. So while a FIFO holds data without a reader, the wait goes on for as long as
    /// `manager_is_absent` returns true. Nobody is waiting for the exit during that time.
    pub async fn drain(&self, manager_is_absent: impl Fn() -> bool) {
        self.close_stdin();
        self.slave.take();
        end_outputs(&self.exited);
        let mut killed_at = None;
        let mut is_overdue = || {
            killed_at = killed_at.or(self.is_killed.get().then(Instant::now));
            killed_at.is_some_and(|at| at.elapsed() > KILLED_DRAIN_TIMEOUT)
        };
        let has_data_without_reader =
            || self.outputs.iter().flatten().any(|output| output.has_data_without_reader());
        let must_wait_for_manager =
            || !self.is_killed.get() && has_data_without_reader() && manager_is_absent();
        loop {
            self.await_outputs(&mut is_overdue, |_| self.is_killed.get()).await;
            if !must_wait_for_manager() {
                return;
            }
            while must_wait_for_manager() {
                tokio::time::sleep(ABSENT_POLL_INTERVAL).await;
            }
        }
    }

    /// Waits until every output has ended or stalled, or until `is_overdue`.
    async fn await_outputs(
        &self,
        mut is_overdue: impl FnMut() -> bool,
        is_killed: impl Fn(&Progress) -> bool,
    ) {
        let outputs = || self.outputs.iter().flatten();
        outputs().for_each(|output| output.restart());
        // `count` checks every output each time. With `any`, a stall timer could start late.
        let moving = || outputs().filter(|it| it.is_advancing(is_killed(it))).count();
        while moving() > 0
            && !is_overdue()
            && timeout(POLL_INTERVAL, self.exited.closed()).await.is_err()
        {}
    }

    /// Records that the process was sent SIGKILL, which shortens the waits for its output.
    pub fn note_killed(&self) {
        self.is_killed.set(true);
    }

    /// Call this when the process is deleted. Delivers the remaining output to a container manager
    /// that has returned since the exit, stops the logger, and prunes old log files.
    pub async fn close(&self) {
        // Here a kill shortens only the wait for a FIFO's reader, not the wait for a disk.
        self.await_outputs(|| false, |output| self.is_killed.get() && output.has_unread_data())
            .await;
        let exit = *self.exited.borrow();
        if let Some(exit) = exit {
            let deadline = exit + background::DELIVERY_TIMEOUT + POLL_INTERVAL;
            let _ = timeout_at(deadline, self.delivering.closed()).await;
        }
        self.copiers.take().shutdown().await;
        if let Some(logger) = self.logger.take() {
            logger.stop().await;
        }
        if let Some(logs) = self.own_files.clone() {
            let pruning = blocking::once(move || prune(&logs));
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
