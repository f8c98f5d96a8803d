//! A sandbox with containerd in it.

use std::collections::BTreeSet;
use std::ops::Deref;
use std::path::Path;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, ensure};

use crate::grpc::Connection;
use crate::sandbox::{CommandOutput, Daemon, ProcessInfo};
use crate::{RUNC_PROGRAM, Sandbox, eventually, image, paths, read_example};

/// berth's runtime type.
pub const BERTH: &str = "io.containerd.berth.v2";
/// The stock shim's.
pub const RUNC: &str = "io.containerd.runc.v2";
/// The namespace of tasks made through `ctr` or the API.
pub const NAMESPACE: &str = "default";
/// Every containerd that berth is tested with.
pub const CONTAINERDS: [&str; 3] = ["containerd-1.6", "containerd-1.7", "containerd-2.1"];

pub(crate) const SOCKET: &str = "/run/containerd/containerd.sock";
const BUNDLES: &str = "/run/containerd/io.containerd.runtime.v2.task";
/// Matches a container's cgroup: one under berth's or ctr's parent cgroups, or one with a 64-digit
/// container id in its name.
const CONTAINERS_CGROUP: &str = ".*/(berth/[a-z]*|berth-[a-z]*.slice|default)/.*|.*[0-9a-f]{64}.*";
/// berth's settings file, in the sandbox.
pub const SETTINGS: &str = "/run/berth.toml";

/// The directory of the failpoints, in the sandbox.
const FAILPOINTS: &str = "/run/failpoints";

/// The configuration of a [`TestEnv`].
#[derive(Debug, Clone, Copy)]
pub struct Options<'a> {
    /// One of [`CONTAINERDS`].
    pub containerd: &'a str,
    /// Further programs to put on `PATH`, by their names in `fetch-engines.sh`.
    pub programs: &'a [&'a str],
    /// berth's `engine` setting. By default `$BERTH_TEST_ENGINE`, or else `auto`.
    pub engine: &'a str,
    /// Whether to use the systemd cgroup driver. By default, if `$BERTH_TEST_DRIVER` is `systemd`.
    pub systemd: bool,
    /// The CPUs of the sandbox.
    pub cpus: &'a str,
    /// Whether containerd serves CRI.
    pub cri: bool,
    /// A command, such as `taskset`, through which containerd is started.
    pub wrapper: &'a [&'a str],
    /// Whether containerd and its shims log at debug level.
    pub debug: bool,
    /// Whether the shim has failpoints, which [`TestEnv::arm`] arms.
    pub failpoints: bool,
}

impl Default for Options<'_> {
    fn default() -> Self {
        static ENGINE: LazyLock<String> = LazyLock::new(|| {
            std::env::var("BERTH_TEST_ENGINE").unwrap_or_else(|_| "auto".to_owned())
        });
        Self {
            engine: &ENGINE,
            systemd: std::env::var("BERTH_TEST_DRIVER").is_ok_and(|driver| driver == "systemd"),
            containerd: "containerd-2.1",
            programs: &[RUNC_PROGRAM],
            cpus: "0-1",
            cri: false,
            wrapper: &[],
            debug: false,
            failpoints: false,
        }
    }
}

/// A sandbox with containerd, berth and the stock shim. CPU 0 is the system CPU, so by default only
/// CPU 1 can be reserved.
pub struct TestEnv {
    sandbox: Sandbox,
    /// Whether the container managers use the systemd cgroup driver.
    pub systemd: bool,
    engine: String,
    launch: Vec<String>,
    containerd: Mutex<Option<Daemon>>,
}

impl Deref for TestEnv {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.sandbox
    }
}

impl TestEnv {
    /// Starts one with the newest containerd.
    pub fn new() -> Result<Self> {
        Self::with(Options::default())
    }

    /// Starts one that uses the native engine, whatever `$BERTH_TEST_ENGINE` says.
    pub fn native() -> Result<Self> {
        Self::with(Options { engine: "native", ..Options::default() })
    }

    /// Starts one on all eight CPUs of the guest: cores 0-1 and 2-3 on NUMA node 0, and 4-5 and 6-7
    /// on node 1.
    pub fn whole_guest() -> Result<Self> {
        paths::require_guest()?;
        Self::with(Options { cpus: "0-7", ..Options::default() })
    }

