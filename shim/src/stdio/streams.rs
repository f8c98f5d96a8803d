//! The streams of a process that exists: connecting them, and how long its exit waits for them.

use std::cell::{Cell, RefCell};
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use berth_config::{LogTo, Logs, WhenFull};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer};
use rustix::termios::{Winsize, tcsetwinsize};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout, timeout_at};

use super::background::{self, Background};
use super::input::EngineInput;
use super::logger::Logger;
use super::open::{Opened, Sink};
use super::output::Output;
use super::pace::Pace;
use super::progress::{Progress, Tally};
use super::relay::Relay;
use super::scribe::{Book, Scribe};
use super::source::Source;
use super::spool::Spool;
use super::{WindowSize, disk, input};
use crate::logs::{Plan, Stream, store};

/// Nothing signals that a destination has stalled.
const CHECK_EVERY: Duration = Duration::from_millis(50);
const HELD_CHECK_EVERY: Duration = Duration::from_millis(250);
/// The longest that the exit of a process that was killed waits, however its output gets on.
const KILLED_PATIENCE: Duration = Duration::from_secs(5);
/// How long a delete waits for old log files to be removed.
const PRUNING_PATIENCE: Duration = Duration::from_secs(1);

/// Dropping them closes them.
pub struct Streams {
    copiers: RefCell<JoinSet<()>>,
    stdin_writer: RefCell<Option<OwnedFd>>,
    terminal: Rc<RefCell<Option<OwnedFd>>>,
    /// A master reads as ended whenever nobody has its terminal open. A process may close the
    /// terminal and open it again, so it is held open until the process exits.
    slave: RefCell<Option<OwnedFd>>,
    /// Each output holds a receiver until it has ended.
    exited: watch::Sender<Option<Instant>>,
    /// Each output holds a receiver while it delivers what the process's children write after that.
    delivering: watch::Sender<()>,
    outputs: [Option<Rc<Progress>>; 2],
    is_hurried: Cell<bool>,
    logger: RefCell<Option<Logger>>,
    /// The settings, if the output goes to berth's own files.
    own_files: Option<Box<Logs>>,
}

