//! What the native engine and the delegate both do. Callers never ask which one they have.

use std::os::fd::OwnedFd;

use berth_cgroups::{Cgroup, DevicePolicy, ScopeStart};
use oci_spec::runtime::{Process, Spec};
use serde_json::Value;

use crate::bundle::Bundle;
use crate::container::Container;
use crate::error::Error;
use crate::options::Checkpoint;
use crate::record::Record;

/// A process's stdin, stdout and stderr. It gets the null device for one that is missing.
pub type StdioFds = [Option<OwnedFd>; 3];

/// Sets a container's cpuset to what the ledger calls for now.
pub type ReconcileCpuset<'a> = &'a dyn Fn() -> Result<(), Box<dyn std::error::Error + Send + Sync>>;

/// A container's init, by a pid that is valid for as long as the pidfd can be signalled.
#[derive(Debug)]
pub struct InitProcess {
    pub(crate) pid: u32,
    pub(crate) pidfd: OwnedFd,
}

impl InitProcess {
    /// `pidfd` must refer to process `pid`.
    pub fn new(pid: u32, pidfd: OwnedFd) -> Self {
        Self { pid, pidfd }
    }
}

/// A confined process. It is a child of the caller's parent, or becomes one when the caller exits.
#[derive(Debug)]
#[non_exhaustive]
pub struct CreatedProcess {
    /// Its pid on the host.
    pub pid: u32,
    /// What runc's exec FIFO is: a byte written here starts the process. It answers by closing its
    /// end, after the reason if it could not start. If the other end closes first, it exits.
    ///
    /// Without one, init waits for [`Engine::start`], and an exec is running already.
    pub start_socket: Option<OwnedFd>,
    /// The master side of its terminal.
    pub terminal: Option<OwnedFd>,
}

/// Creates and starts a container's processes. A create calls the first five methods in order, on
/// one value.
pub trait Engine {
    /// What the cgroup is to be created with, if it is a scope that this engine does not start by
    /// itself later.
    fn prepare_scope(
        &mut self,
        cgroup: &Cgroup,
        spec: &Spec,
        devices: &DevicePolicy,
    ) -> Result<Option<ScopeStart>, Error>;

    /// The annotations that this engine needs in the spec.
    fn annotations(&self, cgroup: &Cgroup) -> &'static [(&'static str, &'static str)];

    /// Sets the limits and the device rules, unless [`create`](Self::create) does.
    fn set_limits(&mut self, container: &Container, devices: &DevicePolicy) -> Result<(), Error>;

    /// Creates init, or restores it from the directory `checkpoint`.
    fn create(
        &mut self,
        container: &Container,
        stdio: StdioFds,
        checkpoint: Option<&str>,
    ) -> Result<CreatedProcess, Error>;

    /// Completes the cgroup now that init is in it. Afterwards it has all of its limits, its
    /// device rules and the cpuset that the ledger calls for.
    fn finish_cgroup(
        &mut self,
        container: &Container,
        devices: &DevicePolicy,
        reconcile_cpuset: ReconcileCpuset<'_>,
    ) -> Result<(), Error>;

    /// Whether [`start`](Self::start) has anything to do.
    fn needs_start(&self, container: &Container) -> bool;

    /// Does what is left of starting init, after the write to its start socket if it has one.
    fn start(&self, container: &Container, pid: u32) -> Result<(), Error>;

    /// Reads the OCI process of an exec, and refuses what this engine would not honour.
    fn check_exec(&self, container: &Container, process: &Value) -> Result<Process, Error>;

    /// Creates the OCI `process` beside `init`. The caller may be left inside the container.
    fn exec(
        &self,
        container: &Container,
        init: InitProcess,
        process: &Value,
        stdio: StdioFds,
    ) -> Result<CreatedProcess, Error>;

    /// Writes a checkpoint of a running container.
    fn checkpoint(&self, container: &Container, checkpoint: &Checkpoint) -> Result<(), Error>;

    /// Removes the engine's state and runs the poststop hooks, once the container's processes are
    /// gone. `had_cgroup` is false if another container has claimed its cgroup since.
    fn delete(&self, bundle: &Bundle, record: &Record, had_cgroup: bool) -> Result<(), Error>;
}