    /// Starts one with the given options.
    pub fn with(options: Options<'_>) -> Result<Self> {
        let shim = paths::shim_binary()?;
        let with_failpoints = options.failpoints.then(paths::failpoint_shim_binary).transpose()?;
        let shims = with_failpoints.iter().chain([&shim]);
        let mut dirs = Vec::from_iter(shims.filter_map(|shim| Some(shim.parent()?.to_owned())));
        let delegate = match options.engine {
            "runc" => Some(RUNC_PROGRAM),
            "crun" => Some("crun"),
            _ => None,
        };
        for program in [options.containerd].iter().chain(options.programs).chain(&delegate) {
            dirs.push(paths::program_dir(program)?);
        }
        let sandbox = Sandbox::start(options.cpus, &dirs, options.systemd)?;
        if options.engine == "crun" || options.programs.contains(&"crun") {
            // crun refuses the hybrid cgroup layout, so these tests run on pure cgroup v1.
            sandbox.sh("[ ! -d /sys/fs/cgroup/unified ] || { umount /sys/fs/cgroup/unified; rmdir /sys/fs/cgroup/unified; }")?;
            if options.systemd {
                sandbox.start_system_bus()?;
            }
        }
        image::unpack(&sandbox)?;
        std::fs::create_dir(sandbox.path(FAILPOINTS))?;
        sandbox.write("/run/containerd.toml", configuration(&options, &shim)?)?;

        let settings = format!("BERTH_CONFIG={SETTINGS}");
        let failpoints = format!("BERTH_FAILPOINTS={FAILPOINTS}");
        let variables = [&*settings, &*failpoints];
        let variables = &variables[..=usize::from(options.failpoints)];
        let containerd = ["containerd", "-c", "/run/containerd.toml"];
        let launch = [options.wrapper, &["env"], variables, &containerd].concat();
        let launch = launch.into_iter().map(str::to_owned).collect();
        let env = Self {
            sandbox,
            systemd: options.systemd,
            engine: options.engine.to_owned(),
            launch,
            containerd: Mutex::default(),
        };
        env.set_settings("")?;
        env.start_containerd()?;
        Ok(env)
    }

    /// Replaces berth's settings for containers created from now on. `toml` is appended to the
    /// `[cores]` table, which makes CPU 0 the only system CPU even if CPU 1 is its SMT sibling.
    pub fn set_settings(&self, toml: &str) -> Result<()> {
        self.write(SETTINGS, format!("engine = '{}'\n[cores]\nsystem = '0'\n{toml}", self.engine))
    }

    /// Overrides keys of the `[cores]` table, in `config.d`.
    pub fn override_cores(&self, toml: &str) -> Result<()> {
        self.write("/run/config.d/test.toml", format!("[cores]\n{toml}"))
    }

    /// Starts containerd, and waits until it answers.
    pub fn start_containerd(&self) -> Result<()> {
        let launch: Vec<_> = self.launch.iter().map(String::as_str).collect();
        self.containerd().replace(self.daemon("containerd", &launch)?);
        let answers =
            || self.connect()?.call::<_, ()>("containerd.services.version.v1.Version/Version", &());
        eventually(answers).with_context(|| self.log())
    }

    /// Stops containerd with the named signal.
    pub fn stop_containerd(&self, signal: &str) -> Result<()> {
        self.stop(self.containerd().take().context("containerd is not running")?, signal)
    }

    /// containerd's log, which includes its shims'.
    pub fn log(&self) -> String {
        self.read("/var/log/containerd.log").unwrap_or_default()
    }

    /// Imports the busybox image into a containerd namespace.
    pub fn import_image(&self, namespace: &str) -> Result<()> {
        image::archive(self)?;
        self.run(&["ctr", "-n", namespace, "image", "import", image::ARCHIVE])?.ok().map(drop)
    }

    /// Imports the directory `root` into a containerd namespace, as the image `name`.
    pub fn import_directory(&self, namespace: &str, root: &str, name: &str) -> Result<()> {
        let archive = "/run/tmp/image.tar";
        image::pack(self, root, name, archive)?;
        self.sh(&format!("ctr -n {namespace} image import {archive}; rm {archive}")).map(drop)
    }

