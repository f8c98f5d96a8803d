//! Short-lived processes that do what the server must not: wait for locks, mount, run hooks and
//! enter containers.
//!
//! A worker is a fresh execution of the sealed binary, so it holds nothing of the server's memory
//! or descriptors. It takes one [`Job`] on its standard input, answers and exits.

mod client;
mod create;
mod docker;
mod idmap;
mod jobs;
mod seal;
mod snapshot;
mod teardown;
mod update;

use berth_config::{CgroupPath, CpuSet};
use berth_hooks::cgroup::Driver;
use serde::{Deserialize, Serialize};

pub use self::client::{Launched, Workers};
pub use self::jobs::serve;
pub use self::teardown::delete;
use crate::bundle::Bundle;
use crate::logs::Plan;
use crate::options::{Checkpoint, Options};
use crate::stdio::WindowSize;

/// The argument that makes the binary a worker.
pub const ACTION: &str = "worker";

#[derive(Debug, Serialize, Deserialize)]
struct Order {
    bundle: Bundle,
    debug: bool,
    /// The soft limit on descriptors that the server was started with.
    open_files: Option<u64>,
    /// The CPU affinity that the server was started with.
    mask: CpuSet,
    job: Job,
    /// Which standard streams come as descriptors. A pidfd of init follows them, for an exec.
    streams: [bool; 3],
}

/// What a worker can be asked to do to a container.
#[derive(Debug, Serialize, Deserialize)]
pub enum Job {
    /// Place the container and park its init.
    Create(Box<Create>),
    /// Park another process, described by the JSON of an OCI process.
    Exec {
        init: u32,
        process: String,
        terminal: bool,
        size: Option<WindowSize>,
    },
    /// Finish starting init.
    Start {
        init: u32,
    },
    Checkpoint(Checkpoint),
    /// Signal every process.
    Signal(u32),
    /// Pause or resume.
    SetFrozen(bool),
    /// Apply the JSON of OCI resources.
    Update(String),
    /// Kill what init left behind, and give the CPUs back.
    Release,
    /// Undo all that `Create` did, however far it got.
    Delete,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Create {
    pub namespace: String,
    pub id: String,
    pub rootfs: Vec<Mount>,
    pub terminal: bool,
    pub options: Options,
    /// The directory of a checkpoint to restore, or nothing.
    pub restore: String,
    /// Whether the engine wants stdout and stderr. Pipes come for both, in case they are logged.
    pub outputs: [bool; 2],
}

/// One of the snapshotter's mounts.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Mount {
    pub kind: String,
    pub source: String,
    /// Below the root filesystem; empty for the root itself.
    pub target: String,
    pub options: Vec<String>,
}

/// The answer to a job that succeeded. With a pid come its gate and terminal, if it has them.
#[derive(Debug, Default, Serialize, Deserialize)]
struct Done {
    pid: Option<u32>,
    has_gate: bool,
    created: Option<Created>,
}

/// What the server needs to know of a new container.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Created {
    pub cgroup: CgroupPath,
    pub driver: Driver,
    pub is_reserved: bool,
    /// Whether starting it takes a [`Job::Start`].
    pub needs_start: bool,
    pub output: Plan,
    pub memory_limit: Option<i64>,
}
