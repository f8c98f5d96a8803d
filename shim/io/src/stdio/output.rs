//! The task that copies one output stream from the process to its sinks. It runs on the
//! [`blocking`](crate::blocking) pool.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::background;
use super::batching::Batching;
use super::drain::Client;
use super::fifo::Fifo;
use super::fifo_sink::FifoSink;
use super::file_sink::FileSink;
use super::progress::{Progress, Stage};
use super::source::{CHUNK_BYTES, ReadOutcome, Source};
use super::warn_once::{RETRY_INTERVAL, WarnOnce};

/// How long the report of a process's exit waits for output from its background children.
const LINGER: Duration = Duration::from_millis(250);
/// An upper bound on the bytes that a terminal buffers.
const TERMINAL_BYTES: usize = 1 << 20;
/// After this many transfers in a row, the task yields, so that it can be cancelled.
const TRANSFERS_PER_YIELD: u32 = 8;

pub struct Output {
    source: Source,
    fifo_sink: Option<FifoSink>,
    file_sinks: Vec<FileSink>,
    progress: Arc<Progress>,
    batching: Batching,
    /// Bytes that have been read from the source and are being delivered.
    chunk: Vec<u8>,
    warning: WarnOnce,
    /// The stream's name in messages.
    name: String,
    /// The reader of what background children write. Set only for an exec's pipe: init's children are
    /// killed with it, and processes on a terminal get a hang-up.
    background: Option<Client>,
}

impl Output {
    pub fn new(
        source: Source,
        fifo_sink: Option<FifoSink>,
        file_sinks: Vec<FileSink>,
        batching: Batching,
        name: String,
        background: Option<Client>,
        progress: Arc<Progress>,
    ) -> Self {
        Self {
            source,
            fifo_sink,
            file_sinks,
            progress,
            batching,
            chunk: Vec::new(),
            warning: WarnOnce::default(),
            name,
            background,
        }
    }

    /// Copies until the whole stream has been read from its FIFO. `exited` receives the time of the
    /// process's exit.
    pub async fn run(mut self, mut exited: watch::Receiver<Option<Instant>>) {
        self.copy(&mut exited, LINGER).await;
        if !self.source.is_pipe {
            self.source.close();
        }
        if let Some(client) = self.background.filter(|_| !self.source.has_ended()) {
            self.write_files(true).await;
            self.drain_fifo_sink().await;
            if let Some(sink) = self.fifo_sink.as_ref().filter(|_| client != Client::Unknown) {
                sink.fifo.wait_until_read().await;
            }
            self.progress.reach(Stage::Background);
            self.copy(&mut exited, background::DELIVERY_TIMEOUT).await;
        }
        self.write_files(true).await;
        self.update_counters();
        self.file_sinks.clear();
        self.drain_fifo_sink().await;
        if let Some(FifoSink { fifo, .. }) = &self.fifo_sink
            && (fifo.unread() > 0 || !fifo.has_reader())
        {
            self.progress.reach(Stage::Written);
            fifo.wait_until_read().await;
        }
    }

    async fn drain_fifo_sink(&mut self) {
        if let Some(fifo_sink) = &mut self.fifo_sink {
            while !recover(&mut self.warning, &self.name, drain(fifo_sink, &self.progress).await)
                .await
            {}
        }
    }

    /// Returns at the end of the stream, or once it has copied everything that was written up to
    /// `linger` after the exit.
    async fn copy(&mut self, exited: &mut watch::Receiver<Option<Instant>>, linger: Duration) {
        // containerd's CRI plugin waits for the end of the stream before it deletes a task
        // (`handleContainerExit`, through the client's `task.Delete`), so a background child must
        // not keep the stream open. After the cutoff, this counts the bytes still to be copied.
        let mut remaining: Option<usize> = None;
        let mut transfers = 0_u32;
        while remaining != Some(0) {
            let cutoff = exited.borrow_and_update().map(|at| at + linger);
            if remaining.is_none() && cutoff.is_some_and(|cutoff| cutoff <= Instant::now()) {
                remaining = Some(if self.source.is_pipe { self.backlog() } else { TERMINAL_BYTES });
                continue;
            }
            let outcome = self.step().await;
            self.update_counters();
            let step = match outcome {
                Ok(ReadOutcome::Bytes(count)) => {
                    self.progress.count(count);
                    if self.source.is_pipe && self.batching.count(count) {
                        self.begin_flood();
                    }
                    remaining = remaining.map(|remaining| remaining.saturating_sub(count));
                    transfers = transfers.wrapping_add(1);
                    // Pause on a short read too, because the pipe of a busy writer is never seen
                    // empty.
                    if count < CHUNK_BYTES {
                        self.batching.pause();
                    }
                    if transfers.is_multiple_of(TRANSFERS_PER_YIELD) {
                        tokio::task::yield_now().await;
                    }
                    Ok(())
                }
                Ok(ReadOutcome::WouldBlock) if remaining.is_none() => {
                    self.wait(exited, cutoff).await
                }
                Ok(ReadOutcome::WouldBlock | ReadOutcome::Eof) => break,
                Err(error) => Err(error),
            };
            recover(&mut self.warning, &self.name, step).await;
        }
    }

    fn begin_flood(&mut self) {
        let fifo = self.fifo_sink.as_ref().map(|it| &*it.fifo);
        let transfer = self.progress.using_pipe(|| self.batching.enlarge(&self.source, fifo));
        if fifo.is_some() && self.file_sinks.is_empty() {
            self.source.enable_splice(transfer);
        }
    }

