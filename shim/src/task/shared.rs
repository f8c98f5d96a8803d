//! What all of a server's containers use.

use std::rc::Rc;

use berth_engine::Bundle;
use berth_io::LoggerContext;

use super::events::Events;
use crate::reaper::Reaper;
use crate::worker::Workers;

pub struct Shared {
    pub namespace: String,
    pub reaper: Rc<Reaper>,
    pub workers: Workers,
    pub events: Rc<Events>,
}

impl Shared {
    /// What a `binary://` logger is told of process `id`.
    pub(super) fn logger_context(&self, id: &str, bundle: &Bundle) -> LoggerContext {
        let reaper: Rc<Reaper> = Rc::clone(&self.reaper);
        LoggerContext::new(reaper, self.namespace.clone(), id.to_owned(), bundle.dir().to_owned())
    }
}