impl Opened {
    /// Starts copying. `terminal` is the master that the process made, if it was to make one. Only
    /// init has a `plan`: an exec's output is its client's alone, and waits for that.
    pub async fn connect(
        self,
        terminal: Option<OwnedFd>,
        plan: Option<&Plan>,
        memory_limit: Option<i64>,
    ) -> Result<Streams> {
        let Self { stdin, pipes: [feed, stdout, stderr], sinks, logger, id } = self;
        // Each direction waits on a descriptor of its own.
        let master = || terminal.as_ref().map(OwnedFd::try_clone).transpose();
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let slave = terminal.as_ref().map(|master| ioctl_tiocgptpeer(master, flags));
        let slave = RefCell::new(slave.transpose().context("open the terminal")?);
        let mut recorders = Vec::new();
        if let Some(plan) = plan.filter(|plan| plan.has_files()).cloned() {
            for recorder in disk::once(move || plan.recorders()).await? {
                recorders.push((format!("{:?}", recorder.path()), Arc::new(Mutex::new(recorder))));
            }
        }
        let logs = plan.map(|plan| &plan.logs);
        let when_full = logs.map_or(WhenFull::Block, |logs| logs.when_full);
        let to = logs.map_or(LogTo::Engine, |logs| logs.to);
        let spools = logs.map_or([None, None], |logs| Spool::pair(logs).map(Some));

        let (exited, mut copiers, mut outputs) =
            (watch::Sender::new(None), JoinSet::new(), [None, None]);
        let delivering = watch::Sender::new(());
        let sources = [stdout.map_or_else(master, |pipe| Ok(Some(pipe)))?, stderr];
        for (((stream, source), sink), spool) in
            Stream::BOTH.into_iter().zip(sources).zip(sinks).zip(spools)
        {
            // A terminal that nobody reads would fill up and stop the process.
            let is_read = sink.is_some() || !recorders.is_empty() || terminal.is_some();
            let Some(source) = source.filter(|_| is_read) else { continue };
            let label = format!("{id}'s {}", stream.name());
            let log = |(name, recorder): &(String, _)| {
                Scribe::new(Book::Log(Arc::clone(recorder), stream), name.clone(), when_full)
            };
            let (mut scribes, mut relay, mut bypassed): (Vec<_>, _, _) =
                (recorders.iter().map(log).collect(), None, None);
            match sink {
                // Engines take the end of a stream for the end of the process.
                sink if to == LogTo::File => bypassed = sink,
                Some(Sink::Fifo(fifo)) => {
                    relay = Some(Relay::new(fifo, spool, when_full, label.clone()))
                }
                Some(Sink::File { file, name }) => {
                    scribes.push(Scribe::new(Book::Plain(file), name, when_full))
                }
                None => {}
            }
            let background = (plan.is_none() && terminal.is_none())
                .then(|| Background::new(delivering.clone(), label.clone()));
            let (source, pace) = (Source::new(source)?, Pace::new(memory_limit));
            let output = Output::new(source, relay, scribes, pace, label, background);
            outputs[stream as usize] = Some(output.progress());
            let copying = output.run(exited.subscribe());
            copiers.spawn_local(async move {
                copying.await;
                if let Some(Sink::Fifo(fifo)) = bypassed {
                    fifo.spent().await;
                }
            });
        }

        let feed = feed.or(stdin.as_ref().map(|_| master()).transpose()?.flatten());
        let terminal = Rc::new(RefCell::new(terminal));
        let mut stdin_writer = None;
        if let Some(EngineInput { reader, writer }) = stdin {
            let process = feed.context("no terminal")?;
            let (terminal, exited) = (Rc::clone(&terminal), exited.clone());
            copiers.spawn_local(async move {
                match input::feed(reader, process).await {
                    // As under the stock shim, the end of its input hangs a terminal up. The kernel
                    // does that when the last master closes, which is the output's once it has
                    // taken what is there.
                    Ok(()) if terminal.take().is_some() => end_outputs(&exited),
                    Ok(()) => {}
                    // A process may close its input or exit whenever it likes.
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
            is_hurried: Cell::new(false),
            logger: RefCell::new(logger),
            own_files: logs.filter(|_| to != LogTo::Engine).cloned().map(Box::new),
        })
    }
}

impl Streams {
    /// The process reads the end of its input once the engine has closed its writer too.
    pub fn close_stdin(&self) {
        self.stdin_writer.take();
    }

    pub fn tallies(&self) -> [Option<Tally>; 2] {
        self.outputs.each_ref().map(|output| output.as_ref().map(|output| output.tally()))
    }

    /// Does nothing to a process without a terminal.
    pub fn resize(&self, WindowSize { rows, columns }: WindowSize) -> Result<()> {
        let size = Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
        Ok(self.terminal.borrow().iter().try_for_each(|master| tcsetwinsize(master, size))?)
    }

    /// For a process that has exited: returns when its output has been delivered, or when waiting
    /// longer would be waiting for a destination that takes nothing.
    ///
    /// An engine that returns to find a task stopped may not read it to the end. So output that
    /// has no reader is waited for as long as `engine_is_away`, when nobody waits for the exit.
    pub async fn settle(&self, engine_is_away: impl Fn() -> bool) {
        self.close_stdin();
        self.slave.take();
        end_outputs(&self.exited);
        let mut killed_at = None;
        let mut is_due = || {
            killed_at = killed_at.or(self.is_hurried.get().then(Instant::now));
            killed_at.is_some_and(|at| at.elapsed() > KILLED_PATIENCE)
        };
        let is_stranded = || self.outputs.iter().flatten().any(|output| output.is_stranded());
        let is_held = || !self.is_hurried.get() && is_stranded() && engine_is_away();
        loop {
            self.await_outputs(&mut is_due, |_| self.is_hurried.get()).await;
            if !is_held() {
                return;
            }
            while is_held() {
                tokio::time::sleep(HELD_CHECK_EVERY).await;
            }
        }
    }

    async fn await_outputs(
        &self,
        mut is_due: impl FnMut() -> bool,
        is_hurried: impl Fn(&Progress) -> bool,
    ) {
        let outputs = || self.outputs.iter().flatten();
        outputs().for_each(|output| output.restart());
        // Every output is looked at each time, or its stall would be noticed late.
        let moving = || outputs().filter(|it| it.is_moving(is_hurried(it))).count();
        while moving() > 0 && !is_due() && timeout(CHECK_EVERY, self.exited.closed()).await.is_err()
        {
        }
    }

    /// Someone has sent SIGKILL and is waiting for the exit.
    pub fn hurry(&self) {
        self.is_hurried.set(true);
    }

    /// For a process that is being deleted. An engine that has returned since the exit gets the rest.
    pub async fn close(&self) {
        // What a kill cuts short now is the wait for a reader, not that for a disk.
        self.await_outputs(|| false, |output| self.is_hurried.get() && output.awaits_reader())
            .await;
        let exit = *self.exited.borrow();
        if let Some(exit) = exit {
            let deadline = exit + background::DELIVERY + CHECK_EVERY;
            let _ = timeout_at(deadline, self.delivering.closed()).await;
        }
        self.copiers.take().shutdown().await;
        if let Some(logger) = self.logger.take() {
            logger.stop().await;
        }
        if let Some(logs) = self.own_files.clone() {
            let pruning = disk::once(move || store::prune(&logs));
            if let Ok(Err(error)) = timeout(PRUNING_PATIENCE, pruning).await {
                log::warn!("remove the log files of containers that have ended: {error}");
            }
        }
    }
}

fn end_outputs(exited: &watch::Sender<Option<Instant>>) {
    exited.send_modify(|exited| *exited = exited.or(Some(Instant::now())));
}
