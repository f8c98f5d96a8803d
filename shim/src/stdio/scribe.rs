//! Delivering a stream to a file: the engine's, or one of berth's logs.

use std::fs::File;
use std::io::{self, Write};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use berth_config::WhenFull;
use tokio::time::Instant;

use super::disk::{self, Complaint};
use super::gap::{Gap, fate};
use crate::logs::{Recorder, Stream};

/// How long an unfinished line waits for its end before it is recorded as a part.
const FLUSH_AFTER: Duration = Duration::from_secs(1);

pub enum Book {
    /// A file that is appended to as it is.
    Plain(File),
    /// Shared with the container's other stream.
    Log(Arc<Mutex<Recorder>>, Stream),
}

pub struct Scribe {
    when_full: WhenFull,
    desk: Desk,
    complaint: Complaint,
    has_written: bool,
    /// When what it is behind with is to be flushed.
    due: Option<Instant>,
}

/// What the disk's thread works on.
#[derive(Default)]
struct Desk {
    book: Option<Book>,
    /// An unfinished line, or what a failure has left.
    unwritten: Vec<u8>,
    gap: Gap,
}

impl Scribe {
    pub fn new(book: Book, name: String, when_full: WhenFull) -> Self {
        let desk = Desk { book: Some(book), unwritten: Vec::new(), gap: Gap::new(name) };
        Self { when_full, desk, complaint: Complaint::default(), has_written: false, due: None }
    }

    /// When it should be flushed, if that would have something to write.
    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    pub fn backlog(&self) -> u64 {
        self.desk.unwritten.len() as u64
    }

    pub fn dropped(&self) -> u64 {
        self.desk.gap.total()
    }

    pub fn take(&mut self, output: &[u8]) {
        self.desk.unwritten.extend_from_slice(output);
    }

    /// Writes or drops what it has taken, but for an unfinished line that is not to be flushed.
    /// Returns false if some of it is held for another attempt.
    pub async fn write(&mut self, flush: bool) -> bool {
        if !self.is_behind() {
            return true;
        }
        self.has_written = true;
        let before = self.backlog();
        let written = disk::run(&mut self.desk, move |desk| desk.write(flush)).await;
        let consequence =
            || format!("{} until {} can be written", fate(self.when_full), self.desk.gap.name);
        let is_written = self.complaint.note(written, consequence);
        if !is_written && self.when_full == WhenFull::Drop {
            self.desk.gap.widen(std::mem::take(&mut self.desk.unwritten).len());
        }
        // A line that grows stays as old as its beginning.
        let same_line = self.due.filter(|_| !flush && self.backlog() == before);
        self.due = self.is_behind().then(|| same_line.unwrap_or(Instant::now() + FLUSH_AFTER));
        is_written || self.when_full == WhenFull::Drop
    }

    /// Gives back memory while no output comes.
    pub fn rest(&mut self) {
        self.desk.unwritten.shrink_to_fit();
    }

    /// Returns when the file has been closed.
    pub async fn close(mut self) {
        match self.desk.book.take() {
            // There is nothing to write back, which spares a silent exec the thread.
            Some(Book::Plain(_)) if !self.has_written => {}
            book => disk::once(|| drop(book)).await,
        }
    }

    fn is_behind(&self) -> bool {
        self.backlog() > 0 || self.desk.gap.is_open()
    }
}

impl Drop for Scribe {
    fn drop(&mut self) {
        disk::discard(self.desk.book.take());
    }
}

impl Desk {
    fn write(&mut self, flush: bool) -> io::Result<()> {
        let Some(book) = &mut self.book else { return Ok(()) };
        if let Some(mark) = self.gap.mark() {
            book.write(&mut &mark[..], true)?;
            self.gap.close();
        }
        let mut rest = &self.unwritten[..];
        let written = book.write(&mut rest, flush);
        self.unwritten.drain(..self.unwritten.len() - rest.len());
        written
    }
}

impl Book {
    /// Advances `output` past what has been written.
    fn write(&mut self, output: &mut &[u8], flush: bool) -> io::Result<()> {
        match self {
            Self::Log(recorder, stream) => recorder
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .write(*stream, output, flush),
            Self::Plain(file) => {
                while !output.is_empty() {
                    match file.write(output)? {
                        0 => return Err(io::ErrorKind::WriteZero.into()),
                        count => *output = &output[count..],
                    }
                }
                Ok(())
            }
        }
    }
}
