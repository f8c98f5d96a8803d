//! All that deleting a container takes. The shim's `delete` command gets no options, and can run
//! after the server has died.

use std::path::PathBuf;

use berth_cgroups::{Cgroup, Driver, Layout};
use berth_config::request::{ExecCpus, ExecOom, Request};
use berth_config::settings::{Engine, Settings};
use berth_config::{CgroupPath, CpuSet};
use oci_spec::runtime::Spec;
use serde::{Deserialize, Serialize};

use crate::options::RuncOptions;
use crate::spec;

/// The bundle's `berth.json`. It exists from before a create's first change to the host until the last
/// has been undone. A later release's `delete` reads it, so fields are only ever added, with
/// defaults.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Record {
    /// The containerd namespace.
    pub namespace: String,
    /// The container's id.
    pub id: String,
    /// The setting, as it was at the create.
    pub state_dir: PathBuf,
    /// The container's cgroup.
    pub cgroup: CgroupPath,
    /// Who manages that.
    #[serde(default)]
    pub driver: Driver,
    /// The OCI runtime that it is delegated to.
    #[serde(default)]
    pub runtime: Option<PathBuf>,
    /// Whether berth mounts the root filesystem.
    pub mounts_rootfs: bool,
    /// The container's own CPUs, once it has them.
    pub reserved: Option<CpuSet>,
    /// Whether they are kept from the whole host.
    #[serde(default)]
    pub has_partition: bool,
    /// The CFS quota that the container manager last sent, which a reservation may have removed.
    #[serde(default)]
    pub quota: Option<i64>,
    /// `berth.exec-cpus`.
    pub exec_cpus: ExecCpus,
    /// `berth.exec-oom`.
    pub exec_oom: ExecOom,
    /// The runtime option `NoNewKeyring`.
    pub no_new_keyring: bool,
    /// The runtime option `NoPivotRoot`.
    #[serde(default)]
    pub no_pivot_root: bool,
    /// Whether the settings forbid any use of an OCI runtime.
    #[serde(default)]
    pub native_only: bool,
    /// The inodes of init's standard streams, which a restore replaces.
    #[serde(default)]
    pub pipes: [Option<u64>; 3],
    /// The limits that the container manager last sent, if they are not the spec's.
    #[serde(default)]
    pub memory: Option<MemoryLimits>,
    /// The CFS period that the container manager last sent, if it is not the spec's.
    #[serde(default)]
    pub period: Option<u64>,
    /// Whether the delete runs no poststop hooks: there are none, runc would not have begun to create
    /// this container, or they have run.
    #[serde(default)]
    pub skips_poststop: bool,
    /// The runtime option `Root`.
    #[serde(default)]
    pub runtime_root: Option<PathBuf>,
    /// The runtime option `CriuWorkPath`.
    #[serde(default)]
    pub criu_work_path: Option<PathBuf>,
    /// The runtime options `IoUid` and `IoGid`.
    #[serde(default)]
    pub io_owner: (u32, u32),
    /// The version of the shim that created it. Version 0.1.0 wrote none.
    #[serde(default)]
    pub shim_version: Option<String>,
    /// Set while its create may be waiting for CPUs. The cgroup is not its own until then.
    #[serde(default)]
    pub is_waiting: bool,
    /// The memory nodes that the container manager last sent.
    #[serde(default)]
    pub mems: Option<CpuSet>,
    /// The NUMA node to which its memory has been bound.
    #[serde(default)]
    pub node: Option<u32>,
    /// Whether its cgroup has a child for init and one for execs, under `berth.exec-cpus=shared`.
    #[serde(default)]
    pub is_split: bool,
    /// Whether its reservation follows its CPU request in a pod.
    #[serde(default)]
    pub follows_request: bool,
}

/// A spec's `memory.limit` and `memory.swap`, where 0 is "not set".
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MemoryLimits {
    /// In bytes; -1 for no limit.
    pub limit: i64,
    /// Of memory and swap together.
    pub swap: i64,
}

impl Record {
    /// The record of a container that has no CPUs, pipes or mounts yet, for the native engine.
    pub fn new(
        namespace: &str,
        id: &str,
        cgroup: &Cgroup,
        settings: &Settings,
        options: &RuncOptions,
        request: &Request,
        spec: &Spec,
    ) -> Self {
        let path = |text: &str| (!text.is_empty()).then(|| text.into());
        Self {
            namespace: namespace.to_owned(),
            id: id.to_owned(),
            state_dir: settings.state_dir.clone(),
            cgroup: cgroup.path().clone(),
            driver: cgroup.driver(),
            runtime: None,
            mounts_rootfs: false,
            reserved: None,
            has_partition: false,
            quota: spec::resources(spec).and_then(|resources| resources.cpu().as_ref()?.quota()),
            exec_cpus: request.exec_cpus,
            exec_oom: request.exec_oom,
            no_new_keyring: options.no_new_keyring,
            no_pivot_root: options.no_pivot_root,
            native_only: settings.engine == Engine::Native,
            pipes: [None; 3],
            memory: None,
            period: None,
            skips_poststop: true,
            runtime_root: path(&options.root),
            criu_work_path: path(&options.criu_work_path),
            io_owner: (options.io_uid, options.io_gid),
            shim_version: Some(env!("CARGO_PKG_VERSION").to_owned()),
            is_waiting: false,
            mems: None,
            node: None,
            is_split: false,
            follows_request: false,
        }
    }

    /// Its cgroup on this host.
    pub fn cgroup_in(&self, layout: &Layout) -> Cgroup {
        Cgroup::new(layout, self.cgroup.clone(), self.driver)
    }

    /// `native`, or the file name of the OCI runtime.
    pub fn engine_name(&self) -> String {
        match &self.runtime {
            Some(runtime) => runtime.file_name().unwrap_or_default().display().to_string(),
            None => "native".to_owned(),
        }
    }
}

impl MemoryLimits {
    /// `swap` includes `limit`.
    pub fn new(limit: i64, swap: i64) -> Self {
        Self { limit, swap }
    }
}
