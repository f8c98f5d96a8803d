//! Running a spec's OCI hooks.

use std::io::{Read, Seek, SeekFrom, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use oci_spec::runtime::Hook;
use rustix::event::PollFlags;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use serde_json::json;

use super::{Subject, scratch_file};
use crate::{ready, sys};

/// How much of the end of a failed hook's output goes into the error.
const OUTPUT_SHOWN: u64 = 1024;

/// The points in a container's life at which hooks run, in order.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Prestart,
    CreateRuntime,
    CreateContainer,
    StartContainer,
    Poststart,
    Poststop,
}

impl Stage {
    pub const ALL: [Self; 6] = [
        Self::Prestart,
        Self::CreateRuntime,
        Self::CreateContainer,
        Self::StartContainer,
        Self::Poststart,
        Self::Poststop,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Prestart => "prestart",
            Self::CreateRuntime => "createRuntime",
            Self::CreateContainer => "createContainer",
            Self::StartContainer => "startContainer",
            Self::Poststart => "poststart",
            Self::Poststop => "poststop",
        }
    }

    fn status(self) -> &'static str {
        match self {
            Self::Prestart | Self::CreateRuntime | Self::CreateContainer => "creating",
            Self::StartContainer => "created",
            Self::Poststart => "running",
            Self::Poststop => "stopped",
        }
    }

    pub fn hooks(self, subject: &Subject) -> &[Hook] {
        let list = subject.spec.hooks().as_ref().map(|hooks| match self {
            #[allow(deprecated, reason = "Docker sets up networks in this stage")]
            Self::Prestart => hooks.prestart(),
            Self::CreateRuntime => hooks.create_runtime(),
            Self::CreateContainer => hooks.create_container(),
            Self::StartContainer => hooks.start_container(),
            Self::Poststart => hooks.poststart(),
            Self::Poststop => hooks.poststop(),
        });
        list.and_then(Option::as_deref).unwrap_or_default()
    }

    /// Runs this stage's hooks in order. `pid` is init's, as the hooks would see it. A failure
    /// stops the stage, except after the container has stopped, when each hook has its own
    /// cleaning to do.
    pub fn run(self, subject: &Subject, pid: Option<u32>) -> Result<()> {
        let hooks = self.hooks(subject);
        if hooks.is_empty() {
            return Ok(());
        }
        let mut state = json!({
            "ociVersion": subject.spec.version(),
            "id": subject.record.id,
            "status": self.status(),
            "bundle": subject.bundle.dir(),
            "annotations": subject.spec.annotations().clone().unwrap_or_default(),
        });
        if let Some(pid) = pid {
            state["pid"] = pid.into();
        }
        let state = state.to_string();
        let mut results = hooks.iter().map(|hook| {
            self.run_one(subject, hook, &state)
                .with_context(|| format!("{} hook {:?}", self.name(), hook.path()))
        });
        match self {
            Self::Poststop => results.fold(Ok(()), Result::and),
            _ => results.try_for_each(|result| result),
        }
    }

    fn run_one(self, subject: &Subject, hook: &Hook, state: &str) -> Result<()> {
        let mut command = Command::new(hook.path());
        if let Some((name, arguments)) = hook.args().as_deref().and_then(<[_]>::split_first) {
            command.arg0(name).args(arguments);
        }
        let own = hook.env().as_deref().filter(|env| !env.is_empty());
        let containers = || subject.spec.process().as_ref()?.env().as_deref().or(Some(&[]));
        // Inside the container, a hook must not be handed the host's environment.
        let env = if self == Self::StartContainer { own.or_else(containers) } else { own };
        if let Some(env) = env {
            command.env_clear().envs(env.iter().filter_map(|entry| entry.split_once('=')));
        }
        // Files rather than pipes: a hook may read nothing, or leave a daemon holding its output.
        let mut input = scratch_file()?;
        input.write_all(state.as_bytes())?;
        input.rewind()?;
        let mut output = scratch_file()?;
        command.stdin(input).stdout(output.try_clone()?).stderr(output.try_clone()?);

        sys::tie_to_parent(&mut command);
        let mut child = command.spawn()?;
        if let Some(seconds) = hook.timeout()
            && !exits_within(&child, seconds)?
        {
            child.kill()?;
            child.wait()?;
            bail!("ran past its timeout of {seconds} s");
        }
        let status = child.wait()?;
        if !status.success() {
            let start = output.metadata()?.len().saturating_sub(OUTPUT_SHOWN);
            output.seek(SeekFrom::Start(start))?;
            let mut tail = Vec::new();
            output.take(OUTPUT_SHOWN).read_to_end(&mut tail)?;
            bail!("{status}, output {:?}", String::from_utf8_lossy(&tail).trim());
        }
        Ok(())
    }
}

fn exits_within(child: &Child, seconds: i64) -> Result<bool> {
    let pidfd = pidfd_open(Pid::from_child(child), PidfdFlags::empty())?;
    let timeout = Duration::from_secs(seconds.clamp(0, u32::MAX.into()) as u64);
    Ok(ready::block_on(pidfd, PollFlags::IN, Instant::now() + timeout)?)
}
