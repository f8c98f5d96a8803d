//! Delivering a stream to a FIFO, in order and exactly once, whether or not it has a reader.
//!
//! A slow reader blocks the application. Without a reader, output fills the FIFO and then the
//! spool. After that it blocks or is dropped, as `logs.when_full` says. Under
//! `berth.log-slow=spool`, a slow reader counts as none.

use std::io;
use std::sync::Arc;

use berth_config::settings::{WhenFull, WhenSlow};

use super::dropped::{DroppedBytes, when_full_effect};
use super::fifo::Fifo;
use super::spool::Spool;
use super::warn_once::{RETRY_INTERVAL, WarnOnce};

pub struct FifoSink {
    pub fifo: Arc<Fifo>,
    when_full: WhenFull,
    when_slow: WhenSlow,
    /// The next bytes for the FIFO. After them come the spool, and then the marker for dropped
    /// bytes.
    head: Vec<u8>,
    spool: Option<Spool>,
    dropped: DroppedBytes,
    /// How much new output may be spooled during a replay: half of what has been replayed. So the
    /// application keeps running, and the replay still ends.
    credit: usize,
    warning: WarnOnce,
}

impl FifoSink {
    pub fn new(
        fifo: Arc<Fifo>,
        spool: Option<Spool>,
        when_full: WhenFull,
        when_slow: WhenSlow,
        name: String,
    ) -> Self {
        Self {
            fifo,
            when_full,
            when_slow,
            head: Vec::new(),
            spool,
            dropped: DroppedBytes::new(name),
            credit: 0,
            warning: WarnOnce::default(),
        }
    }

    /// Whether the application has to wait while the FIFO is full.
    pub fn waits_for_reader(&self) -> bool {
        self.when_slow == WhenSlow::Block && self.fifo.has_reader()
    }

    /// Whether older output or a marker must be written before any new output.
    pub fn has_backlog(&self) -> bool {
        self.backlog() > 0 || self.dropped.is_pending()
    }

    pub fn backlog(&self) -> u64 {
        self.head.len() as u64 + self.spool.as_ref().map_or(0, Spool::len)
    }

    pub fn dropped(&self) -> u64 {
        self.dropped.total()
    }

    /// Waits until some of the backlog can be written. Never returns if there is no backlog.
    pub async fn can_replay(&self) -> io::Result<()> {
        if !self.has_backlog() {
            std::future::pending::<()>().await;
        }
        self.fifo.wait_writable(self.fifo.has_reader()).await
    }

    /// Writes as much of the backlog as the FIFO accepts without blocking.
    pub fn replay(&mut self) -> io::Result<()> {
        while self.has_backlog() && self.fifo.has_room() {
            if self.head.is_empty() {
                self.head = match self.spool.as_mut().filter(|spool| spool.len() > 0) {
                    Some(spool) => match spool.pop() {
                        Err(error) if self.when_full == WhenFull::Drop => {
                            log::warn!("{}: the spool cannot be read: {error}", self.dropped.name);
                            self.dropped.add(spool.clear() as usize);
                            continue;
                        }
                        popped => popped?,
                    },
                    None => self
                        .dropped
                        .marker()
                        .inspect(|_| self.dropped.clear_pending())
                        .unwrap_or_default(),
                };
            }
            let Some(count) = self.fifo.write(&self.head)? else { break };
            self.head.drain(..count);
            self.credit += count / 2;
        }
        if !self.has_backlog() {
            self.head = Vec::new();
            self.credit = 0;
        }
        Ok(())
    }

    /// Advances `output` past what has been written, spooled or dropped, which is all of it unless
    /// this fails.
    pub async fn send(&mut self, output: &mut &[u8]) -> io::Result<()> {
        while !output.is_empty() {
            self.replay()?;
            if !self.has_backlog()
                && let Some(count) = self.fifo.write(output)?
            {
                *output = &output[count..];
                continue;
            }
            let is_reader_absent = !self.fifo.has_reader();
            let may_spool = is_reader_absent || self.when_slow == WhenSlow::Spool;
            let room =
                self.spool.as_ref().filter(|_| !self.dropped.is_pending()).map_or(0, Spool::room);
            let most =
                if may_spool { output.len() } else { self.credit.min(room).min(output.len()) };
            // Behind a reader that stays slow, each chunk that it reads would otherwise end one gap.
            let is_in_gap = !is_reader_absent
                && self.dropped.is_pending()
                && self.spool.as_ref().is_some_and(|it| (it.room() as u64) < it.len());
            let spooled = self.spool(&output[..if is_in_gap { 0 } else { most }]);
            match spooled {
                Some(count @ 1..) => {
                    (*output, self.credit) = (&output[count..], self.credit.saturating_sub(count));
                }
                _ if may_spool && self.when_full == WhenFull::Drop => {
                    self.dropped.add(std::mem::take(output).len());
                }
                Some(0) => self.fifo.wait_writable(!is_reader_absent).await?,
                None => {
                    tokio::time::timeout(RETRY_INTERVAL, self.fifo.wait_writable(!is_reader_absent))
                        .await
                        .unwrap_or(Ok(()))?
                }
            }
        }
        Ok(())
    }

    /// Spools any pending marker and as much of `output` as fits. Returns the number of bytes of
    /// `output` that were spooled, or `None` if the disk write failed.
    fn spool(&mut self, output: &[u8]) -> Option<usize> {
        let Some(spool) = self.spool.as_mut().filter(|_| !output.is_empty()) else {
            return Some(0);
        };
        let marker = self.dropped.marker().unwrap_or_default();
        let stored = spool.push(&marker, output);
        let count = stored.as_ref().ok().copied();
        let pushed = stored.and_then(|count| match count {
            0 => Err(io::Error::other("logs.spool is full")),
            _ => Ok(()),
        });
        let consequence = || {
            format!(
                "{}: {} until the container manager reads it: spool in {:?}",
                self.dropped.name,
                when_full_effect(self.when_full),
                spool.dir()
            )
        };
        if self.warning.check(pushed, consequence) {
            self.dropped.clear_pending();
        }
        count
    }
}
