//! Short-lived processes that do what the server must not: wait for locks, mount, run hooks and
//! enter containers.
//!
//! A worker is a new execution of the sealed binary, so it has none of the server's memory or
//! descriptors. It takes one [`Job`] on its standard input, answers and exits. `client` is the
//! server's side, and `serve` the worker's.

mod client;
mod create;
mod delete;
mod exec;
mod job;
mod jobs;
pub mod recover;
mod resize;
mod seal;
mod serve;
mod update;

pub use self::client::{Launched, Workers};
pub use self::delete::delete;
pub use self::job::{ACTION, Create, Created, Exec, Job};
pub use self::jobs::Jobs;
pub use self::serve::serve;
