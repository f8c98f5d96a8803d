//! A box with containerd in it.

use std::collections::BTreeSet;
use std::ops::Deref;
use std::path::Path;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, ensure};

use crate::grpc::Connection;
use crate::sandbox::{Daemon, Ran, Resident};
use crate::{Sandbox, eventually, image, read_example, tools};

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
/// One under berth's parents, under ctr's, or with a random id in its name.
const CONTAINERS_CGROUP: &str = ".*/(berth/[a-z]*|berth-[a-z]*.slice|default)/.*|.*[0-9a-f]{64}.*";
/// berth's settings file, in the box.
pub const SETTINGS: &str = "/run/berth.toml";

/// What a bed is made of.
#[derive(Debug, Clone, Copy)]
pub struct Options<'a> {
    /// One of [`CONTAINERDS`].
    pub containerd: &'a str,
    /// Further programs to put on `PATH`.
    pub engines: &'a [&'a str],
    /// berth's `engine` setting. By default `$BERTH_TEST_ENGINE`, or else `auto`.
    pub engine: &'a str,
    /// Whether the engines use the systemd cgroup driver: by default, if `$BERTH_TEST_DRIVER` says so.
    pub systemd: bool,
    /// The CPUs of the box.
    pub cpus: &'a str,
    /// Whether containerd serves CRI.
    pub cri: bool,
    /// A command, such as `taskset`, through which containerd is started.
    pub wrapper: &'a [&'a str],
    /// Whether containerd and its shims log at debug level.
    pub debug: bool,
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
            engines: &["runc-1.4"],
            cpus: "0-1",
            cri: false,
            wrapper: &[],
            debug: false,
        }
    }
}

/// containerd, berth and the stock shim. CPU 0 is the system's, which by default leaves 1 to reserve.
pub struct Bed {
    sandbox: Sandbox,
    /// Whether the engines use the systemd cgroup driver.
    pub systemd: bool,
    engine: String,
    launch: Vec<String>,
    containerd: Mutex<Option<Daemon>>,
}

impl Deref for Bed {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.sandbox
    }
}

impl Bed {
    /// A bed with the newest containerd.
    pub fn new() -> Result<Self> {
        Self::with(Options::default())
    }

    /// A bed for what only the native engine does.
    pub fn native() -> Result<Self> {
        Self::with(Options { engine: "native", ..Options::default() })
    }

    /// A bed on all eight CPUs of the guest: cores 0-1 and 2-3 on node 0, 4-5 and 6-7 on node 1.
    pub fn whole_guest() -> Result<Self> {
        tools::require_guest()?;
        Self::with(Options { cpus: "0-7", ..Options::default() })
    }

    /// A bed as described.
    pub fn with(options: Options<'_>) -> Result<Self> {
        let shim = tools::shim_binary()?;
        let mut dirs = vec![shim.parent().context("the shim has no directory")?.to_owned()];
        let delegate = match options.engine {
            "runc" => Some("runc-1.4"),
            "crun" => Some("crun"),
            _ => None,
        };
        for engine in [options.containerd].iter().chain(options.engines).chain(&delegate) {
            dirs.push(tools::engine_dir(engine)?);
        }
        let sandbox = Sandbox::start(options.cpus, &dirs, options.systemd)?;
        if options.engine == "crun" || options.engines.contains(&"crun") {
            // crun refuses a hybrid host, which makes this the bed with pure cgroup v1.
            sandbox.sh("[ ! -d /sys/fs/cgroup/unified ] || { umount /sys/fs/cgroup/unified; rmdir /sys/fs/cgroup/unified; }")?;
            if options.systemd {
                sandbox.start_system_bus()?;
            }
        }
        image::unpack(&sandbox)?;
        sandbox.write("/run/containerd.toml", configuration(&options, &shim)?)?;

        let settings = format!("BERTH_CONFIG={SETTINGS}");
        let launch =
            [options.wrapper, &["env", &settings, "containerd", "-c", "/run/containerd.toml"]]
                .concat();
        let launch = launch.into_iter().map(str::to_owned).collect();
        let bed = Self {
            sandbox,
            systemd: options.systemd,
            engine: options.engine.to_owned(),
            launch,
            containerd: Mutex::default(),
        };
        bed.set_settings("")?;
        bed.start_containerd()?;
        Ok(bed)
    }

    /// Replaces berth's settings for the containers that follow. The text continues `[cores]`,
    /// where CPU 0 alone is the system's even if CPU 1 is its sibling.
    pub fn set_settings(&self, toml: &str) -> Result<()> {
        self.write(SETTINGS, format!("engine = '{}'\n[cores]\nsystem = '0'\n{toml}", self.engine))
    }

    /// Starts containerd, and returns when it serves.
    pub fn start_containerd(&self) -> Result<()> {
        let launch: Vec<_> = self.launch.iter().map(String::as_str).collect();
        self.containerd().replace(self.daemon("containerd", &launch)?);
        let serves =
            || self.connect()?.call::<_, ()>("containerd.services.version.v1.Version/Version", &());
        eventually(serves).with_context(|| self.log())
    }

    /// Ends containerd with a signal, by name.
    pub fn stop_containerd(&self, signal: &str) -> Result<()> {
        self.stop(self.containerd().take().context("containerd is not running")?, signal)
    }

    /// containerd's log, which includes its shims'.
    pub fn log(&self) -> String {
        self.read("/var/log/containerd.log").unwrap_or_default()
    }

    /// Gives containerd the busybox image, in a namespace.
    pub fn import_image(&self, namespace: &str) -> Result<()> {
        image::archive(self)?;
        self.run(&["ctr", "-n", namespace, "image", "import", image::ARCHIVE])?.ok().map(drop)
    }

