//! The directory in which Nomad expects a task's log files.
//!
//! The task can write to that directory and its parent, and its job sets its environment, so none
//! of them is trusted.

use std::io;
use std::os::fd::OwnedFd;
use std::path::{Component, Path, PathBuf};

use berth_config::Quoted;
use oci_spec::runtime::Spec;
use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

const LOG_DIR: &str = "logs";
/// Leaves room for `.stdout.` and a number in a file name of 255 bytes.
const MAX_NAME_BYTES: usize = 230;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Task {
    pub name: String,
    /// The operator's setting, which is trusted.
    root: PathBuf,
    /// The allocation's shared directory, relative to `root` and without `..`.
    #[serde(rename = "beneath")]
    alloc_dir: PathBuf,
}

impl Task {
    /// `None` unless the container is a task of an allocation beneath `root`.
    pub fn find(root: &Path, spec: &Spec) -> Result<Option<Self>> {
        let env = |name: &str| {
            let mut entries = spec.process().as_ref()?.env().iter().flatten().rev();
            entries.find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))
        };
        let (Some(name), Some(inside)) = (env("NOMAD_TASK_NAME"), env("NOMAD_ALLOC_DIR")) else {
            return Ok(None);
        };
        let mut mounts = spec.mounts().iter().flatten().rev();
        let source = mounts.find(|mount| mount.destination() == Path::new(inside));
        let source = source.and_then(|mount| mount.source().as_deref());
        // Docker resolves symlinks in a mount's source, so the resolved root may match instead.
        let roots = [root.to_owned()].into_iter().chain(root.canonicalize());
        let is_plain =
            |path: &&Path| path.components().all(|it| matches!(it, Component::Normal(_)));
        let alloc_dir = roots.filter_map(|root| source?.strip_prefix(root).ok()).find(is_plain);
        let Some(alloc_dir) = alloc_dir else {
            let name = Quoted::new(name);
            log::warn!("task {name} gets no log files: its allocation is not beneath {root:?}");
            return Ok(None);
        };
        if name.is_empty() || name.len() > MAX_NAME_BYTES || name.contains(['/', '\0']) {
            let name = Quoted::new(name);
            return Err(Error::invalid_argument(format_args!(
                "NOMAD_TASK_NAME {name} cannot be part of a file's name"
            )));
        }
        Ok(Some(Self {
            name: name.to_owned(),
            root: root.to_owned(),
            alloc_dir: alloc_dir.to_owned(),
        }))
    }

    pub fn log_dir(&self) -> PathBuf {
        self.root.join(&self.alloc_dir).join(LOG_DIR)
    }

    /// Follows no symlink below the root. Recreates the log directory if a task has removed it.
    pub fn open_log_dir(&self) -> io::Result<OwnedFd> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let enter =
            |dir, name| rustix::fs::openat(&dir, name, flags | OFlags::NOFOLLOW, Mode::empty());
        let root = rustix::fs::open(&self.root, flags, Mode::empty())?;
        let shared: OwnedFd = self.alloc_dir.iter().try_fold(root, enter)?;
        let _ = rustix::fs::mkdirat(&shared, LOG_DIR, Mode::from(0o755));
        Ok(enter(shared, LOG_DIR.as_ref())?)
    }
}
