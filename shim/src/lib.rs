//! berth's containerd shim.
//!
//! One binary plays three parts. containerd runs it as a `command`, which forks the server. The
//! server answers `rpc` calls on one thread, keeps each `task`'s state and moves its `stdio`.
//! Whatever could block or would change the process runs in a `worker`, which places the
//! container, sets up its `cgroup` and has an `engine` launch it.
//!
//! A second binary is the operator's `tool`, which shows the node and reads the servers' `logs`.
//!
//! All `unsafe` code is in `sys`, but for one call into it.

mod bundle;
mod cgroup;
mod channel;
mod command;
mod engine;
mod fault;
#[cfg(test)]
#[path = "../../config/src/fuzz.rs"]
mod fuzz;
mod logger;
mod logs;
mod options;
mod program;
mod ready;
mod reaper;
mod rpc;
mod socket;
mod spec;
mod stdio;
#[allow(unsafe_code)]
mod sys;
mod task;
mod tool;
mod wire;
mod worker;

pub use command::main as shim_main;
pub use tool::main as tool_main;

/// The name of the shim's executable.
const BINARY: &str = "containerd-shim-berth-v2";
const RUNTIME: &str = "io.containerd.berth.v2";
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Whether a containerd namespace is dockerd's: `moby`, or `moby-UID.GID` with `userns-remap`.
fn is_dockers(namespace: &str) -> bool {
    namespace.split('-').next() == Some("moby")
}
