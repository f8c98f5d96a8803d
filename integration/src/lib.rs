//! berth's test environment: real container managers in a sandbox that leaves the host unchanged.
//!
//! A [`TestEnv`] is a [`Sandbox`] with containerd in it. Tests reach it through `ctr`, through
//! containerd's API as a [`Task`], through CRI as a [`Pod`], or through [`Docker`], [`Kubernetes`]
//! and [`Nomad`].

mod api;
mod cri;
mod docker;
mod grpc;
mod image;
mod kubernetes;
mod nomad;
mod paths;
mod podman;
mod sandbox;
mod task;
mod test_env;
mod wait;

pub use api::{Event, Events, Mount, RuncOptions, State};
pub use cri::{Pod, PodContainer};
pub use docker::{DOCKERS, Docker};
pub use grpc::{Code, Status, with_deadline};
pub use image::{IMAGE, ROOTFS};
pub use kubernetes::{ClusterOptions, Kubernetes};
pub use nomad::Nomad;
pub use paths::{
    RUNC_PROGRAM, examples_dir, is_guest, program_dir, read_example, require_guest, shim_binary,
    workspace_dir,
};
pub use podman::Podman;
pub use sandbox::{CommandOutput, Daemon, ProcessInfo, ResourceUsage, Sandbox};
pub use task::{Io, Process, Task};
pub use test_env::{BERTH, CONTAINERDS, NAMESPACE, Options, RUNC, SETTINGS, TestEnv};
pub use wait::{await_eq, default_timeout, eventually};
