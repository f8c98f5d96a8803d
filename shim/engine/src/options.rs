//! What containerd's clients can ask of runc besides the spec.

use serde::{Deserialize, Serialize};

/// The fields of `containerd.runc.v1.Options` that apply to an engine. An empty one is not set.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RuncOptions {
    /// The OCI runtime to delegate to.
    pub binary_name: String,
    /// runc's `--no-pivot`.
    pub no_pivot_root: bool,
    /// runc's `--no-new-keyring`.
    pub no_new_keyring: bool,
    /// The OCI runtime's state directory.
    pub root: String,
    /// The owner of a process's pipes.
    pub io_uid: u32,
    /// Their group.
    pub io_gid: u32,
    /// Where CRIU keeps its images.
    pub criu_image_path: String,
    /// Where CRIU keeps its logs.
    pub criu_work_path: String,
}

/// Where and how to write a checkpoint.
#[derive(Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Checkpoint {
    /// The directory for its images.
    pub path: String,
    /// The task ends with it.
    pub exit: bool,
    /// Options for the runtime's `checkpoint` command.
    pub flags: Vec<String>,
}
