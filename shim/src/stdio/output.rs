//! One output stream from start to end.

use std::io;
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::background::{self, Background};
use super::disk::{self, Complaint};
use super::pace::Pace;
use super::progress::Progress;
use super::relay::Relay;
use super::scribe::Scribe;
use super::source::{CHUNK_BYTES, Got, Source};

/// How long a process's exit waits for what its background children write.
const LINGER: Duration = Duration::from_millis(250);
/// More than any terminal holds.
const TERMINAL_BYTES: usize = 1 << 20;
/// After this many moves in a row, the other streams and the RPCs get their turn.
const MOVES_PER_TURN: u32 = 8;

pub struct Output {
    source: Source,
    relay: Option<Relay>,
    scribes: Vec<Scribe>,
    progress: Rc<Progress>,
    pace: Pace,
    /// Read from the source, and being delivered.
    chunk: Vec<u8>,
    complaint: Complaint,
    /// What to call it in a message.
    name: String,
    /// Only for an exec's pipe. Init's children are killed, and a terminal's are hung up.
    background: Option<Background>,
}

impl Output {
    pub fn new(
        source: Source,
        relay: Option<Relay>,
        scribes: Vec<Scribe>,
        pace: Pace,
        name: String,
        background: Option<Background>,
    ) -> Self {
        let progress = Rc::new(Progress::new(relay.as_ref().map(|relay| &relay.fifo)));
        Self {
            source,
            relay,
            scribes,
            progress,
            pace,
            chunk: Vec::new(),
            complaint: Complaint::default(),
            name,
            background,
        }
    }

    pub fn progress(&self) -> Rc<Progress> {
        Rc::clone(&self.progress)
    }

    /// Copies until the stream has been delivered whole. `exited` comes to hold the time of the
    /// process's exit, and is dropped when the exit need wait no longer.
    pub async fn run(mut self, mut exited: watch::Receiver<Option<Instant>>) {
        self.copy(&mut exited, LINGER).await;
        if !self.source.is_pipe {
            self.source.close();
        }
        if let Some(background) = self.background.as_ref().filter(|_| !self.source.has_ended()) {
            let _delivering = background.delivering.subscribe();
            self.write_files(true).await;
            self.drain_relay().await;
            let (_sender, mut since) = watch::channel(*exited.borrow());
            drop(exited);
            self.copy(&mut since, background::DELIVERY).await;
            return self.finish().await;
        }
        self.finish().await;
    }

    async fn finish(&mut self) {
        self.write_files(true).await;
        self.note_losses();
        for scribe in std::mem::take(&mut self.scribes) {
            scribe.close().await;
        }
        self.drain_relay().await;
    }

    async fn drain_relay(&mut self) {
        if let Some(relay) = &mut self.relay {
            while !recover(&mut self.complaint, &self.name, drain(relay, &self.progress).await)
                .await
            {}
        }
    }

    /// Returns at the stream's end, or with all that was written until `linger` after the exit.
    async fn copy(&mut self, exited: &mut watch::Receiver<Option<Instant>>, linger: Duration) {
        // CRI waits for the end of the stream before it deletes, so a background child cannot be
        // left to keep it open. This is how much remains of what was written in time.
        let mut due: Option<usize> = None;
        let mut moves = 0_u32;
        while due != Some(0) {
            let cutoff = exited.borrow_and_update().map(|at| at + linger);
            if due.is_none() && cutoff.is_some_and(|cutoff| cutoff <= Instant::now()) {
                due =
                    Some(if self.source.is_pipe { self.source.backlog() } else { TERMINAL_BYTES });
                continue;
            }
            let got = self.step().await;
            self.note_losses();
            let step = match got {
                Ok(Got::Bytes(count)) => {
                    self.progress.count(count);
                    self.pace.count(count, &self.source, self.relay.as_ref().map(|it| &*it.fifo));
                    due = due.map(|due| due.saturating_sub(count));
                    moves += 1;
                    // A busy writer never lets its pipe be seen empty.
                    let has_paused = count < CHUNK_BYTES && self.pace.pause().await;
                    if !has_paused && moves.is_multiple_of(MOVES_PER_TURN) {
                        tokio::task::yield_now().await;
                    }
                    Ok(())
                }
                Ok(Got::Nothing) if due.is_none() => self.wait(exited, cutoff).await,
                Ok(Got::Nothing | Got::End) => break,
                Err(error) => Err(error),
            };
            recover(&mut self.complaint, &self.name, step).await;
        }
    }

