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

const FOLDER: &str = "logs";
/// With `.stdout.` and a number, a file's name must fit in 255.
const MAX_NAME_BYTES: usize = 230;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Task {
    pub name: String,
    /// The operator's setting, which is trusted.
    root: PathBuf,
    /// The way from there to the allocation's shared folder, of plain names.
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
        Ok(Some(Self { name: name.to_owned(), root: root.to_owned(), beneath: beneath.to_owned() }))
    }

    pub fn folder(&self) -> PathBuf {
        self.root.join(&self.beneath).join(FOLDER)
    }

    /// Follows no link below the root. The folder itself is made again if a task has removed it.
    pub fn open_folder(&self) -> io::Result<OwnedFd> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let enter =
            |dir, name| rustix::fs::openat(&dir, name, flags | OFlags::NOFOLLOW, Mode::empty());
        let root = rustix::fs::open(&self.root, flags, Mode::empty())?;
        let shared: OwnedFd = self.beneath.iter().try_fold(root, enter)?;
        let _ = rustix::fs::mkdirat(&shared, FOLDER, Mode::from(0o755));
        Ok(enter(shared, FOLDER.as_ref())?)
    }
}
