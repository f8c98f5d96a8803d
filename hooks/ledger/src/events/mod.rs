//! Who had which CPUs when, and who was refused.
//!
//! No container waits for the disk of `logs.dir`. An event is first queued under `state_dir`, and a
//! detached process then appends it to the log. A reader sees both.

mod event;
mod log_file;
mod queue;
mod refusals;
#[cfg(test)]
mod tests;
mod writer;

pub use self::event::{Event, Kind};
pub use self::log_file::{paths, read};
pub(crate) use self::queue::queue;
pub use self::queue::queued;
pub use self::refusals::{count_refusals, record_refusal};
pub use self::writer::run_writer;
