//! One output stream from start to end, and how long its process's exit waits for it.
//!
//! Engines stop reading soon after they learn of an exit, and CRI waits for the end of the stream
//! before it deletes. So the stream is ended here, and the exit is held until the reader has taken
//! the last byte, but never for a reader that has stopped reading.

use std::rc::Rc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::copy::{Copier, Source, Until};
use super::sink::Sink;

/// How long background children may go on writing after the process has exited.
const LINGER: Duration = Duration::from_millis(250);
/// How long the exit waits for a reader that is there but takes nothing.
const STALL: Duration = Duration::from_secs(5);
/// The same when there is no reader, or when the process was killed.
const BRIEF_STALL: Duration = Duration::from_millis(500);
const CHECK_EVERY: Duration = Duration::from_millis(50);

/// What has happened to the process.
#[derive(Debug, Clone, Copy, Default)]
pub struct Ending {
    pub exited: bool,
    pub hurried: bool,
}

/// Copies until the stream has been delivered whole. `ending` is dropped to release the exit.
pub async fn deliver(source: Source, sink: Sink, mut ending: watch::Receiver<Ending>) {
    let sink = Rc::new(sink);
    let mut stream =
        Stream { copier: Copier::new(source, Rc::clone(&sink)), sink: Rc::clone(&sink) };
    tokio::select! {
        biased;
        () = stream.copy(Until::End) => {}
        () = linger(&mut ending) => {}
    }
    let rest = stream.finish();
    tokio::pin!(rest);
    tokio::select! {
        biased;
        () = &mut rest => {}
        () = patience(&sink, ending) => rest.await,
    }
}

struct Stream {
    copier: Copier,
    sink: Rc<Sink>,
}

impl Stream {
    async fn copy(&mut self, until: Until) {
        if let Err(error) = self.copier.copy(until).await {
            log::error!("an output stream has failed: {error}");
        }
    }

    /// A FIFO forgets its content when its last writer and reader have gone, so ours stays open
    /// until it is empty. The kernel signals only that it is no longer full, hence the timer.
    async fn finish(&mut self) {
        self.copy(Until::CaughtUp).await;
        let mut pause = Duration::from_millis(1);
        while self.sink.unread() > 0 {
            sleep(pause).await;
            let longest = if self.sink.is_deserted() { BRIEF_STALL } else { CHECK_EVERY };
            pause = longest.min(pause * 2);
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let bytes = self.copier.backlog() as u64 + self.sink.unread();
        if bytes > 0 {
            log::warn!("a stream was closed with {bytes} bytes of output that nobody had read");
        }
    }
}

async fn linger(ending: &mut watch::Receiver<Ending>) {
    let _ = ending.wait_for(|ending| ending.exited).await;
    sleep(LINGER).await;
}

/// Returns when the process has exited and its reader has made no progress for too long.
async fn patience(sink: &Sink, mut ending: watch::Receiver<Ending>) {
    let _ = ending.wait_for(|ending| ending.exited).await;
    let (mut delivered, mut since) = (sink.delivered(), Instant::now());
    loop {
        sleep(CHECK_EVERY).await;
        let is_brief = ending.borrow().hurried || sink.is_deserted();
        if sink.delivered() != delivered {
            (delivered, since) = (sink.delivered(), Instant::now());
        } else if since.elapsed() >= if is_brief { BRIEF_STALL } else { STALL } {
            return;
        }
    }
}
