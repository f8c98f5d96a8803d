//! The folder in which Nomad expects a task's log files.
//!
//! The task can write to that folder and the one above it, and its job sets its environment.

use std::io;
use std::os::fd::OwnedFd;
use std::path::{Component, Path, PathBuf};

use berth_config::Quoted;
use oci_spec::runtime::Spec;
use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};

use crate::fault::{Fault, Kind};

/// With `.stdout.` and a number, a file's name must fit in 255.
const MAX_NAME_BYTES: usize = 230;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Task {
    pub name: String,
    /// The operator's setting, which is trusted.
    root: PathBuf,
    /// The way from there, of plain names.
    beneath: PathBuf,
}

impl Task {
    /// `None` unless the container is a task of an allocation beneath `root`.
    pub fn find(root: &Path, spec: &Spec) -> Result<Option<Self>, Fault> {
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
        // Docker resolves the links in a source.
        let roots = [root.to_owned()].into_iter().chain(root.canonicalize());
        let is_plain =
            |path: &&Path| path.components().all(|it| matches!(it, Component::Normal(_)));
        let beneath = roots.filter_map(|root| source?.strip_prefix(root).ok()).find(is_plain);
        let Some(beneath) = beneath else {
            let name = Quoted::new(name);
            log::warn!("task {name} gets no log files: its allocation is not beneath {root:?}");
            return Ok(None);
        };
        if name.is_empty() || name.len() > MAX_NAME_BYTES || name.contains(['/', '\0']) {
            let name = Quoted::new(name);
            return Err(Kind::InvalidArgument
                .because(format_args!("NOMAD_TASK_NAME {name} cannot be part of a file's name")));
        }
        Ok(Some(Self {
            name: name.to_owned(),
            root: root.to_owned(),
            beneath: beneath.join("logs"),
        }))
    }

    pub fn folder(&self) -> PathBuf {
        self.root.join(&self.beneath)
    }

    /// Follows no link below the root.
    pub fn open_folder(&self) -> io::Result<OwnedFd> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let root = rustix::fs::open(&self.root, flags, Mode::empty())?;
        Ok(self.beneath.iter().try_fold(root, |dir, name| {
            rustix::fs::openat(dir, name, flags | OFlags::NOFOLLOW, Mode::empty())
        })?)
    }
}
