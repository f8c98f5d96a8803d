//! What turns an injected spec into confined processes. An engine runs inside a worker, after the
//! container has its cgroup and its root filesystem.

mod hooks;
mod native;

use std::os::fd::OwnedFd;

use anyhow::Result;
use berth_config::Engine as Choice;
use berth_hooks::cgroup::Cgroup;
use oci_spec::runtime::{Process, Spec};

use crate::bundle::{Bundle, Record};
use crate::fault::unsupported;
use crate::options::Options;
use crate::stdio::ChildEnds;

/// The container that an engine works on.
pub struct Subject {
    pub bundle: Bundle,
    pub record: Record,
    pub spec: Spec,
    pub cgroup: Cgroup,
}

/// A container's init, by a pid that is valid for as long as the pidfd can be signalled.
pub struct Init {
    pub pid: u32,
    pub pidfd: OwnedFd,
}

/// A child of the server that is fully confined, and has not yet run any of the container's code.
pub struct Parked {
    pub pid: u32,
    /// A byte written here starts the process. It answers by closing, after the reason if it could
    /// not start. If the server closes first, the process exits.
    pub gate: OwnedFd,
    /// The master side of its terminal.
    pub terminal: Option<OwnedFd>,
}

pub trait Engine {
    /// Launches init.
    fn create(&self, subject: &Subject, stdio: ChildEnds) -> Result<Parked>;

    /// Launches another process beside `init`. The worker may be left inside the container.
    fn exec(
        &self,
        subject: &Subject,
        init: Init,
        process: Process,
        stdio: ChildEnds,
    ) -> Result<Parked>;

    /// Does what follows init's start.
    fn started(&self, subject: &Subject, pid: u32) -> Result<()>;

    /// Does what follows the removal of the container's processes and cgroup.
    fn deleted(&self, subject: &Subject) -> Result<()>;
}

/// The engine for a new container, if one can honour all of `spec` and `options`.
pub fn select(choice: &Choice, spec: &Spec, options: &Options) -> Result<&'static dyn Engine> {
    match choice {
        Choice::Auto | Choice::Native => native::check(spec, options)?,
        Choice::Runtime(name) => return Err(unsupported(format_args!("engine = {name:?}")).into()),
    }
    Ok(&native::Native)
}

/// The engine that created a container.
pub fn of(_: &Record) -> &'static dyn Engine {
    &native::Native
}

pub use native::features;
