//! The native engine: no runtime binary, one fork for each process.
//!
//! `launch` brings a process into the container's cgroup and namespaces. `init` builds the
//! container around it, and `exec` finds it built. Both end in `confine`.

mod attributes;
mod confine;
mod console;
mod exec;
mod identity;
mod init;
mod launch;
mod namespaces;
mod program;
mod rootfs;
mod seccomp;
mod support;

use anyhow::Result;
use oci_spec::runtime::Process;

pub use self::support::{check, features};
use super::hooks::Stage;
use super::{Engine, Init, Parked, Subject};
use crate::stdio::ChildEnds;

pub struct Native;

impl Engine for Native {
    fn create(&self, subject: &Subject, stdio: ChildEnds) -> Result<Parked> {
        init::launch(subject, stdio)
    }

    fn exec(
        &self,
        subject: &Subject,
        init: Init,
        process: Process,
        stdio: ChildEnds,
    ) -> Result<Parked> {
        exec::launch(subject, &init, process, stdio)
    }

    fn started(&self, subject: &Subject, pid: u32) -> Result<()> {
        Stage::Poststart.run(subject, Some(pid))
    }

    fn deleted(&self, subject: &Subject) -> Result<()> {
        Stage::Poststop.run(subject, None)
    }
}

/// The two sections that [`check`] has made sure a spec has.
fn sections(spec: &oci_spec::runtime::Spec) -> Result<(&Process, &oci_spec::runtime::Linux)> {
    use anyhow::Context;
    let process = spec.process().as_ref().context("config.json has no process")?;
    Ok((process, spec.linux().as_ref().context("config.json has no linux section")?))
}
