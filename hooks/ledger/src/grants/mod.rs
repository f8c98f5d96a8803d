//! The CPUs that kubelet has allocated to containers through `berth device-plugin`.
//!
//! A grant is a file under `state_dir`, which kubelet has mounted in its container. It promises a
//! number of CPUs for its pod's life; berth chooses them at each create. The device ids are counters.
//! `file` has the files, `presented` the check of a spec's mounts, and `plugin` what the plugin calls.

mod file;
mod plugin;
mod presented;

pub(crate) use self::file::{bind, unused_count};
pub(crate) use self::plugin::cpus_of_pods;
pub use self::plugin::{Allocation, follow_kubelet, grant, offer};
pub(crate) use self::presented::{Presented, presented};