    /// Runs `ctr` with `words`, split at spaces, followed by `rest` as it is.
    pub fn ctr(&self, words: &str, rest: &[&str]) -> Result<Ran> {
        self.run(&[&["ctr"], &words.split_whitespace().collect::<Vec<_>>()[..], rest].concat())
    }

    /// The cgroup that berth gives an API task of a class: `reserved` or `shared`.
    pub fn cgroup_of(&self, class: &str, id: &str) -> String {
        match self.systemd {
            true => format!("/berth.slice/berth-{class}.slice/test-{NAMESPACE}--{id}.scope"),
            false => format!("/berth/{class}/{NAMESPACE}--{id}"),
        }
    }

    /// Runs the `berth` tool on the bed's settings, in a shell: `words` may redirect.
    pub fn berth(&self, words: &str) -> Result<Ran> {
        self.run(&["bash", "-o", "pipefail", "-c", &format!("berth --config {SETTINGS} {words}")])
    }

    /// What a command of the tool prints with `--json`, whether it succeeds or not.
    pub fn berth_json(&self, words: &str) -> Result<serde_json::Value> {
        let ran = self.berth(&format!("{words} --json"))?;
        serde_json::from_str(&ran.stdout).with_context(|| format!("{ran:#?}"))
    }

    /// A task's bundle, in the box.
    pub fn bundle(&self, id: &str) -> String {
        format!("{BUNDLES}/{NAMESPACE}/{id}")
    }

    /// Every process of any shim.
    pub fn helpers(&self) -> Vec<Resident> {
        let is_shim = |process: &Resident| process.program().starts_with("containerd-shim");
        self.processes().into_iter().filter(is_shim).collect()
    }

    /// The servers of berth's shim that are running.
    pub fn shims(&self) -> Vec<Resident> {
        let is_server = |process: &Resident| {
            process.program() == "containerd-shim-berth-v2" && process.command.ends_with(" start")
        };
        self.processes().into_iter().filter(is_server).collect()
    }

    /// The distinct masks of those servers.
    pub fn shim_masks(&self) -> Result<Vec<String>> {
        let masks = self.shims().into_iter().map(|shim| self.mask(shim.pid));
        Ok(masks.collect::<Result<BTreeSet<_>>>()?.into_iter().collect())
    }

    /// Waits until the log holds `text`.
    pub fn await_log(&self, text: &str) -> Result<()> {
        eventually(|| {
            ensure!(self.log().contains(text), "{text:?} was not logged");
            Ok(())
        })
    }

    /// The file names of the ledger's records in a folder: `reserved`, `pooled` or `shims`.
    pub fn ledger(&self, shelf: &str) -> Vec<String> {
        self.list(format!("/run/berth/ledger/{shelf}"))
    }

    /// Waits until no container has left a process, mount, cgroup, socket or claim.
    pub fn assert_clean(&self) -> Result<()> {
        self.assert_only(&[])
    }

    /// Waits until nothing is left but `kept`, which are earlier [`traces`](Self::traces).
    pub fn assert_only(&self, kept: &[String]) -> Result<()> {
        eventually(|| {
            let left = self.traces_beyond(kept)?;
            ensure!(left.is_empty(), "left behind: {left:#?}");
            Ok(())
        })
    }

    /// The traces that are not among `kept`. A process is the same whatever it has executed since.
    pub fn traces_beyond(&self, kept: &[String]) -> Result<Vec<String>> {
        let is_kept =
            |it: &String| kept.iter().any(|old| old.split('\t').next() == it.split('\t').next());
        Ok(self.traces()?.into_iter().filter(|it| !is_kept(it)).collect())
    }

    /// The processes, mounts, cgroups, sockets and claims of containers.
    pub fn traces(&self) -> Result<Vec<String>> {
        let daemons = ["sleep infinity", "containerd -c", "dockerd ", "/usr/bin/dbus-daemon"];
        let is_ours =
            |it: &Resident| it.pid == 1 || daemons.iter().any(|name| it.command.starts_with(name));
        let processes = self.processes().into_iter().filter(|process| !is_ours(process));
        let mut traces: Vec<_> =
            processes.map(|it| format!("process {}\t{}", it.pid, it.command)).collect();
        let mounts = self.read("/proc/1/mounts")?;
        traces.extend(mounts.lines().filter(|line| line.contains(BUNDLES)).map(str::to_owned));
        let sockets = self.list("/run/containerd/s").into_iter().filter(|it| !it.starts_with('.'));
        traces.extend(sockets.map(|name| format!("socket {name}")));
        traces.extend(["reserved", "pooled", "shims"].iter().flat_map(|shelf| self.ledger(shelf)));
        // A cgroup can go while it is being looked at.
        let cgroups = eventually(|| {
            self.sh(&format!(
                "find /sys/fs/cgroup/ -regextype egrep -type d -regex '{CONTAINERS_CGROUP}'"
            ))
        })?;
        // crun keeps a cache there too.
        let delegated = self.list(format!("/run/berth/runtime/{NAMESPACE}"));
        traces.extend(delegated.into_iter().filter(|name| !name.starts_with('.')));
        Ok(traces.into_iter().chain(cgroups.lines().map(str::to_owned)).collect())
    }

    fn containerd(&self) -> MutexGuard<'_, Option<Daemon>> {
        self.containerd.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn connect(&self) -> Result<Connection> {
        Connection::open(&self.path(SOCKET))
    }
}

impl Drop for Bed {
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

/// Version 2 of the format, which every tested containerd reads. CRI has berth under two handlers:
/// `berth` and `berth-by-path`, from the two examples that are shipped.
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
