//! One container's log configuration.

use berth_config::request::Request;
use berth_config::settings::{LogTo, Logs};
use oci_spec::runtime::Spec;
use serde::{Deserialize, Serialize};

use super::writer::LogWriter;
use super::{directory, nomad};
use crate::error::Result;

/// Where one container's output goes.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LogConfig {
    /// The host's settings, overridden by the container's annotations.
    pub(crate) logs: Logs,
    namespace: String,
    id: String,
    user_name: Option<String>,
    nomad: Option<nomad::Task>,
}

impl LogConfig {
    /// Applies a container's annotations to the host's settings, and looks in `spec` for a Nomad
    /// task. Opens no file.
    pub fn new(
        mut logs: Logs,
        request: &Request,
        spec: &Spec,
        namespace: &str,
        id: &str,
    ) -> Result<Self> {
        logs.to = request.log.unwrap_or(logs.to);
        logs.when_full = request.log_full.unwrap_or(logs.when_full);
        logs.when_slow = request.log_slow.unwrap_or(logs.when_slow);
        let nomad = logs.nomad_alloc_dir.as_ref().map(|root| nomad::Task::find(root, spec));
        let nomad = nomad.transpose()?.flatten();
        Ok(Self {
            logs,
            namespace: namespace.to_owned(),
            id: id.to_owned(),
            user_name: None,
            nomad,
        })
    }

    /// Stores the name by which users know the container with its files.
    pub fn with_user_name(self, user_name: Option<String>) -> Self {
        Self { user_name, ..self }
    }

    /// Whether log files are written, so that the output is needed even if the container manager
    /// wants none.
    pub fn has_files(&self) -> bool {
        self.logs.to != LogTo::Engine || self.nomad.is_some()
    }

    /// Opens the log files: berth's own, Nomad's, or both.
    pub(crate) fn open_writers(&self) -> Result<Vec<LogWriter>> {
        let own = (self.logs.to != LogTo::Engine)
            .then(|| LogWriter::own(&self.logs, &self.namespace, &self.id));
        if let (Some(Ok(writer)), Some(name)) = (&own, &self.user_name) {
            directory::write_user_name(&writer.path(), name);
        }
        let nomad = self.nomad.clone().map(|task| LogWriter::nomad(&self.logs, task));
        own.into_iter().chain(nomad).collect()
    }
}
