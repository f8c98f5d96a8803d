//! What berth keeps in a container's bundle. `delete` gets no options and may run after the server
//! has died, so everything that undoing a container takes is written here first.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use berth_config::{CgroupPath, CpuSet, ExecCpus, ExecOom};
use berth_hooks::RawSpec;
use berth_hooks::cgroup::{Cgroup, Driver, Layout};
use berth_hooks::files::{self, unless_gone};
use oci_spec::runtime::Spec;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::reaper::Exit;

const SPEC: &str = "config.json";
const RECORD: &str = "berth.json";
const EXIT: &str = "berth.exit";
const PID: &str = "init.pid";
const ADDRESS: &str = "address";

/// A bundle directory.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Bundle(PathBuf);

/// Exists from before a create's first change to the host until the last has been undone.
/// A later release's `delete` reads it, so fields are only ever added, with defaults.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Record {
    pub namespace: String,
    pub id: String,
    pub state_dir: PathBuf,
    pub cgroup: CgroupPath,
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
    /// The CFS quota that the engine last gave, which a reservation may have lifted.
    #[serde(default)]
    pub quota: Option<i64>,
    pub exec_cpus: ExecCpus,
    pub exec_oom: ExecOom,
    pub no_new_keyring: bool,
    #[serde(default)]
    pub no_pivot_root: bool,
    /// Whether the settings forbid any use of an OCI runtime.
    #[serde(default)]
    pub native_only: bool,
    /// The inodes of init's standard streams, which a restore replaces.
    #[serde(default)]
    pub pipes: [Option<u64>; 3],
    /// The limits that the engine last gave, if they are not the spec's.
    #[serde(default)]
    pub memory: Option<MemoryLimits>,
    /// The CFS period that the engine last gave, if it is not the spec's.
    #[serde(default)]
    pub period: Option<u64>,
    /// Whether the delete must leave out the poststop hooks: runc would not have begun this
    /// container, or they have run.
    #[serde(default)]
    pub skips_poststop: bool,
    /// The runtime options `Root` and `CriuWorkPath`.
    #[serde(default)]
    pub runtime_root: Option<PathBuf>,
    #[serde(default)]
    pub criu_work_path: Option<PathBuf>,
    /// The runtime options `IoUid` and `IoGid`.
    #[serde(default)]
    pub io_owner: (u32, u32),
}

/// A spec's `memory.limit` and `memory.swap`, where 0 is "not set".
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemoryLimits {
    pub limit: i64,
    pub swap: i64,
}

impl Record {
    /// Its cgroup on this host.
    pub fn cgroup_in(&self, layout: &Layout) -> Cgroup {
        layout.cgroup(self.cgroup.clone()).with_driver(self.driver)
    }
}

impl Bundle {
    pub fn new(dir: impl Into<PathBuf>) -> Self {
        Self(dir.into())
    }

    pub fn dir(&self) -> &Path {
        &self.0
    }

    /// Where the snapshotter's mounts go.
    pub fn rootfs(&self) -> PathBuf {
        self.0.join("rootfs")
    }

    pub fn read_spec(&self) -> Result<RawSpec> {
        let json = files::read_bounded(&self.0.join(SPEC), RawSpec::MAX_BYTES)?;
        Ok(crate::spec::parse::<Spec>(&json)?.into())
    }

    /// The spec's annotations, without the cost of keeping the rest.
    pub fn read_annotations(&self) -> Result<BTreeMap<String, String>> {
        #[derive(Deserialize)]
        struct Annotated {
            annotations: BTreeMap<String, String>,
        }
        let json = files::read_bounded(&self.0.join(SPEC), RawSpec::MAX_BYTES)?;
        Ok(serde_json::from_slice::<Annotated>(&json)?.annotations)
    }

    pub fn write_spec(&self, spec: &RawSpec) -> Result<()> {
        self.write(SPEC, spec.value(), 0o644)
    }

    pub fn read_record(&self) -> Result<Option<Record>> {
        self.read(RECORD)
    }

    pub fn write_record(&self, record: &Record) -> Result<()> {
        self.write(RECORD, record, 0o600)
    }

    pub fn remove_record(&self) -> Result<()> {
        Ok(files::remove(&self.0.join(RECORD))?)
    }

    pub fn pid_file(&self) -> PathBuf {
        self.0.join(PID)
    }

    pub fn read_pid(&self) -> Result<Option<u32>> {
        self.read(PID)
    }

    pub fn write_pid(&self, pid: u32) -> Result<()> {
        self.write(PID, &pid, 0o644)
    }

    pub fn read_exit(&self) -> Result<Option<Exit>> {
        self.read(EXIT)
    }

    /// Keeps init's exit, for `delete` to report should the server die before the engine asks.
    pub fn write_exit(&self, exit: Exit) -> Result<()> {
        self.write(EXIT, &exit, 0o600)
    }

    pub fn read_address(&self) -> Result<Option<String>> {
        Ok(unless_gone(files::read(&self.0.join(ADDRESS)))?)
    }

    /// containerd 1.x finds the shim through this file after a restart. It must have no newline.
    pub fn write_address(&self, address: &str) -> Result<()> {
        Ok(files::replace(&self.0.join(ADDRESS), address.as_bytes(), 0o644)?)
    }

    fn read<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let path = self.0.join(name);
        let json = unless_gone(files::read(&path))?;
        let value = json.map(|json| serde_json::from_str(&json)).transpose();
        value.with_context(|| format!("parse {path:?}"))
    }

    fn write(&self, name: &str, value: &impl Serialize, mode: u32) -> Result<()> {
        Ok(files::replace(&self.0.join(name), &serde_json::to_vec(value)?, mode)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_releases_files_are_read() {
        let dir = tempfile::tempdir().unwrap();
        let record = r#"{"namespace":"default","id":"db","state_dir":"/run/berth",
            "cgroup":"/berth/reserved/default--db","mounts_rootfs":true,"reserved":"2-3",
            "exec_cpus":"all","exec_oom":"first","no_new_keyring":false}"#;
        let exit = r#"{"status":3,"at":{"secs_since_epoch":1800000000,"nanos_since_epoch":5}}"#;
        std::fs::write(dir.path().join(RECORD), record).unwrap();
        std::fs::write(dir.path().join(EXIT), exit).unwrap();
        let bundle = Bundle::new(dir.path());
        assert_eq!(bundle.read_record().unwrap().unwrap().cgroup.leaf(), "default--db");
        assert_eq!(bundle.read_exit().unwrap().unwrap().status, 3);
    }
}
