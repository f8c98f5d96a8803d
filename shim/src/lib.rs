//! berth's containerd shim, and the main function of its tool.
//!
//! The shim's binary plays four parts:
//!
//! - containerd runs it as a [`command`], which forks the server.
//! - The server answers `rpc` calls on its event loop, and keeps the state of each `task`.
//! - Whatever could block, or would change the process, runs in a `worker`. `worker/create.rs` is
//!   the whole of a create.
//! - Inside a container it is `berth-check`, in `check`.

mod check;
pub mod command;
pub mod compat;
mod docker;
mod exit;
mod metrics;
mod options;
mod reaper;
mod rpc;
mod socket;
mod status;
mod task;
pub mod tool;
mod wire;
mod worker;

#[doc(no_inline)]
pub use compat::*;
