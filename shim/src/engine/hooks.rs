//! Running a spec's OCI hooks.

use std::collections::BTreeMap;
use std::ffi::{CString, OsStr};
use std::io::{Read, Seek, SeekFrom, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use oci_spec::runtime::Hook;
use rustix::event::PollFlags;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use serde_json::json;

use super::{Subject, scratch_file};
use crate::{ready, sys};

/// The version of the specification that a state follows, whichever the spec does.
const OCI_VERSION: &str = "1.3.0";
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

    /// Runs this stage's hooks in order, on the host, until one fails. `pid` is init's. A hook
    /// without `env` has containerd's environment.
    pub fn run(self, subject: &Subject, pid: Option<u32>) -> Result<()> {
        self.run_all(subject, pid, None)
    }

    /// The same from inside init, where a hook without `env` has `default_env`.
    pub fn run_inside(self, subject: &Subject, default_env: &[CString]) -> Result<()> {
        let pid = (!self.hooks(subject).is_empty()).then(std::process::id);
        self.run_all(subject, pid, Some(default_env))
    }

    fn run_all(
        self,
        subject: &Subject,
        pid: Option<u32>,
        default_env: Option<&[CString]>,
    ) -> Result<()> {
        self.hooks(subject).iter().try_for_each(|hook| {
            Self::run_one(self.command(hook, default_env), hook, &self.state(subject, pid))
                .with_context(|| format!("{} hook {:?}", self.name(), hook.path()))
        })
    }

    fn state(self, subject: &Subject, pid: Option<u32>) -> String {
        let mut state =
            json!({"ociVersion": OCI_VERSION, "id": subject.record.id, "status": self.status()});
        if let Some(pid) = pid {
            state["pid"] = pid.into();
        }
        state["bundle"] = subject.bundle.dir().to_string_lossy().into();
        if let Some(all) = subject.spec.annotations().as_ref().filter(|all| !all.is_empty()) {
            state["annotations"] = json!(BTreeMap::from_iter(all));
        }
        state.to_string()
    }

    fn command(self, hook: &Hook, default_env: Option<&[CString]>) -> Command {
        // A bare name is a path too, and is not looked up in PATH.
        let mut command = Command::new(Path::new(".").join(hook.path()));
        match hook.args().as_deref().and_then(<[_]>::split_first) {
            Some((name, arguments)) => command.arg0(name).args(arguments),
            None => command.arg0(hook.path()),
        };
        // To runc an empty list is an empty environment, except at this one stage.
        let own = hook.env().as_ref().filter(|env| self != Self::StartContainer || !env.is_empty());
        let own = own.map(|env| Vec::from_iter(env.iter().map(String::as_bytes)));
        let env = own.or_else(|| Some(default_env?.iter().map(CString::as_bytes).collect()));
        if let Some(env) = env {
            command.env_clear().envs(env.into_iter().filter_map(|entry| {
                let at = entry.iter().position(|&byte| byte == b'=')?;
                Some((OsStr::from_bytes(&entry[..at]), OsStr::from_bytes(&entry[at + 1..])))
            }));
        }
        command
    }

    fn run_one(mut command: Command, hook: &Hook, state: &str) -> Result<()> {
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
