//! The native engine, which creates container processes by forking, without a runtime binary.
//!
//! `spawn` forks a process into the container's cgroup and namespaces. There `init` sets up the
//! container, whereas `exec` joins one that is running. Both then go through `confine`, which drops
//! privileges, waits on the start socket and executes the program.
//!
//! Comments name the corresponding functions of runc 1.4.

mod attributes;
mod confine;
mod console;
mod credentials;
mod engine;
mod exec;
mod init;
mod namespaces;
mod program;
mod role;
mod rootfs;
mod seccomp;
mod spawn;
mod support;
mod sync;
mod sysctl;

pub use self::engine::Native;
pub use self::support::{features, kernel_is_too_old, unsupported_feature, validate};
