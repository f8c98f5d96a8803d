//! The containers and processes that a server holds, and their lives.

mod container;
mod events;
mod oom;
mod phase;
mod process;
mod reaper;
mod registry;

use std::rc::Rc;

pub use self::container::Container;
pub use self::events::Events;
pub use self::phase::{Exit, Phase};
pub use self::reaper::{Child, Reaper};
pub use self::registry::Registry;
use crate::worker::Workers;

/// What all of a server's containers use.
pub struct Shared {
    pub namespace: String,
    pub workers: Workers,
    pub events: Rc<Events>,
}
