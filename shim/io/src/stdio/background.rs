//! Output from the background children of an exec that has exited.
//!
//! The exec's client receives it for a short time. After that it is read and discarded, because a
//! child that wrote to a closed pipe would be killed by SIGPIPE.

use std::os::fd::AsFd;
use std::time::Duration;

use tokio::sync::{oneshot, watch};

use super::source::{ReadOutcome, Source};

/// How long after an exec's exit such output is still delivered. dockerd waits equally long for the
/// streams to end (`Daemon.ProcessEvent`).
pub const DELIVERY_TIMEOUT: Duration = Duration::from_secs(2);
/// The pause between discarding reads. Without it, a child that floods the pipe would make the shim
/// use a whole CPU outside the container's limits.
const PAUSE: Duration = Duration::from_millis(10);

/// The state that lets an exec's output outlive the exec.
pub struct Background {
    /// Has a receiver for each stream that is delivering such output.
    pub delivering: watch::Sender<()>,
    discard: oneshot::Sender<Source>,
}

impl Background {
    /// `name` is the stream's name in messages.
    pub fn new(delivering: watch::Sender<()>, name: String) -> Self {
        let (discard, receiver) = oneshot::channel();
        tokio::task::spawn_local(async move {
            if let Ok(source) = receiver.await {
                discard_all(&source, &name).await;
            }
        });
        Self { delivering, discard }
    }

    /// Keeps the pipe of a finished stream open, discarding its data, until its last writer has
    /// closed.
    pub fn keep_open(self, source: &Source) {
        if !source.has_ended()
            && let Ok(copy) = source.as_fd().try_clone_to_owned().and_then(Source::new)
        {
            let _ = self.discard.send(copy);
        }
    }
}

async fn discard_all(source: &Source, name: &str) {
    let (mut chunk, mut has_warned) = (Vec::new(), false);
    loop {
        match source.read(&mut chunk) {
            Ok(ReadOutcome::Bytes(_)) => {
                if !std::mem::replace(&mut has_warned, true) {
                    log::warn!("{name} has ended, so what its children still write is dropped");
                }
                tokio::time::sleep(PAUSE).await;
            }
            Ok(ReadOutcome::WouldBlock) if source.readable().await.is_ok() => {}
            _ => return,
        }
    }
}
