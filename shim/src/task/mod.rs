//! The containers and processes that a server holds, and their lives.

mod account;
mod container;
mod events;
mod oom;
mod phase;
mod process;
mod registry;

use std::rc::Rc;

pub use self::account::Account;
pub use self::container::Container;
pub use self::events::Events;
pub use self::phase::Phase;
pub use self::registry::Registry;
use crate::bundle::Bundle;
use crate::reaper::Reaper;
use crate::stdio::Owner;
use crate::worker::Workers;

/// What all of a server's containers use.
pub struct Shared {
    pub namespace: String,
    pub reaper: Rc<Reaper>,
    pub workers: Workers,
    pub events: Rc<Events>,
}

impl Shared {
    /// What a logger is told of a process.
    fn owner(&self, id: &str, bundle: &Bundle) -> Owner {
        let (reaper, namespace) = (Rc::clone(&self.reaper), self.namespace.clone());
        Owner { reaper, namespace, id: id.to_owned(), bundle: bundle.dir().to_owned() }
    }
}
