//! A process's standard streams, moved by the server's own event loop.
//!
//! The process gets pipes or a terminal, never the engine's FIFOs. That keeps it writing through an
//! engine's restart, and lets the server end a stream that some background child still holds.
//!
//! They are opened before the process exists, and become its `streams` when it does. Each `output`
//! reads a `source`. It hands the bytes to a `relay`, for the engine's `fifo` and the `spool`
//! behind that, and to a `scribe` for each file.

mod background;
mod disk;
mod fifo;
mod gap;
mod input;
mod logger;
mod open;
mod output;
mod pace;
mod progress;
mod relay;
mod scribe;
mod source;
mod spool;
mod streams;
mod target;

use std::os::fd::OwnedFd;

use serde::{Deserialize, Serialize};

pub use self::logger::Owner;
pub use self::open::Endpoints;
pub use self::progress::Tally;
pub use self::streams::Streams;

/// The process's ends of stdin, stdout and stderr. It gets the null device for a missing one.
pub type ChildEnds = [Option<OwnedFd>; 3];

/// A terminal's size in characters.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct WindowSize {
    pub rows: u16,
    pub columns: u16,
}
