//! One execution of an OCI runtime.

use std::fs::File;
use std::io::Seek;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};
use berth_hooks::files;
use serde_json::Value;

use super::Delegate;
use crate::channel::Channel;
use crate::engine::{Parked, Subject, scratch_file};
use crate::stdio::ChildEnds;
use crate::sys;

pub struct Run<'a> {
    pub command: Command,
    subject: &'a Subject,
    title: String,
    log: File,
}

impl<'a> Run<'a> {
    pub fn new(Delegate(runtime): &Delegate, subject: &'a Subject, verb: &str) -> Result<Self> {
        let log = scratch_file()?;
        let mut command = Command::new(runtime);
        command.arg("--root").arg(state_root(subject));
        command.args(["--log-format", "json", "--log", &path_of(&log)]);
        command.args(subject.cgroup.scope().map(|_| "--systemd-cgroup")).arg(verb);
        // runc would take it for the container's own.
        command
            .env_remove("NOTIFY_SOCKET")
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        sys::tie_to_parent(&mut command);
        // Older runtimes pass their mask on, and after these two nothing waits to have it reset.
        if ["exec", "restore"].contains(&verb) {
            sys::unpin(&mut command);
        }
        let name = runtime.file_name().unwrap_or_default().display();
        Ok(Self { command, subject, title: format!("{name} {verb}"), log })
    }

    /// Runs a command that leaves a process behind. Wrappers of runc look for init's pid in the
    /// stock shim's `pid_file`; an exec's goes to a temporary one.
    pub fn launch(
        mut self,
        stdio: ChildEnds,
        terminal: bool,
        pid_file: Option<PathBuf>,
    ) -> Result<Parked> {
        // The worker's directory is the bundle, whose own path may be too long for a socket.
        let worker = std::process::id();
        let [temporary, socket] = ["pid", "console"]
            .map(|kind| Scratch(format!("/proc/{worker}/cwd/berth.{worker}.{kind}").into()));
        let pid_file = pid_file.as_ref().unwrap_or(&temporary.0);
        self.command.arg("--pid-file").arg(pid_file);
        let console = terminal
            .then(|| UnixListener::bind(&socket.0))
            .transpose()
            .context("listen for the terminal")?;
        if terminal {
            self.command.arg("--console-socket").arg(&socket.0);
        }
        let [stdin, stdout, stderr] = stdio.map(|end| end.map_or_else(Stdio::null, Stdio::from));
        self.command.stdin(stdin).stdout(stdout).stderr(stderr);
        self.finish()?;
        let terminal = console
            .map(|console| receive_terminal(&console))
            .transpose()
            .context("receive the terminal")?;
        Ok(Parked { pid: files::parse(pid_file)?, gate: None, terminal })
    }

    pub fn finish(mut self) -> Result<()> {
        let status = self
            .command
            .arg(&self.subject.record.id)
            .status()
            .with_context(|| self.title.clone())?;
        self.log.rewind()?;
        let mut reason = status.to_string();
        for line in std::io::read_to_string(&self.log).unwrap_or_default().lines() {
            let entry: Value = serde_json::from_str(line).unwrap_or_default();
            match (entry["level"].as_str(), entry["msg"].as_str()) {
                (Some("error" | "fatal"), Some(message)) => {
                    reason = message.replace(char::is_control, " ")
                }
                (Some("warning"), Some(message)) => log::warn!("{}: {message}", self.title),
                _ => {}
            }
        }
        if !status.success() {
            bail!("{}: {reason}", self.title);
        }
        Ok(())
    }
}

/// Where the runtime keeps a directory for each container.
pub fn state_root(subject: &Subject) -> PathBuf {
    let record = &subject.record;
    let root = record.runtime_root.clone().unwrap_or_else(|| record.state_dir.join("runtime"));
    root.join(&record.namespace)
}

/// The runtime has exited, so its message is waiting or will never come.
fn receive_terminal(console: &UnixListener) -> Result<OwnedFd> {
    console.set_nonblocking(true)?;
    let (stream, _) = console.accept()?;
    let (_, mut fds) = Channel::from(OwnedFd::from(stream)).receive_bytes(&mut [0; 4096])?;
    fds.pop().context("the runtime sent none")
}

/// A name for one of the worker's descriptors, which the runtime does not inherit.
pub fn path_of(file: &File) -> String {
    format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd())
}

/// A path that is removed afterwards.
struct Scratch(PathBuf);

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = files::remove(&self.0);
    }
}
