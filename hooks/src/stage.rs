//! What the three stages share: their input, and whether a hook can place a container at all.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use berth_config::request::ExecCpus;
use berth_config::settings::LogTo;
use berth_ledger::RawSpec;
use berth_sys::files;
use serde::Deserialize;

/// The container's state, which a runtime passes to a hook. See "State" in the OCI runtime
/// specification's runtime.md.
#[derive(Deserialize)]
pub struct State {
    pub id: String,
    pub bundle: PathBuf,
    #[serde(default)]
    pub pid: u32,
}

impl State {
    pub fn read() -> Result<Self> {
        let json = read_stdin("the container's state")?;
        serde_json::from_slice(&json).context("parse the container's state on standard input")
    }
}

pub fn read_stdin(what: &str) -> Result<Vec<u8>> {
    ensure!(!std::io::stdin().is_terminal(), "{what} must come on standard input");
    files::read_to_end_bounded(std::io::stdin(), RawSpec::MAX_BYTES).context("read standard input")
}

/// What a hook's claims have in place of containerd's namespace.
pub fn namespace(spec: &RawSpec) -> &'static str {
    if spec.is_podmans() { "podman" } else { "oci" }
}

/// Whether the container can be placed. One that cannot, and asks for nothing, is left as it is.
pub fn can_place(spec: &RawSpec, obstacle: Option<&str>) -> Result<bool> {
    let request = spec.request()?;
    ensure!(
        request.exec_cpus == ExecCpus::All,
        "annotation berth.exec-cpus needs berth's shim: no hook runs for an exec"
    );
    if request.log.is_some_and(|to| to != LogTo::Engine)
        || request.log_full.is_some()
        || request.log_slow.is_some()
    {
        log::warn!(
            "annotations berth.log, berth.log-full and berth.log-slow need berth's shim: the container manager keeps the output"
        );
    }
    let obstacle =
        obstacle.or(is_rootless().then_some("the container manager does not run as root"));
    match obstacle {
        Some(obstacle) if request.reservation.is_some() || request.cgroup_parent.is_some() => {
            bail!("cannot place the container: {obstacle}")
        }
        Some(obstacle) => log::warn!("the container may run on reserved CPUs: {obstacle}"),
        None => {}
    }
    Ok(obstacle.is_none())
}

/// Rootless Podman runs its hooks as the root of a user namespace.
pub fn is_rootless() -> bool {
    let map = files::read(Path::new("/proc/self/uid_map"));
    !rustix::process::geteuid().is_root()
        || map.is_ok_and(|map| !map.split_whitespace().eq(["0", "0", "4294967295"]))
}