    async fn step(&mut self) -> io::Result<Got> {
        if let Some(relay) = &mut self.relay {
            relay.replay().await?;
            while self.source.is_pipe && self.scribes.is_empty() && !relay.has_backlog() {
                match relay.fifo.splice(&self.source, usize::MAX >> 1)? {
                    Some(0) => return Ok(Got::End),
                    Some(count) => return Ok(Got::Bytes(count)),
                    // With the FIFO full, splice does not tell of the source's end.
                    None if self.source.backlog() == 0 => match self.source.has_ended() {
                        true => return Ok(Got::End),
                        false => return Ok(Got::Nothing),
                    },
                    None if relay.fifo.has_reader() => relay.fifo.changed(true).await?,
                    None => break,
                }
            }
        }
        let got = self.source.read(&mut self.chunk)?;
        if let Got::Bytes(_) = got {
            self.scribes.iter_mut().for_each(|scribe| scribe.take(&self.chunk));
            self.write_files(false).await;
            if let Some(relay) = &mut self.relay {
                let mut rest = &self.chunk[..];
                while !recover(&mut self.complaint, &self.name, relay.send(&mut rest).await).await {
                }
            }
        }
        self.chunk.clear();
        Ok(got)
    }

    fn note_losses(&self) {
        let by_files = self.scribes.iter().map(Scribe::dropped);
        self.progress.set_dropped(by_files.chain(self.relay.as_ref().map(Relay::dropped)).sum());
        self.progress.set_spooled(self.relay.as_ref().map_or(0, Relay::backlog));
    }

    /// Returns when there may be something to do. While nothing is pending, that takes no timer.
    async fn wait(
        &mut self,
        exited: &mut watch::Receiver<Option<Instant>>,
        cutoff: Option<Instant>,
    ) -> io::Result<()> {
        if self.pace.pause().await {
            return Ok(());
        }
        self.chunk = Vec::new();
        self.scribes.iter_mut().for_each(Scribe::rest);
        let flush = self.scribes.iter().filter_map(Scribe::due).min();
        tokio::select! {
            readable = self.source.readable() => return readable,
            changed = can_replay(&self.relay) => return changed,
            Ok(()) = exited.changed() => return Ok(()),
            () = sleep_until(cutoff.unwrap_or_else(Instant::now)), if cutoff.is_some() => return Ok(()),
            () = sleep_until(flush.unwrap_or_else(Instant::now)), if flush.is_some() => {}
        }
        self.write_files(true).await;
        Ok(())
    }

    /// The spool is replayed while a file waits for room: it may be what has filled the disk.
    async fn write_files(&mut self, flush: bool) {
        for scribe in &mut self.scribes {
            while !scribe.write(flush).await {
                let retry = Instant::now() + disk::RETRY;
                while Instant::now() < retry
                    && let Ok(Ok(())) = timeout_at(retry, can_replay(&self.relay)).await
                    && let Some(relay) = &mut self.relay
                    && relay.replay().await.is_ok()
                {}
                sleep_until(retry).await;
            }
        }
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        let relayed = self.relay.as_ref().map_or(0, |relay| relay.backlog() + relay.fifo.unread());
        let in_hand =
            self.scribes.iter().map(Scribe::backlog).fold(self.chunk.len() as u64, u64::max);
        let bytes = self.source.backlog() as u64 + in_hand + relayed;
        if bytes > 0 {
            log::warn!(
                "{} was closed with {bytes} bytes of output that nobody had read",
                self.name
            );
        }
        if let Some(background) = self.background.take() {
            background.keep_open(&self.source);
        }
        self.progress.finish();
    }
}

async fn can_replay(relay: &Option<Relay>) -> io::Result<()> {
    match relay {
        Some(relay) => relay.can_replay().await,
        None => std::future::pending().await,
    }
}

async fn drain(relay: &mut Relay, progress: &Progress) -> io::Result<()> {
    while relay.has_backlog() {
        relay.can_replay().await?;
        relay.replay().await?;
        progress.set_spooled(relay.backlog());
    }
    relay.fifo.spent().await;
    Ok(())
}

/// No error ends a stream: the shortage of descriptors or memory behind it may pass. Returns
/// whether there was none.
async fn recover(complaint: &mut Complaint, name: &str, result: io::Result<()>) -> bool {
    let is_fine =
        complaint.note(result, || format!("{name}: output is held until it can be moved"));
    if !is_fine {
        sleep(disk::RETRY).await;
    }
    is_fine
}
