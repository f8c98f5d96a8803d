//! The host's processes, and the daemons of the container managers among them.

pub mod cpu_counters;
pub mod daemon;
pub mod process;
pub mod subprocess;
