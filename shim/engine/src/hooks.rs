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
use berth_sys::{files, poll};
use oci_spec::runtime::Hook;
use rustix::event::PollFlags;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use serde_json::json;

use crate::container::Container;
use crate::record::Record;

/// The `ociVersion` of the state that hooks receive. It does not depend on that of `config.json`.
const OCI_VERSION: &str = "1.3.0";
/// How many bytes from the end of a failed hook's output go into the error.
const MAX_OUTPUT_IN_ERROR: u64 = 1024;

/// The points in a container's lifecycle at which hooks run, in order ("POSIX-platform Hooks" in
/// the runtime specification's config.md).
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

    pub fn hooks(self, container: &Container) -> &[Hook] {
        let list = container.spec.hooks().as_ref().map(|hooks| match self {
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
    pub fn run(self, container: &Container, pid: Option<u32>) -> Result<()> {
        self.run_all(container, pid, None)
    }

    /// Like [`run`](Self::run), but called by init. A hook without `env` gets `default_env`.
    pub fn run_in_container(self, container: &Container, default_env: &[CString]) -> Result<()> {
        let pid = (!self.hooks(container).is_empty()).then(std::process::id);
        self.run_all(container, pid, Some(default_env))
    }

    fn run_all(
        self,
        container: &Container,
        pid: Option<u32>,
        default_env: Option<&[CString]>,
    ) -> Result<()> {
        self.hooks(container).iter().try_for_each(|hook| {
            Self::run_one(self.command(hook, default_env), hook, &self.state(container, pid))
                .with_context(|| format!("{} hook {:?}", self.name(), hook.path()))
        })
    }

    fn state(self, container: &Container, pid: Option<u32>) -> String {
        let mut state =
            json!({"ociVersion": OCI_VERSION, "id": container.record.id, "status": self.status()});
        if let Some(pid) = pid {
            state["pid"] = pid.into();
        }
        state["bundle"] = container.bundle.dir().to_string_lossy().into();
        if let Some(all) = container.spec.annotations().as_ref().filter(|all| !all.is_empty()) {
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
        // runc takes an empty list for an empty environment, except that `startContainer` hooks
        // then get the process's (`HookList.SetDefaultEnv`).
        let hook_env =
            hook.env().as_ref().filter(|env| self != Self::StartContainer || !env.is_empty());
        let hook_env = hook_env.map(|env| Vec::from_iter(env.iter().map(String::as_bytes)));
        let env = hook_env.or_else(|| Some(default_env?.iter().map(CString::as_bytes).collect()));
        if let Some(env) = env {
            command.env_clear().envs(env.into_iter().filter_map(|entry| {
                let at = entry.iter().position(|&byte| byte == b'=')?;
                Some((OsStr::from_bytes(&entry[..at]), OsStr::from_bytes(&entry[at + 1..])))
            }));
        }
        command
    }

    fn run_one(mut command: Command, hook: &Hook, state: &str) -> Result<()> {
        // Memory files rather than pipes, which could block: a hook may not read its input, or may
        // leave a daemon that keeps its output open.
        let mut input = files::memfd()?;
        input.write_all(state.as_bytes())?;
        input.rewind()?;
        let mut output = files::memfd()?;
        command.stdin(input).stdout(output.try_clone()?).stderr(output.try_clone()?);

        berth_sys::process::set_parent_death_signal(&mut command);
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
            let start = output.metadata()?.len().saturating_sub(MAX_OUTPUT_IN_ERROR);
            output.seek(SeekFrom::Start(start))?;
            let mut tail = Vec::new();
            output.take(MAX_OUTPUT_IN_ERROR).read_to_end(&mut tail)?;
            bail!("{status}, output {:?}", String::from_utf8_lossy(&tail).trim());
        }
        Ok(())
    }
}

/// Runs the poststop hooks, unless the record says to skip them. They run at most once, even if the
/// delete is interrupted and repeated. So it is with runc, whose `destroy` removes its state first.
pub fn run_poststop(container: &Container) -> Result<()> {
    if container.record.skips_poststop || Stage::Poststop.hooks(container).is_empty() {
        return Ok(());
    }
    let record = Record { skips_poststop: true, ..container.record.clone() };
    let recorded = container.bundle.write_record(&record);
    Stage::Poststop.run(container, None).and(recorded.map_err(Into::into))
}

fn exits_within(child: &Child, seconds: i64) -> Result<bool> {
    let pidfd = pidfd_open(Pid::from_child(child), PidfdFlags::empty())?;
    let timeout = Duration::from_secs(seconds.clamp(0, u32::MAX.into()) as u64);
    Ok(poll::wait_for(pidfd, PollFlags::IN, Instant::now() + timeout)?)
}
