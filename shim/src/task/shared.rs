//! What all of a server's containers use.

use std::rc::Rc;

use berth_engine::Bundle;
use berth_io::{Client, LoggerContext};
use berth_ledger::docker::is_dockers;

use super::events::Events;
use crate::reaper::Reaper;
use crate::worker::Workers;

const CRI_NAMESPACE: &str = "k8s.io";

pub struct Shared {
    pub namespace: String,
    pub reaper: Rc<Reaper>,
    pub workers: Workers,
    pub events: Rc<Events>,
}

impl Shared {
    /// Has a worker started once the present call has been answered.
    pub fn expect_job(self: &Rc<Self>) {
        let shared = Rc::clone(self);
        tokio::task::spawn_local(async move { shared.workers.start_spare().await });
    }

    /// Who reads the containers' output.
    pub(super) fn client(&self) -> Client {
        match is_dockers(&self.namespace) || self.namespace == CRI_NAMESPACE {
            true => Client::StopsReading,
            false => Client::Unknown,
        }
    }

    /// What a `binary://` logger is told of process `id`.
    pub(super) fn logger_context(&self, id: &str, bundle: &Bundle) -> LoggerContext {
        let reaper: Rc<Reaper> = Rc::clone(&self.reaper);
        LoggerContext::new(reaper, self.namespace.clone(), id.to_owned(), bundle.dir().to_owned())
    }
}
