//! The lifecycle of the containers and processes that a server holds.
//!
//! The [`Registry`] owns it: which containers exist or are expected, and so how long the server
//! lives. Each `Container` changes the [`Phase`] of its processes and publishes their events.

mod bundle_state;
mod cancellation;
mod container;
mod counters;
mod events;
mod exec;
mod exit;
mod kill;
mod lifetime;
mod oom;
mod phase;
mod process;
mod registry;
mod shared;

pub use self::container::CreateTask;
pub use self::events::Events;
pub use self::phase::Phase;
pub use self::registry::Registry;
pub use self::shared::Shared;
