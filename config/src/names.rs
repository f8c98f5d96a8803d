//! The names by which containerd and its clients find berth.

/// The shim's executable.
pub const SHIM_BINARY: &str = "containerd-shim-berth-v2";
/// The `runtime_type` from which containerd derives that name.
pub const RUNTIME_TYPE: &str = "io.containerd.berth.v2";
/// The command of an exec for which berth runs its own HTTP or TCP check.
pub const CHECK_COMMAND: &str = "berth-check";
/// The extended resource that `berth device-plugin` offers.
pub const CORES_RESOURCE: &str = "berth.local/cores";
/// Where the device plugin has a grant mounted in its container.
pub const GRANT_DESTINATION: &str = "/dev/berth-cores";
