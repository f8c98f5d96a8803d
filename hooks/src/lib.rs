//! `berth-hook`: berth's placement as OCI hooks, for container managers other than containerd.
//!
//! [`program::main`] is the program. Its stages are `precreate`, `create-runtime` and `poststop`, and
//! `berth-ledger` does their work. All else that this crate exports is in [`compat`].

pub mod compat;
mod create_runtime;
mod poststop;
mod precreate;
pub mod program;
mod stage;

#[doc(no_inline)]
pub use compat::*;
