//! Chooses a container's CPUs.
//!
//! [`Topology`] and [`Locality`] describe the host, and are read from sysfs. [`allocate`] is a pure
//! function of those, the containers that are already placed and a [`CpuRequest`]. It returns an
//! [`Allocation`] or a [`Refusal`].
//!
//! For a reservation, `reserve` checks the rules, and `preferences` says which of the free CPUs to
//! try first. `best_fit` picks the best of those, and
//! `search` repeats that until every neighbour keeps a CPU. `keep` stays close to the CPUs that a
//! container has already, and `queue` says which CPUs are kept for those that wait.

mod allocate;
mod best_fit;
mod capacity;
mod core_kinds;
mod core_map;
mod devices;
mod explain;
pub mod huge_pages;
mod keep;
mod locality;
mod placement;
mod preferences;
mod queue;
mod refusal;
mod request;
mod reserve;
mod search;
#[cfg(test)]
mod tests;
mod topology;

pub use allocate::allocate;
pub use capacity::{count_reservable, system_cpus};
pub use devices::Device;
pub use explain::explain;
pub use locality::Locality;
pub use placement::{Allocation, Class, PlacedContainer, Placement, reserved_cpus};
pub use queue::{Waiter, kept_for_waiters};
pub use refusal::{Reason, Refusal};
pub use request::{Constraints, CpuRequest, Held};
pub use topology::Topology;
