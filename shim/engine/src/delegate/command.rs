//! Running one command of an OCI runtime, such as `runc create`.

use std::fs::File;
use std::io::Seek;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};
use berth_sys::{Channel, files};
use serde_json::Value;

use crate::container::Container;
use crate::interface::{CreatedProcess, StdioFds};
use crate::record::Record;

/// A command line with the global options set, to which the caller adds the subcommand's options.
pub struct RuntimeCommand<'a> {
    pub command: Command,
    container: &'a Container,
    /// Names the command in messages, as in `runc create`.
    description: String,
    /// The runtime's JSON log.
    log: File,
}

impl<'a> RuntimeCommand<'a> {
    pub fn new(runtime: &Path, container: &'a Container, subcommand: &str) -> Result<Self> {
        let log = files::memfd()?;
        let mut command = Command::new(runtime);
        command.arg("--root").arg(state_root(&container.record));
        command.args(["--log-format", "json", "--log", &proc_fd_path(&log)]);
        command.args(container.cgroup.is_scope().then_some("--systemd-cgroup")).arg(subcommand);
        // With containerd's `NOTIFY_SOCKET` set, runc would proxy it into the container and wait
        // for the container to report readiness (`newNotifySocket`).
        command
            .env_remove("NOTIFY_SOCKET")
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        berth_sys::process::set_parent_death_signal(&mut command);
        // Older runtimes let the process inherit their CPU affinity (newer runc has
        // `tryResetCPUAffinity`). After `exec` and `restore` it is already running, so the affinity
        // has to be reset before the runtime starts.
        if ["exec", "restore"].contains(&subcommand) {
            berth_sys::process::reset_affinity_on_exec(&mut command);
        }
        let name = runtime.file_name().unwrap_or_default().display();
        Ok(Self { command, container, description: format!("{name} {subcommand}"), log })
    }

    /// Runs a command that creates a process: `create`, `restore` or `exec`. Wrappers of runc look
    /// for init's pid where containerd's runc shim has it written (`InitPidFile`), so init passes
    /// that as `pid_file`. An exec's pid goes to a temporary file.
    pub fn create_process(
        mut self,
        stdio: StdioFds,
        terminal: bool,
        pid_file: Option<PathBuf>,
    ) -> Result<CreatedProcess> {
        // The worker's working directory is the bundle. The bundle's own path may be too long for a
        // socket address (`sun_path` in unix(7)).
        let worker = std::process::id();
        let [temporary, socket] = ["pid", "console"]
            .map(|kind| TemporaryPath(format!("/proc/{worker}/cwd/berth.{worker}.{kind}").into()));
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
        self.run()?;
        let terminal = console
            .map(|console| receive_terminal(&console))
            .transpose()
            .context("receive the terminal")?;
        Ok(CreatedProcess { pid: files::parse(pid_file)?, start_socket: None, terminal })
    }

    /// Appends the container's id and runs the command. Its error is the last one that it logged.
    pub fn run(mut self) -> Result<()> {
        let status = self
            .command
            .arg(&self.container.record.id)
            .status()
            .with_context(|| self.description.clone())?;
        self.log.rewind()?;
        let mut reason = status.to_string();
        for line in std::io::read_to_string(&self.log).unwrap_or_default().lines() {
            let entry: Value = serde_json::from_str(line).unwrap_or_default();
            match (entry["level"].as_str(), entry["msg"].as_str()) {
                (Some("error" | "fatal"), Some(message)) => {
                    reason = message.replace(char::is_control, " ")
                }
                (Some("warning"), Some(message)) => log::warn!("{}: {message}", self.description),
                _ => {}
            }
        }
        if !status.success() {
            bail!("{}: {reason}", self.description);
        }
        Ok(())
    }
}

/// Where the runtime keeps a directory for each container.
pub fn state_root(record: &Record) -> PathBuf {
    let root = record.runtime_root.clone().unwrap_or_else(|| record.state_dir.join("runtime"));
    root.join(&record.namespace)
}

/// The arguments for the runtime option `CriuWorkPath`.
pub fn criu_work_path_args(container: &Container) -> impl Iterator<Item = &Path> {
    container.record.criu_work_path.iter().flat_map(|path| [Path::new("--work-path"), path])
}

/// Receives the pty master from the console socket. The runtime has exited, so it has either sent
/// that already or never will.
fn receive_terminal(console: &UnixListener) -> Result<OwnedFd> {
    console.set_nonblocking(true)?;
    let (stream, _) = console.accept()?;
    let (_, mut fds) = Channel::from(OwnedFd::from(stream)).receive_bytes(&mut [0; 4096])?;
    fds.pop().context("the runtime sent no file descriptor")
}

/// A path by which the runtime can open one of the worker's files without inheriting it.
pub fn proc_fd_path(file: &File) -> String {
    format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd())
}

/// A path that is unlinked on drop.
struct TemporaryPath(PathBuf);

impl Drop for TemporaryPath {
    fn drop(&mut self) {
        let _ = files::remove(&self.0);
    }
}
