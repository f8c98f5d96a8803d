//! The sandbox that `sandbox.sh` creates, and running commands in it.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, ensure};
use rustix::process::{Signal, pidfd_send_signal};

use crate::{default_timeout, eventually};

const CGROUPS: &str = "/sys/fs/cgroup";

/// Sandboxes share the host's CPUs, so a process runs only one at a time.
static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());

/// A running sandbox. Dropping it kills every process in it.
pub struct Sandbox {
    script: Child,
    /// The pid of its init process, as the host sees it.
    init_pid: u32,
    name: String,
    path: OsString,
    _lock: MutexGuard<'static, ()>,
}

/// The exit status and output of a command.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CommandOutput {
    /// Its exit code.
    pub status: u32,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
}

/// A long-running program in the sandbox.
pub struct Daemon {
    /// Its pid in the sandbox.
    pub pid: u32,
    launcher: Child,
}

/// A process in the sandbox.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ProcessInfo {
    /// Its pid in the sandbox.
    pub pid: u32,
    /// Its arguments, joined by spaces.
    pub command: String,
}

impl ProcessInfo {
    /// The file name in its first argument.
    pub fn program(&self) -> &str {
        self.command.split(' ').next().and_then(|path| path.rsplit('/').next()).unwrap_or_default()
    }
}

/// The memory, threads and descriptors that a process uses.
#[derive(Debug, Clone, Copy)]
pub struct ResourceUsage {
    /// Its proportional set size (PSS): each shared page is divided among the processes that map
    /// it.
    pub pss_kib: u64,
    /// Its threads.
    pub threads: u64,
    /// Its open descriptors.
    pub descriptors: u64,
}

impl CommandOutput {
    /// Returns the trimmed standard output, or an error unless the exit status is 0.
    pub fn ok(self) -> Result<String> {
        ensure!(self.status == 0, "{self:#?}");
        Ok(self.stdout.trim().to_owned())
    }
}

impl Sandbox {
    /// Starts a sandbox on `cpus`, with `dirs` at the front of `PATH`. If `systemd` is set, its
    /// init is systemd.
    pub fn start(cpus: &str, dirs: &[PathBuf], systemd: bool) -> Result<Self> {
        ensure!(rustix::process::geteuid().is_root(), "the test environment needs root");
        let lock = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
        let name = format!("berth-sandbox-{}", std::process::id());
        let system = ["/usr/sbin", "/usr/bin", "/sbin", "/bin"].map(PathBuf::from);
        let path = std::env::join_paths(dirs.iter().chain(&system))?;
        let mut script = Command::new("bash")
            .args(["-c", include_str!("../sandbox.sh"), "sandbox.sh", &name, cpus])
            .args(systemd.then_some("systemd"))
            .env("PATH", &path)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let mut line = String::new();
        BufReader::new(script.stdout.take().context("no pipe")?).read_line(&mut line)?;
        let mut sandbox = Self { script, init_pid: 0, name, path, _lock: lock };
        sandbox.init_pid = line
            .trim()
            .parse()
            .with_context(|| format!("the sandbox did not start on CPUs {cpus}"))?;
        if systemd {
            eventually(|| {
                sandbox.sh("test -S /run/systemd/private && systemctl is-active default.target")
            })?;
        }
        Ok(sandbox)
    }

    /// Starts a D-Bus daemon under the sandbox's systemd. crun cannot use systemd's private socket.
    pub fn start_system_bus(&self) -> Result<()> {
        let daemon = "/usr/bin/dbus-daemon --system --address=systemd: --nofork --nopidfile";
        for (kind, section) in [
            ("socket", "[Socket]\nListenStream=/run/dbus/system_bus_socket".to_owned()),
            ("service", format!("[Service]\nType=notify\nStandardOutput=null\nExecStart={daemon}")),
        ] {
            let unit = format!("[Unit]\nDefaultDependencies=no\n{section}\n");
            self.write(format!("/run/systemd/system/dbus.{kind}"), unit)?;
        }
        self.sh("systemctl start dbus.socket && systemctl start dbus.service")?;
        eventually(|| self.sh("busctl status org.freedesktop.systemd1")).map(drop)
    }