    /// Runs `ctr` with `words`, split at spaces, followed by `rest` as it is.
    pub fn ctr(&self, words: &str, rest: &[&str]) -> Result<CommandOutput> {
        self.run(&[&["ctr"], &words.split_whitespace().collect::<Vec<_>>()[..], rest].concat())
    }

    /// The cgroup of a task created through the API. `class` is `reserved` or `shared`.
    pub fn cgroup_of(&self, class: &str, id: &str) -> String {
        match self.systemd {
            true => format!("/berth.slice/berth-{class}.slice/test-{NAMESPACE}--{id}.scope"),
            false => format!("/berth/{class}/{NAMESPACE}--{id}"),
        }
    }

    /// Runs the `berth` tool with this environment's settings. `words` go through a shell, so they
    /// may include pipes and redirections.
    pub fn berth(&self, words: &str) -> Result<CommandOutput> {
        self.run(&["bash", "-o", "pipefail", "-c", &format!("berth --config {SETTINGS} {words}")])
    }

    /// What a command of the tool prints with `--json`, whether it succeeds or not.
    pub fn berth_json(&self, words: &str) -> Result<serde_json::Value> {
        let result = self.berth(&format!("{words} --json"))?;
        serde_json::from_str(&result.stdout).with_context(|| format!("{result:#?}"))
    }

    /// A task's bundle, in the sandbox.
    pub fn bundle(&self, id: &str) -> String {
        format!("{BUNDLES}/{NAMESPACE}/{id}")
    }

    /// Every process of any shim, workers included.
    pub fn shim_processes(&self) -> Vec<ProcessInfo> {
        let is_shim = |process: &ProcessInfo| process.program().starts_with("containerd-shim");
        self.processes().into_iter().filter(is_shim).collect()
    }

    /// The servers of berth's shim that are running.
    pub fn shims(&self) -> Vec<ProcessInfo> {
        let is_server = |process: &ProcessInfo| {
            process.program() == "containerd-shim-berth-v2" && process.command.ends_with(" start")
        };
        self.processes().into_iter().filter(is_server).collect()
    }

    /// The distinct CPU affinity masks of those servers.
    pub fn shim_masks(&self) -> Result<Vec<String>> {
        let masks = self.shims().into_iter().map(|shim| self.mask(shim.pid));
        Ok(masks.collect::<Result<BTreeSet<_>>>()?.into_iter().collect())
    }

    /// Arms a failpoint with `kill`, `stop` or `error`, and forgets all earlier hits.
    pub fn arm(&self, failpoint: &str, action: &str) -> Result<()> {
        self.sh(&format!("rm -f {FAILPOINTS}/*; echo {action} >/run/action; mv /run/action {FAILPOINTS}/{failpoint}")).map(drop)
    }

    /// Waits until a process has reached an armed failpoint, and returns its pid.
    pub fn await_hit(&self, failpoint: &str) -> Result<u32> {
        let pid = |file: String| file.strip_prefix(failpoint)?.strip_prefix('.')?.parse().ok();
        let hit = || self.list(FAILPOINTS).into_iter().find_map(pid);
        eventually(|| hit().with_context(|| format!("{failpoint} was not reached")))
    }

    /// Waits until the log contains `text`.
    pub fn await_log(&self, text: &str) -> Result<()> {
        eventually(|| {
            ensure!(self.log().contains(text), "{text:?} was not logged");
            Ok(())
        })
    }

    /// The file names of the ledger's records in a directory: `reserved`, `pooled` or `shims`.
    pub fn ledger(&self, dir: &str) -> Vec<String> {
        self.list(format!("/run/berth/ledger/{dir}"))
    }

    /// Waits until no process, mount, cgroup, socket or claim of any container remains.
    pub fn assert_clean(&self) -> Result<()> {
        self.assert_only(&[])
    }

    /// Waits until only `baseline` remains, an earlier result of
    /// [`container_resources`](Self::container_resources).
    pub fn assert_only(&self, baseline: &[String]) -> Result<()> {
        eventually(|| {
            let left = self.leaked_resources(baseline)?;
            ensure!(left.is_empty(), "left behind: {left:#?}");
            Ok(())
        })
    }

