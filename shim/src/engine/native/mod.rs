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
mod sysctl;

use anyhow::Result;
use serde_json::Value;

pub use self::support::{features, kernel_is_too_old, lacks, validate};
use super::hooks::Stage;
use super::validate::sections;
use super::{Checkpoint, Engine, Init, Parked, Subject, delegate};
use crate::spec;
use crate::stdio::ChildEnds;

pub struct Native;

impl Engine for Native {
    fn create(&self, subject: &Subject, stdio: ChildEnds, _: &str) -> Result<Parked> {
        init::launch(subject, stdio)
    }

    fn exec(
        &self,
        subject: &Subject,
        init: Init,
        process: &Value,
        stdio: ChildEnds,
    ) -> Result<Parked> {
        exec::launch(subject, &init, spec::read(process)?.typed, stdio)
    }

    fn needs_start(&self, subject: &Subject) -> bool {
        !Stage::Poststart.hooks(subject).is_empty()
    }

    fn start(&self, subject: &Subject, pid: u32) -> Result<()> {
        Stage::Poststart.run(subject, Some(pid))
    }

    fn checkpoint(&self, subject: &Subject, checkpoint: &Checkpoint) -> Result<()> {
        delegate::checkpoint_native(subject, checkpoint)
    }

    fn deleted(&self, subject: &Subject, _: bool) -> Result<()> {
        delegate::end_loan(subject);
        super::run_poststop(subject)
    }
}
