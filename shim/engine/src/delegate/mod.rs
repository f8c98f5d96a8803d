//! The delegate engine: runc, crun, or any runtime with their command line.
//!
//! The runtime gets the injected spec and the server's pipes. It builds the cgroup, creates init and
//! runs the hooks. Signals, pauses, updates and statistics go straight to the kernel, as with the
//! native engine, so they cost no execution of the runtime.

mod checkpoint;
mod command;
mod engine;

pub use self::checkpoint::{checkpoint_native, remove_runc_state};
pub use self::engine::{Delegate, features};
