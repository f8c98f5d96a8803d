//! berth's test bed: real engines in a box that leaves the host as it was.
//!
//! A [`Bed`] is a [`Sandbox`] with containerd in it. Tests reach it through `ctr`, through
//! containerd's API as a [`Task`], through CRI as a [`Pod`], or through [`Docker`],
//! [`Kubernetes`] and [`Nomad`].

mod api;
mod bed;
mod cri;
mod docker;
mod grpc;
mod image;
mod kubernetes;
mod nomad;
mod podman;
mod sandbox;
mod task;
mod tools;
mod wait;

pub use api::{Event, Events, Mount, RuncOptions, State};
pub use bed::{BERTH, Bed, CONTAINERDS, NAMESPACE, Options, RUNC, SETTINGS};
pub use cri::{Pod, PodContainer};
pub use docker::{DOCKERS, Docker};
pub use grpc::{Code, Status, with_deadline};
pub use image::{IMAGE, ROOTFS};
pub use kubernetes::Kubernetes;
pub use nomad::Nomad;
pub use podman::Podman;
pub use sandbox::{Daemon, Footprint, Ran, Resident, Sandbox};
pub use task::{Io, Process, Task};
pub use tools::{is_guest, read_example, require_guest, shim_binary, workspace_dir};
pub use wait::{await_eq, eventually, patience};