    /// Makes one transfer: by splice(2) if a flood goes only to a FIFO, else through `chunk`.
    async fn step(&mut self) -> io::Result<ReadOutcome> {
        if let Some(fifo_sink) = &mut self.fifo_sink {
            fifo_sink.replay()?;
            while !fifo_sink.has_backlog() {
                match self.progress.using_pipe(|| self.source.prepare_splice())? {
                    Some(ReadOutcome::Bytes(_)) => {}
                    Some(outcome) => return Ok(outcome),
                    None => break,
                }
                match fifo_sink.fifo.write_with(|fifo| self.source.splice_to(fifo))? {
                    Some(count) => return Ok(ReadOutcome::Bytes(count)),
                    None if fifo_sink.waits_for_reader() => {
                        fifo_sink.fifo.wait_writable(true).await?
                    }
                    None => break,
                }
            }
        }
        let outcome = self.progress.using_pipe(|| self.source.read(&mut self.chunk))?;
        if let ReadOutcome::Bytes(_) = outcome {
            self.file_sinks.iter_mut().for_each(|file_sink| file_sink.push(&self.chunk));
            self.write_files(false).await;
            if let Some(fifo_sink) = &mut self.fifo_sink {
                let mut rest = &self.chunk[..];
                while !recover(&mut self.warning, &self.name, fifo_sink.send(&mut rest).await).await
                {
                }
            }
        }
        self.chunk.clear();
        Ok(outcome)
    }

    fn backlog(&self) -> usize {
        self.progress.using_pipe(|| self.source.backlog())
    }

    fn update_counters(&self) {
        let by_files = self.file_sinks.iter().map(FileSink::dropped);
        self.progress
            .set_dropped(by_files.chain(self.fifo_sink.as_ref().map(FifoSink::dropped)).sum());
        self.progress.set_spooled(self.fifo_sink.as_ref().map_or(0, FifoSink::backlog));
    }

    /// Waits until there may be something to do. An idle stream sets no timer.
    async fn wait(
        &mut self,
        exited: &mut watch::Receiver<Option<Instant>>,
        cutoff: Option<Instant>,
    ) -> io::Result<()> {
        if self.batching.pause() {
            return Ok(());
        }
        self.chunk = Vec::new();
        self.source.disable_splice();
        self.file_sinks.iter_mut().for_each(FileSink::release_memory);
        let flush = self.file_sinks.iter().filter_map(FileSink::flush_at).min();
        tokio::select! {
            readable = self.source.readable() => return readable,
            changed = can_replay(&self.fifo_sink) => return changed,
            Ok(()) = exited.changed() => return Ok(()),
            () = sleep_until(cutoff.unwrap_or_else(Instant::now)), if cutoff.is_some() => return Ok(()),
            () = sleep_until(flush.unwrap_or_else(Instant::now)), if flush.is_some() => {}
        }
        self.write_files(true).await;
        Ok(())
    }

    /// Writes to every file, retrying after failures. The spool is replayed between retries,
    /// because it may be what has filled the disk.
    async fn write_files(&mut self, flush: bool) {
        for file_sink in &mut self.file_sinks {
            while !file_sink.write(flush) {
                let retry = Instant::now() + RETRY_INTERVAL;
                while Instant::now() < retry
                    && let Ok(Ok(())) = timeout_at(retry, can_replay(&self.fifo_sink)).await
                    && let Some(fifo_sink) = &mut self.fifo_sink
                    && fifo_sink.replay().is_ok()
                {}
                sleep_until(retry).await;
            }
        }
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        // What is in a FIFO can still be read through a read end that is open.
        let lost = |fifo: &Fifo| if fifo.has_reader() { 0 } else { fifo.unread() };
        let in_fifo_sink = self.fifo_sink.take().map_or(0, |it| it.backlog() + lost(&it.fifo));
        let buffered =
            self.file_sinks.iter().map(FileSink::backlog).fold(self.chunk.len() as u64, u64::max);
        let bytes = self.backlog() as u64 + buffered + in_fifo_sink;
        if bytes > 0 {
            log::warn!("{} was closed with {bytes} bytes of output undelivered", self.name);
        }
        if self.background.is_some() {
            background::keep_open(&self.source, std::mem::take(&mut self.name));
        }
        self.file_sinks.clear();
        self.progress.reach(Stage::Finished);
    }
}

async fn can_replay(fifo_sink: &Option<FifoSink>) -> io::Result<()> {
    match fifo_sink {
        Some(fifo_sink) => fifo_sink.can_replay().await,
        None => std::future::pending().await,
    }
}

async fn drain(fifo_sink: &mut FifoSink, progress: &Progress) -> io::Result<()> {
    while fifo_sink.has_backlog() {
        fifo_sink.can_replay().await?;
        fifo_sink.replay()?;
        progress.set_spooled(fifo_sink.backlog());
    }
    Ok(())
}

/// Logs an error and sleeps before the caller retries. Returns whether `result` is `Ok`. No error
/// ends a stream, because its cause, a shortage of descriptors or memory, may be temporary.
async fn recover(warning: &mut WarnOnce, name: &str, result: io::Result<()>) -> bool {
    let is_ok = warning.check(result, || format!("{name}: output is held until it can be copied"));
    if !is_ok {
        sleep(RETRY_INTERVAL).await;
    }
    is_ok
}
