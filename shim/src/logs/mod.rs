//! Log files: berth's own and Nomad's. Everything here blocks, and knows no event loop.
//!
//! A `recorder` turns output into `record`s and appends them to a `series` of files, in the `store`
//! or in a folder of `nomad`'s. The `reader` gives the output back.

mod nomad;
mod reader;
mod record;
mod recorder;
mod series;
pub mod store;
#[cfg(test)]
mod tests;

use berth_config::{LogTo, Logs, Request};
use oci_spec::runtime::Spec;
use serde::{Deserialize, Serialize};

pub use self::reader::{Piece, Reader, Start};
pub use self::record::{Stream, format_time};
pub use self::recorder::Recorder;
use crate::fault::Fault;

/// What becomes of one container's output.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Plan {
    /// The settings, with what the container's annotations override.
    pub logs: Logs,
    namespace: String,
    id: String,
    nomad: Option<nomad::Task>,
}

impl Plan {
    pub fn new(
        mut logs: Logs,
        request: &Request,
        spec: &Spec,
        namespace: &str,
        id: &str,
    ) -> Result<Self, Fault> {
        logs.to = request.log.unwrap_or(logs.to);
        logs.when_full = request.log_full.unwrap_or(logs.when_full);
        let nomad = logs.nomad_alloc_dir.as_ref().map(|root| nomad::Task::find(root, spec));
        let nomad = nomad.transpose()?.flatten();
        Ok(Self { logs, namespace: namespace.to_owned(), id: id.to_owned(), nomad })
    }

    /// Whether the output is wanted even if the engine wants none.
    pub fn has_files(&self) -> bool {
        self.logs.to != LogTo::Engine || self.nomad.is_some()
    }

    /// Opens the files.
    pub fn recorders(&self) -> anyhow::Result<Vec<Recorder>> {
        let own = (self.logs.to != LogTo::Engine)
            .then(|| Recorder::own(&self.logs, &self.namespace, &self.id));
        let nomads = self.nomad.clone().map(|task| Recorder::nomads(&self.logs, task));
        own.into_iter().chain(nomads).collect()
    }
}