    /// The path through which the host reaches an absolute path in the sandbox.
    pub fn path(&self, inside: impl AsRef<Path>) -> PathBuf {
        format!("/proc/{}/root{}", self.init_pid, inside.as_ref().display()).into()
    }

    /// Reads a file in the sandbox.
    pub fn read(&self, inside: impl AsRef<Path>) -> Result<String> {
        let bytes =
            fs::read(self.path(&inside)).with_context(|| format!("read {:?}", inside.as_ref()))?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// Writes a file in the sandbox, and creates its directory.
    pub fn write(&self, inside: impl AsRef<Path>, content: impl AsRef<[u8]>) -> Result<()> {
        let path = self.path(&inside);
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        fs::write(path, content).with_context(|| format!("write {:?}", inside.as_ref()))
    }

    /// The names in a directory of the sandbox; none if it does not exist.
    pub fn list(&self, inside: impl AsRef<Path>) -> Vec<String> {
        let entries = fs::read_dir(self.path(inside)).into_iter().flatten().flatten();
        entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect()
    }

    /// A command that runs in the sandbox's namespaces and cgroup, with none of our environment.
    pub fn command<S: AsRef<OsStr>>(&self, arguments: impl IntoIterator<Item = S>) -> Command {
        let join = r#"for file in $1/$2/daemons/cgroup.procs $1/*/$2/tasks $1/unified/$2/cgroup.procs; do
            [ ! -e "$file" ] || echo 0 >"$file"
        done; shift 2; exec nsenter "$@""#;
        let mut command = Command::new("/bin/sh");
        command.args(["-ec", join, "sh", CGROUPS, &self.name]);
        command
            .args(["-t", &self.init_pid.to_string(), "-m", "-p", "-n", "-i", "-u", "-C", "--"])
            .args(arguments);
        command
            .env_clear()
            .env("PATH", &self.path)
            .env("HOME", "/run/tmp")
            .env("TMPDIR", "/run/tmp");
        // Keeps containerd and Docker from loading AppArmor profiles into the host's kernel. See
        // `hostSupports` in containerd's pkg/apparmor.
        command.env("container", "berth-sandbox").stdin(Stdio::null());
        command
    }

    /// Runs a command and waits for it to exit.
    pub fn run(&self, arguments: &[&str]) -> Result<CommandOutput> {
        let limit = (default_timeout() * 2).as_secs().to_string();
        let output =
            self.command([&["timeout", "-s", "KILL", &limit], arguments].concat()).output()?;
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let status =
            output.status.code().with_context(|| format!("{arguments:?} hung or was killed"))?;
        Ok(CommandOutput {
            status: status as u32,
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        })
    }

    /// Runs a shell script that must succeed, and returns its trimmed output.
    pub fn sh(&self, script: &str) -> Result<String> {
        self.run(&["bash", "-euo", "pipefail", "-c", script])?
            .ok()
            .with_context(|| script.to_owned())
    }

    /// Starts a program whose output goes to `/var/log/NAME.log`.
    pub fn daemon(&self, name: &str, arguments: &[&str]) -> Result<Daemon> {
        // A signal that was ignored when the tests began would otherwise reach runc's containers.
        let script =
            format!(r#"echo $$; exec env --default-signal "$@" >>/var/log/{name}.log 2>&1"#);
        let mut command = self.command([&["sh", "-c", &script, "sh"], arguments].concat());
        let mut launcher = command.stdout(Stdio::piped()).spawn()?;
        let mut line = String::new();
        BufReader::new(launcher.stdout.take().context("no pipe")?).read_line(&mut line)?;
        Ok(Daemon {
            pid: line.trim().parse().with_context(|| format!("{name} did not start"))?,
            launcher,
        })
    }

    /// Sends a signal, by name, to a process in the sandbox.
    pub fn kill(&self, signal: &str, pid: u32) -> Result<()> {
        self.sh(&format!("kill -{signal} {pid}")).map(drop)
    }

    /// Sends SIGKILL directly, without the delay of running `kill`. Returns whether the process
    /// existed.
    pub fn kill_now(&self, pid: u32) -> bool {
        let process = fs::File::open(self.path(format!("/proc/{pid}")));
        process.is_ok_and(|process| pidfd_send_signal(process, Signal::KILL).is_ok())
    }

    /// Signals the sandbox's init from outside. From inside it would take no SIGSTOP.
    pub fn signal_init(&self, signal: Signal) -> Result<()> {
        let pid = rustix::process::Pid::from_raw(self.init_pid as i32).context("no init")?;
        Ok(rustix::process::kill_process(pid, signal)?)
    }

    /// Stops a daemon with the named signal, and waits until it has exited.
    pub fn stop(&self, mut daemon: Daemon, signal: &str) -> Result<()> {
        // It may have been killed already.
        self.kill(signal, daemon.pid)
            .or_else(|error| self.status(daemon.pid, "State").err().map(drop).ok_or(error))?;
        eventually(|| daemon.launcher.try_wait()?.map(drop).context("the daemon is still running"))
    }

    /// Every process in the sandbox, zombies included.
    pub fn processes(&self) -> Vec<ProcessInfo> {
        let describe = |name: String| {
            let pid = name.parse().ok()?;
            let command = self.read(format!("/proc/{pid}/cmdline")).ok()?;
            Some(ProcessInfo { pid, command: command.replace('\0', " ").trim().to_owned() })
        };
        self.list("/proc").into_iter().filter_map(describe).collect()
    }

    /// A field of `/proc/PID/status`.
    pub fn status(&self, pid: u32, field: &str) -> Result<String> {
        let status = self.read(format!("/proc/{pid}/status"))?;
        let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
        Ok(value.with_context(|| format!("process {pid} has no {field}"))?.trim().to_owned())
    }

    /// Measures a process's resource usage.
    pub fn resource_usage(&self, pid: u32) -> Result<ResourceUsage> {
        let memory = self.read(format!("/proc/{pid}/smaps_rollup"))?;
        let pss = memory.lines().find_map(|line| line.strip_prefix("Pss:")?.strip_suffix("kB"));
        Ok(ResourceUsage {
            pss_kib: pss.context("the kernel gives no PSS")?.trim().parse()?,
            threads: self.status(pid, "Threads")?.parse()?,
            descriptors: self.list(format!("/proc/{pid}/fd")).len() as u64,
        })
    }

    /// How many descriptors a process has open.
    pub fn descriptors(&self, pid: u32) -> usize {
        self.list(format!("/proc/{pid}/fd")).len()
    }

    /// A process's CPU affinity mask, as a list.
    pub fn mask(&self, pid: u32) -> Result<String> {
        self.status(pid, "Cpus_allowed_list")
    }

    /// Lets cpuset partitions in the sandbox take `cpus` from the host. See `cpuset.cpus.exclusive`
    /// in the kernel's Documentation/admin-guide/cgroup-v2.rst.
    pub fn allow_partitions(&self, cpus: &str) -> Result<()> {
        Ok(fs::write(format!("{CGROUPS}/{}/cpuset.cpus.exclusive", self.name), cpus)?)
    }

    /// Whether the controllers have the cgroup v2 interface.
    pub fn is_cgroup_v2(&self) -> bool {
        Path::new(CGROUPS).join("cgroup.controllers").exists()
    }

    /// The directory of a cgroup, in the hierarchy that has `controller`.
    pub fn cgroup_dir(&self, controller: &str, cgroup: &str) -> String {
        format!("{CGROUPS}/{}{cgroup}", if self.is_cgroup_v2() { "" } else { controller })
    }

    /// The distinct cgroups of a process, over all hierarchies, as the sandbox sees them.
    pub fn cgroups(&self, pid: u32) -> Result<Vec<String>> {
        let text = self.run(&["cat", &format!("/proc/{pid}/cgroup")])?.ok()?;
        let mut paths: Vec<_> =
            text.lines().filter_map(|line| Some(line.splitn(3, ':').nth(2)?.to_owned())).collect();
        paths.sort();
        paths.dedup();
        Ok(paths)
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        drop(self.script.stdin.take());
        let _ = self.script.wait();
    }
}
