//! The Linux interfaces that berth's crates share, and the logger of its three programs.
//!
//! The modules that allow `unsafe` wrap system calls for which no dependency has a safe function.
//! The only `unsafe` code outside them is one call of [`process::close_all_but`] in `berth-engine`,
//! one registration of a descriptor with tokio in `berth-io`, and the name of the shim's `main`.

#[allow(unsafe_code)]
pub mod affinity;
#[allow(unsafe_code)]
pub mod attributes;
#[allow(unsafe_code)]
pub mod bpf;
mod channel;
pub mod cpu_mask;
mod dir_watch;
#[allow(unsafe_code)]
pub mod entry;
mod errno;
pub mod failpoint;
pub mod files;
pub mod interrupts;
pub mod lock;
pub mod logger;
#[allow(unsafe_code)]
pub mod loop_device;
#[allow(unsafe_code)]
pub mod mount;
pub mod poll;
mod proc_stat;
#[allow(unsafe_code)]
pub mod process;
pub mod program;

pub use affinity::online_cpus;
pub use channel::Channel;
pub use dir_watch::DirWatch;
pub use errno::{describe, describe_one};
pub use proc_stat::{ProcStat, sees_kernel_threads, start_time};
