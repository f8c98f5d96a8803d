//! Which devices a container may use: the devices controller on v1, and an eBPF program on v2.

mod bpf;
mod policy;
mod restrict;
pub mod scope;

pub use self::policy::DevicePolicy;
