//! A process's standard streams, copied on the threads of [`blocking`](crate::blocking).
//!
//! The process gets pipes or a terminal, never the container manager's FIFOs. So it can keep
//! writing while the manager restarts, and the shim can end a stream that a background child holds
//! open.
//!
//! `endpoints` opens each `destination` before the process exists, and `streams` connects them once
//! it does. Each `output` reads a `source` and passes the bytes to its sinks: a `fifo_sink`, which
//! overflows into a `spool` while the `fifo` has no reader, and a `file_sink` for each file.
//! `drain` says how long an exit and a delete wait for them.

mod background;
mod batching;
mod binary_logger;
mod destination;
mod drain;
mod dropped;
mod endpoints;
mod fifo;
mod fifo_sink;
mod file_sink;
mod flag;
mod input;
mod output;
mod progress;
mod source;
mod spool;
mod streams;
mod terminal;
mod warn_once;
mod window_size;

pub use binary_logger::LoggerContext;
pub use drain::Client;
pub use endpoints::{ChildFds, Endpoints, OpenedStreams};
pub use progress::StreamCounters;
pub use streams::Streams;
pub use window_size::WindowSize;
