//! The delegate engine: runc, crun, or any runtime with their command line.
//!
//! The runtime gets the injected spec and the server's pipes. It builds the cgroup, launches and
//! runs the hooks. Signals, pauses, updates and statistics go straight to the kernel, as with the
//! native engine, so they cost no execution of the runtime.

use std::fs::File;
use std::io::{Seek, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use berth_config::{CpuSet, ExecCpus};
use berth_hooks::files;
use rustix::fs::{MemfdFlags, memfd_create};
use serde_json::Value;

use super::hooks::Stage;
use super::validate::sections;
use super::{Checkpoint, Engine, Init, Parked, Subject};
use crate::channel::Channel;
use crate::stdio::ChildEnds;
use crate::sys;

/// The runtime's path.
pub struct Delegate(pub PathBuf);

impl Engine for Delegate {
    fn create(&self, subject: &Subject, stdio: ChildEnds, restore: &str) -> Result<Parked> {
        let mut run =
            Run::new(self, subject, if restore.is_empty() { "create" } else { "restore" })?;
        run.command.arg("--bundle").arg(subject.bundle.dir());
        run.command.args(subject.record.no_pivot_root.then_some("--no-pivot"));
        if restore.is_empty() {
            run.command.args(subject.record.no_new_keyring.then_some("--no-new-keyring"));
        } else {
            run.command.args(["--detach", "--image-path", restore]);
        }
        let parked = run.launch(stdio, sections(&subject.spec)?.0.terminal() == Some(true))?;
        if let Some(reserved) = &subject.record.reserved {
            let got = sys::affinity(parked.pid)?;
            ensure!(got == *reserved, "the runtime gave CPUs {got}, not the reserved {reserved}");
        }
        Ok(parked)
    }

    fn exec(
        &self,
        subject: &Subject,
        init: Init,
        process: &Value,
        stdio: ChildEnds,
    ) -> Result<Parked> {
        let mut process = process.clone();
        if subject.record.exec_cpus == ExecCpus::First {
            let first = sys::affinity(init.pid)?.iter().take(1).collect::<CpuSet>().to_string();
            process["execCPUAffinity"] = serde_json::json!({"initial": first, "final": first});
        }
        // runc gives an exec the container's score if the spec has one, and otherwise its own.
        let set_score = |pid: &str| {
            let score = process["oomScoreAdj"].as_i64();
            score.map_or(Ok(()), |score| {
                files::write(Path::new(&format!("/proc/{pid}/oom_score_adj")), score)
            })
        };
        set_score("self")?;
        // In memory, for its environment may hold secrets.
        let mut definition = scratch_file()?;
        definition.write_all(process.to_string().as_bytes())?;
        let mut run = Run::new(self, subject, "exec")?;
        run.command.args(["--detach", "--process", &path_of(&definition)]);
        let parked = run.launch(stdio, process["terminal"] == true)?;
        // It may have exited already.
        let _ = set_score(&parked.pid.to_string());
        Ok(parked)
    }

    fn needs_start(&self, _: &Subject) -> bool {
        true
    }

    fn start(&self, subject: &Subject, _: u32) -> Result<()> {
        Run::new(self, subject, "start")?.finish()
    }

    fn checkpoint(&self, subject: &Subject, checkpoint: &Checkpoint) -> Result<()> {
        let mut run = Run::new(self, subject, "checkpoint")?;
        run.command.args(["--image-path", &checkpoint.path]).args(&checkpoint.flags);
        run.command.args((!checkpoint.exit).then_some("--leave-running"));
        run.finish()
    }

    fn deleted(&self, subject: &Subject, had_cgroup: bool) -> Result<()> {
        if !had_cgroup {
            // The runtime would kill whatever is in there now.
            let forgotten = std::fs::remove_dir_all(state_root(subject).join(&subject.record.id));
            return Stage::Poststop
                .run(subject, None)
                .and(forgotten.context("remove the runtime's state"));
        }
        let mut run = Run::new(self, subject, "delete")?;
        run.command.arg("--force");
        run.finish()
    }
}

/// What a runtime says that it can do.
pub fn features(runtime: &Path) -> Result<Value> {
    let context = || format!("{} features", runtime.display());
    let output = Command::new(runtime)
        .arg("features")
        .stderr(Stdio::null())
        .output()
        .with_context(context)?;
    serde_json::from_slice(&output.stdout).with_context(context)
}

/// One execution of the runtime.
struct Run<'a> {
    command: Command,
    subject: &'a Subject,
    title: String,
    log: File,
}

impl<'a> Run<'a> {
    fn new(Delegate(runtime): &Delegate, subject: &'a Subject, verb: &str) -> Result<Self> {
        // Older runtimes pass the mask that they inherit on to the container.
        sys::set_affinity(&CpuSet::every()).context("reset the CPU affinity")?;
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
        let name = runtime.file_name().unwrap_or_default().display();
        Ok(Self { command, subject, title: format!("{name} {verb}"), log })
    }

    /// Runs a command that leaves a process behind.
    fn launch(mut self, stdio: ChildEnds, terminal: bool) -> Result<Parked> {
        // The worker's directory is the bundle, whose own path may be too long for a socket.
        let worker = std::process::id();
        let [pid_file, socket] = ["pid", "console"]
            .map(|kind| Scratch(format!("/proc/{worker}/cwd/berth.{worker}.{kind}").into()));
        self.command.arg("--pid-file").arg(&pid_file.0);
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
        Ok(Parked { pid: files::parse(&pid_file.0)?, gate: None, terminal })
    }

    fn finish(mut self) -> Result<()> {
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
fn state_root(subject: &Subject) -> PathBuf {
    subject.record.state_dir.join("runtime").join(&subject.record.namespace)
}

/// The runtime has exited, so its message is waiting or will never come.
fn receive_terminal(console: &UnixListener) -> Result<OwnedFd> {
    console.set_nonblocking(true)?;
    let (stream, _) = console.accept()?;
    let (_, mut fds) = Channel::from(OwnedFd::from(stream)).receive_bytes(&mut [0; 4096])?;
    fds.pop().context("the runtime sent none")
}

fn scratch_file() -> Result<File> {
    Ok(memfd_create("berth", MemfdFlags::CLOEXEC)?.into())
}

/// A name for one of the worker's descriptors, which the runtime does not inherit.
fn path_of(file: &File) -> String {
    format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd())
}

/// A path that is removed afterwards.
struct Scratch(PathBuf);

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = files::remove(&self.0);
    }
}