    /// The resources that are not in `baseline`. Processes are compared by pid, since their command
    /// line changes when they execute a program.
    pub fn leaked_resources(&self, baseline: &[String]) -> Result<Vec<String>> {
        let is_in_baseline = |it: &String| {
            baseline.iter().any(|old| old.split('\t').next() == it.split('\t').next())
        };
        Ok(self.container_resources()?.into_iter().filter(|it| !is_in_baseline(it)).collect())
    }

    /// The processes, mounts, cgroups, sockets and claims of containers.
    pub fn container_resources(&self) -> Result<Vec<String>> {
        let daemons = ["sleep infinity", "containerd -c", "dockerd ", "/usr/bin/dbus-daemon"];
        let is_daemon = |it: &ProcessInfo| {
            it.pid == 1 || daemons.iter().any(|name| it.command.starts_with(name))
        };
        let processes = self.processes().into_iter().filter(|process| !is_daemon(process));
        let mut resources: Vec<_> =
            processes.map(|it| format!("process {}\t{}", it.pid, it.command)).collect();
        let mounts = self.read("/proc/1/mounts")?;
        resources.extend(mounts.lines().filter(|line| line.contains(BUNDLES)).map(str::to_owned));
        let sockets = self.list("/run/containerd/s").into_iter().filter(|it| !it.starts_with('.'));
        resources.extend(sockets.map(|name| format!("socket {name}")));
        resources.extend(
            ["reserved", "pooled", "shims", "waiting"].iter().flat_map(|dir| self.ledger(dir)),
        );
        // `find` fails if a cgroup is removed during its walk.
        let cgroups = eventually(|| {
            self.sh(&format!(
                "find /sys/fs/cgroup/ -regextype egrep -type d -regex '{CONTAINERS_CGROUP}'"
            ))
        })?;
        // crun keeps a cache there too.
        let delegated = self.list(format!("/run/berth/runtime/{NAMESPACE}"));
        resources.extend(delegated.into_iter().filter(|name| !name.starts_with('.')));
        Ok(resources.into_iter().chain(cgroups.lines().map(str::to_owned)).collect())
    }

    fn containerd(&self) -> MutexGuard<'_, Option<Daemon>> {
        self.containerd.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn connect(&self) -> Result<Connection> {
        Connection::open(&self.path(SOCKET))
    }
}

impl Drop for TestEnv {
    fn drop(&mut self) {
        // The test harness shows this only for a test that fails.
        if std::thread::current().name() != Some("main") {
            let log = self.log();
            let lines: Vec<_> =
                log.lines().filter(|line| !line.contains("copy shim log")).collect();
            println!(
                "containerd's log ends:\n{}",
                lines[lines.len().saturating_sub(20)..].join("\n")
            );
        }
    }
}

/// containerd's configuration, in version 2 of the format, which every tested release reads. CRI
/// has two handlers for berth, `berth` and `berth-by-path`, taken from the two shipped examples.
fn configuration(options: &Options<'_>, shim: &Path) -> Result<String> {
    let level = if options.debug { "debug" } else { "warn" };
    let cri = if options.cri { "" } else { r#", "io.containerd.grpc.v1.cri""# };
    let (image, systemd) = (image::IMAGE, options.systemd);
    let by_type = read_example("containerd-v2.toml")?;
    let by_path = read_example("containerd-v3.toml")?
        .replace("io.containerd.cri.v1.runtime", "io.containerd.grpc.v1.cri")
        .replace("runtimes.berth]", "runtimes.berth-by-path]")
        .replace("/usr/bin/containerd-shim-berth-v2", &shim.to_string_lossy());
    Ok(format!(
        r#"version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.nri.v1.nri", "io.containerd.snapshotter.v1.aufs"{cri}]
[debug]
level = "{level}"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{image}"
restrict_oom_score_adj = true
cni.conf_dir = "/run/cni/conf"
cni.bin_dir = "/run/cni/bin"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "{RUNC}"
options.SystemdCgroup = {systemd}
{by_type}{by_path}"#
    ))
}
