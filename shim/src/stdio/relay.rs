//! Delivering a stream to a FIFO, in order and once, whether its reader is there or not.
//!
//! A slow reader holds the application back. For an absent one, output fills the FIFO, then the
//! spool, and then waits or is dropped.

use std::io;
use std::rc::Rc;

use berth_config::WhenFull;

use super::disk::{self, Complaint};
use super::fifo::Fifo;
use super::gap::{Gap, fate};
use super::spool::Spool;

pub struct Relay {
    pub fifo: Rc<Fifo>,
    when_full: WhenFull,
    /// What goes into the FIFO next. The spool follows it, and the gap follows that.
    head: Vec<u8>,
    spool: Option<Spool>,
    gap: Gap,
    /// How much new output may join the spool while that is being replayed: half of what has left
    /// it. So the application keeps running, and the replay still ends.
    credit: usize,
    complaint: Complaint,
}

impl Relay {
    pub fn new(fifo: Rc<Fifo>, spool: Option<Spool>, when_full: WhenFull, name: String) -> Self {
        let (head, credit, complaint) = Default::default();
        Self { fifo, when_full, head, spool, gap: Gap::new(name), credit, complaint }
    }

    /// Whether something is due before any new output.
    pub fn has_backlog(&self) -> bool {
        self.backlog() > 0 || self.gap.is_open()
    }

    pub fn backlog(&self) -> u64 {
        self.head.len() as u64 + self.spool.as_ref().map_or(0, Spool::len)
    }

    pub fn dropped(&self) -> u64 {
        self.gap.total()
    }

    /// Returns when some of the backlog can be moved; never, if there is none.
    pub async fn can_replay(&self) -> io::Result<()> {
        if !self.has_backlog() {
            std::future::pending::<()>().await;
        }
        self.fifo.changed(self.fifo.has_reader()).await
    }

    /// Moves as much of the backlog as the FIFO takes now.
    pub async fn replay(&mut self) -> io::Result<()> {
        while self.has_backlog() && self.fifo.has_room() {
            if self.head.is_empty() {
                self.head = match self.spool.as_mut().filter(|spool| spool.len() > 0) {
                    Some(spool) => match spool.pop().await {
                        Err(error) if self.when_full == WhenFull::Drop => {
                            log::warn!("{}: the spool cannot be read: {error}", self.gap.name);
                            self.gap.widen(spool.clear() as usize);
                            continue;
                        }
                        popped => popped?,
                    },
                    None => self.gap.mark().inspect(|_| self.gap.close()).unwrap_or_default(),
                };
            }
            let Some(count) = self.fifo.write(&self.head)? else { break };
            self.head.drain(..count);
            self.credit += count / 2;
        }
        if !self.has_backlog() {
            (self.head, self.credit) = Default::default();
        }
        Ok(())
    }

    /// Advances `output` past what has been written, spooled or dropped, which is all of it unless
    /// this fails.
    pub async fn send(&mut self, output: &mut &[u8]) -> io::Result<()> {
        while !output.is_empty() {
            self.replay().await?;
            if !self.has_backlog()
                && let Some(count) = self.fifo.write(output)?
            {
                *output = &output[count..];
                continue;
            }
            let is_away = !self.fifo.has_reader();
            let room = self.spool.as_ref().filter(|_| !self.gap.is_open()).map_or(0, Spool::room);
            let most = if is_away { output.len() } else { self.credit.min(room).min(output.len()) };
            let spooled = self.spool(&output[..most]).await;
            match spooled {
                Some(count @ 1..) => {
                    (*output, self.credit) = (&output[count..], self.credit.saturating_sub(count));
                }
                _ if is_away && self.when_full == WhenFull::Drop => {
                    self.gap.widen(std::mem::take(output).len());
                }
                Some(0) => self.fifo.changed(!is_away).await?,
                None => tokio::time::timeout(disk::RETRY, self.fifo.changed(!is_away))
                    .await
                    .unwrap_or(Ok(()))?,
            }
        }
        Ok(())
    }

    /// Spools what there is room for, after the mark of any gap. `None` if the disk has failed.
    async fn spool(&mut self, output: &[u8]) -> Option<usize> {
        let Some(spool) = self.spool.as_mut().filter(|_| !output.is_empty()) else {
            return Some(0);
        };
        let mark = self.gap.mark().unwrap_or_default();
        let count = output.len().min(spool.room().saturating_sub(mark.len()));
        let pushed = match count {
            0 => Err(io::Error::other("logs.spool is used up")),
            _ => spool.push([&mark, &output[..count]].concat()).await,
        };
        let consequence = || {
            format!(
                "{}: {} until the engine reads it: spool in {:?}",
                self.gap.name,
                fate(self.when_full),
                spool.dir()
            )
        };
        if self.complaint.note(pushed, consequence) {
            self.gap.close();
            return Some(count);
        }
        (count == 0).then_some(0)
    }
}
