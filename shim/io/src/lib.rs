//! A container process's standard streams, and the log files that berth writes from them.
//!
//! - [`Endpoints::open`] opens the container manager's side before the process exists.
//! - [`OpenedStreams::connect`] starts copying, on the threads of [`blocking`].
//! - [`Streams::drain`] delays the report of an exit until the output has been delivered.
//! - [`logs`] writes, rotates and reads log files.
//! - [`blocking`] keeps every call that may block off the caller's event loop.
//!
//! The caller reaps all children, so a `binary://` logger is watched through its [`Reaper`].

pub mod blocking;
mod error;
pub mod logs;
#[expect(unsafe_code, reason = "tokio has no safe way to register a borrowed descriptor")]
mod ready;
mod reaper;
mod stdio;
mod stream_fd;

pub use error::Error;
pub use ready::ready;
pub use reaper::{ChildProcess, Reaper};
pub use stdio::{
    ChildFds, Client, Endpoints, LoggerContext, OpenedStreams, StreamCounters, Streams, WindowSize,
};
pub use stream_fd::StreamFd;
