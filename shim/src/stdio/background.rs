//! The output of the children that an exec leaves running.
//!
//! Its client gets that for a short while. After that it is read and dropped, since a child that
//! wrote to a closed pipe would die of it.

use std::os::fd::AsFd;
use std::time::Duration;

use tokio::sync::{oneshot, watch};

use super::source::{Got, Source};

/// How long after an exec's exit its stream stays open for them. dockerd waits as long for its end.
pub const DELIVERY: Duration = Duration::from_secs(2);
/// Keeps a child that floods the pipe from using up a CPU outside its container's limits.
const PAUSE: Duration = Duration::from_millis(10);

/// What an exec's output needs in order to outlive the exec.
pub struct Background {
    /// Has a receiver for each stream that is delivering such output.
    pub delivering: watch::Sender<()>,
    discard: oneshot::Sender<Source>,
}

impl Background {
    /// `name` is what to call the stream in a message.
    pub fn new(delivering: watch::Sender<()>, name: String) -> Self {
        let (discard, handed) = oneshot::channel();
        tokio::task::spawn_local(async move {
            if let Ok(source) = handed.await {
                discard_all(&source, &name).await;
            }
        });
        Self { delivering, discard }
    }

    /// Keeps the pipe of a stream that has ended open, until its last writer has gone.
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
            Ok(Got::Bytes(_)) => {
                if !std::mem::replace(&mut has_warned, true) {
                    log::warn!("{name} has ended, so what its children still write is dropped");
                }
                tokio::time::sleep(PAUSE).await;
            }
            Ok(Got::Nothing) if source.readable().await.is_ok() => {}
            _ => return,
        }
    }
}
