//! Log files: berth's own and Nomad's. Everything here blocks, and needs no event loop.
//!
//! A [`LogConfig`] says which files a container gets. `writer.rs` encodes its output in one of the
//! `formats/` and appends it to numbered files (`rotation.rs`), in a directory of berth's
//! (`directory.rs`) or of Nomad's (`nomad.rs`). [`list_dirs`] finds berth's directories, and a
//! [`LogReader`] reads the output back.
//!
//! A format has an `Encoder` and a `decode`, and each of its records ends at its only newline. Files
//! do not name their format, so `formats/dispatch.rs` must be able to tell it from a record alone.
//! docs/architecture.md lists the files that a new one changes.

mod config;
mod directory;
mod formats;
mod nomad;
mod reader;
mod rotation;
mod stream;
#[cfg(test)]
mod tests;
mod writer;

pub use config::LogConfig;
pub use directory::{LogDir, list_dirs};
pub(crate) use directory::{create_dir, prune};
pub use formats::format_time;
pub use reader::{Fragment, LogReader, ReadOptions};
pub use stream::Stream;
pub(crate) use writer::LogWriter;
