//! Output from the background children of an exec that has exited.
//!
//! The exec's client receives it for a short time. After that it is read and discarded, because a
//! child that wrote to a closed pipe would be killed by SIGPIPE.

use std::time::Duration;

use super::source::{ReadOutcome, Source};
use crate::blocking;

/// How long after an exec's exit such output is still delivered. dockerd waits equally long for the
/// streams to end (`Daemon.ProcessEvent`).
pub const DELIVERY_TIMEOUT: Duration = Duration::from_secs(2);
/// The pause between discarding reads. Without it, a child that floods the pipe would make the shim
/// use a whole CPU outside the container's limits.
const PAUSE: Duration = Duration::from_millis(10);

/// Keeps the pipe of a finished stream open, discarding its data, until its last writer has closed.
/// `name` is the stream's name in messages.
pub fn keep_open(source: &Source, name: String) {
    if !source.has_ended()
        && let Ok(copy) = source.try_clone()
    {
        blocking::spawn(discard_all(copy, name)).detach();
    }
}

async fn discard_all(mut source: Source, name: String) {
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
