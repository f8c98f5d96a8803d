//! The settings and their defaults.

use std::path::PathBuf;
use std::time::Duration;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use crate::cgroup_path::CgroupPath;
use crate::cpu_set::CpuSet;
use crate::deserialize::duration;
use crate::logs::Logs;
use crate::placement_options::Isolation;

/// Validated settings. [`Default`] gives the values that apply when there is no file.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settings {
    /// The directory of the ledger. A host has only one.
    pub state_dir: PathBuf,
    /// The engine that launches containers.
    pub engine: Engine,
    /// The `[cores]` table.
    pub cores: Cores,
    /// The `[cgroups]` table.
    pub cgroups: Cgroups,
    /// The `[logs]` table.
    pub logs: Logs,
}

/// The `engine` setting.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Engine {
    /// Let berth choose.
    #[default]
    Auto,
    /// berth's native engine.
    Native,
    /// Delegate to this OCI runtime, given by name or path.
    Runtime(String),
}

/// Limits on what containers can reserve.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Cores {
    /// CPUs that are never reserved. `None` means CPU 0, with its siblings if the host has more
    /// than one core.
    pub system: Option<CpuSet>,
    /// Whether shared containers may run on the `system` CPUs.
    pub share_system: bool,
    /// Whether containers may ask for `berth.isolation=host` or `quiet`, and for `berth.wake-latency`.
    pub allow_host_isolation: bool,
    /// The isolation of a reservation that has no `berth.isolation`.
    pub isolation: Isolation,
    /// The most CPUs one container may reserve.
    pub max_per_container: Option<usize>,
    /// The most CPUs reserved at one time.
    pub max_reserved: Option<usize>,
    /// How long `berth.hold` keeps CPUs after their last container has ended. Zero turns holds off.
    #[serde(deserialize_with = "duration")]
    pub hold_for: Duration,
    /// How long a create waits under `berth.cores-full=wait`.
    #[serde(deserialize_with = "duration")]
    pub wait: Duration,
}

/// Where containers' cgroups go.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Cgroups {
    /// Replaces the container manager's default parent for reserved containers; `None` keeps it.
    #[serde(deserialize_with = "path_or_empty")]
    pub reserved_parent: Option<CgroupPath>,
    /// The same for all other containers.
    #[serde(deserialize_with = "path_or_empty")]
    pub shared_parent: Option<CgroupPath>,
    /// `berth.cgroup-parent` must be under one of these.
    pub allowed_parents: Vec<CgroupPath>,
}

impl Engine {
    /// Any name other than `auto` and `native` is taken as an OCI runtime.
    pub(super) fn from_name(name: &str) -> Self {
        match name.trim() {
            name if name.is_empty() || name.eq_ignore_ascii_case("auto") => Self::Auto,
            name if name.eq_ignore_ascii_case("native") => Self::Native,
            name if ["runc", "crun"].iter().any(|known| name.eq_ignore_ascii_case(known)) => {
                Self::Runtime(name.to_ascii_lowercase())
            }
            runtime => Self::Runtime(runtime.to_owned()),
        }
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            state_dir: "/run/berth".into(),
            engine: Engine::default(),
            cores: Cores::default(),
            cgroups: Cgroups::default(),
            logs: Logs::default(),
        }
    }
}

impl Default for Cores {
    fn default() -> Self {
        Self {
            system: None,
            share_system: true,
            allow_host_isolation: false,
            isolation: Isolation::Containers,
            max_per_container: None,
            max_reserved: None,
            hold_for: Duration::from_secs(600),
            wait: Duration::from_secs(30),
        }
    }
}

impl Default for Cgroups {
    fn default() -> Self {
        Self {
            reserved_parent: "/berth/reserved".parse().ok(),
            shared_parent: "/berth/shared".parse().ok(),
            allowed_parents: Vec::new(),
        }
    }
}

fn path_or_empty<'de, D: Deserializer<'de>>(input: D) -> Result<Option<CgroupPath>, D::Error> {
    match String::deserialize(input)?.trim() {
        "" => Ok(None),
        path => path.parse().map(Some).map_err(D::Error::custom),
    }
}
