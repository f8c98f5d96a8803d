//! Compiling a spec's seccomp profile to a BPF program, caching that, and loading it.

mod arch;
mod bpf;
mod cache;
mod compact;
mod compile;
mod enosys;
mod filter;
mod new_syscalls;
mod profile;

pub use self::filter::Filter;
pub use self::profile::{unsupported_feature, validate};
