//! The messages between the server and a worker. Both are of the same build.

use berth_cgroups::Driver;
use berth_config::request::Resize;
use berth_config::settings::Source;
use berth_config::{CgroupPath, CpuSet};
use berth_engine::snapshot::Mount;
use berth_engine::{Bundle, Checkpoint};
use berth_io::WindowSize;
use berth_io::logs::LogConfig;
use serde::{Deserialize, Serialize};

use crate::options::Options;

/// The argument that makes the binary a worker.
pub const ACTION: &str = "worker";

#[derive(Debug, Serialize, Deserialize)]
pub struct Request {
    pub bundle: Bundle,
    pub debug: bool,
    /// The soft limit on descriptors that the server was started with.
    pub open_files: Option<u64>,
    /// The CPU affinity that the server was started with.
    pub affinity: CpuSet,
    pub job: Job,
    /// Which standard streams come as descriptors. For an exec, a pidfd of init follows them.
    pub streams: [bool; 3],
}

/// What a worker can be asked to do to a container.
#[derive(Debug, Serialize, Deserialize)]
pub enum Job {
    /// Place the container and create its init.
    Create(Box<Create>),
    /// Create another process.
    Exec(Exec),
    /// Finish starting init.
    Start {
        init: u32,
    },
    Checkpoint(Checkpoint),
    /// Signal every process.
    Signal(u32),
    Freeze,
    Thaw,
    /// Apply the JSON of OCI resources, under the settings that the container was created with.
    Update(Source, String),
    /// Change the reservation, under the settings that the container was created with.
    Resize(Source, Resize),
    /// Finish or undo a resize that has failed.
    FollowClaim,
    /// Kill what init left behind, and release the CPUs.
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
    /// The directory of a checkpoint to restore.
    pub checkpoint: Option<String>,
    /// Whether containerd wants stdout and stderr. Pipes come for both, in case they are logged.
    pub outputs: [bool; 2],
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Exec {
    /// Init's pid.
    pub init: u32,
    /// The JSON of an OCI process.
    pub process: String,
    pub terminal: bool,
    pub size: Option<WindowSize>,
}

/// The answer to a job that succeeded. With a pid come the process's start socket and terminal, if
/// it has them.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Response {
    pub pid: Option<u32>,
    pub has_start_socket: bool,
    pub created: Option<Created>,
}

/// What the server needs to know of a new container.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Created {
    pub cgroup: CgroupPath,
    pub driver: Driver,
    /// Whether it has a reservation, or may gain one in an update.
    pub may_be_reserved: bool,
    /// Whether starting it takes a [`Job::Start`].
    pub needs_start: bool,
    pub logs: LogConfig,
    pub memory_limit: Option<i64>,
}
