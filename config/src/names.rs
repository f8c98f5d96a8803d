//! The names by which containerd finds berth.

/// The shim's executable.
pub const SHIM_BINARY: &str = "containerd-shim-berth-v2";
/// The `runtime_type` from which containerd derives that name.
pub const RUNTIME_TYPE: &str = "io.containerd.berth.v2";
