//! The files in a container's bundle.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Context;
use berth_config::MAX_SPEC_BYTES;
use berth_sys::files::{self, FileError, unless_gone};
use oci_spec::runtime::Spec;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::error::Error;
use crate::record::Record;
use crate::spec;

const SPEC: &str = "config.json";
const RECORD: &str = "berth.json";
const PID: &str = "init.pid";
const ADDRESS: &str = "address";

/// A bundle directory. A method that returns `None` has found no such file.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Bundle(PathBuf);

impl Bundle {
    /// The bundle at `dir`.
    pub fn new(dir: impl Into<PathBuf>) -> Self {
        Self(dir.into())
    }

    /// Its directory.
    pub fn dir(&self) -> &Path {
        &self.0
    }

    /// Makes it the working directory, as hooks and OCI runtimes expect.
    pub fn enter(&self) -> Result<(), Error> {
        Ok(std::env::set_current_dir(&self.0).map_err(FileError::at("enter", &self.0))?)
    }

    /// Where the snapshotter's mounts go.
    pub fn rootfs(&self) -> PathBuf {
        self.0.join("rootfs")
    }

    /// `config.json`, as [`spec::parse`] reads it.
    pub fn read_spec(&self) -> Result<Map<String, Value>, Error> {
        spec::parse::<Spec>(&self.spec_bytes()?)
    }

    pub(crate) fn spec_bytes(&self) -> Result<Vec<u8>, FileError> {
        files::read_bounded(&self.0.join(SPEC), MAX_SPEC_BYTES)
    }

    /// The spec's annotations, without the cost of keeping the rest.
    pub fn read_annotations(&self) -> Result<BTreeMap<String, String>, Error> {
        #[derive(Deserialize)]
        struct Annotated {
            annotations: BTreeMap<String, String>,
        }
        Ok(serde_json::from_slice::<Annotated>(&self.spec_bytes()?).context(SPEC)?.annotations)
    }

    /// Replaces `config.json`.
    pub fn write_spec(&self, spec: &Value) -> Result<(), Error> {
        self.write_json(SPEC, spec, 0o644)
    }

    /// `berth.json`.
    pub fn read_record(&self) -> Result<Option<Record>, Error> {
        self.read_json(RECORD)
    }

    /// Replaces `berth.json`.
    pub fn write_record(&self, record: &Record) -> Result<(), Error> {
        self.write_json(RECORD, record, 0o600)
    }

    /// Removes `berth.json`, which says that nothing is left to delete.
    pub fn remove_record(&self) -> Result<(), Error> {
        Ok(files::remove(&self.0.join(RECORD))?)
    }

    pub(crate) fn pid_file(&self) -> PathBuf {
        self.0.join(PID)
    }

    /// `init.pid`.
    pub fn read_pid(&self) -> Result<Option<u32>, Error> {
        self.read_json(PID)
    }

    /// Replaces `init.pid`.
    pub fn write_pid(&self, pid: u32) -> Result<(), Error> {
        self.write_json(PID, &pid, 0o644)
    }

    /// The address of the shim's socket.
    pub fn read_address(&self) -> Result<Option<String>, Error> {
        Ok(unless_gone(files::read(&self.0.join(ADDRESS)))?)
    }

    /// containerd 1.x finds the shim through this file after a restart. It must have no newline.
    pub fn write_address(&self, address: &str) -> Result<(), Error> {
        Ok(files::replace(&self.0.join(ADDRESS), address.as_bytes(), 0o644)?)
    }

    /// Reads the JSON file `name`.
    pub fn read_json<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, Error> {
        let path = self.0.join(name);
        let json = unless_gone(files::read(&path))?;
        let value = json.map(|json| serde_json::from_str(&json)).transpose();
        Ok(value.with_context(|| format!("parse {path:?}"))?)
    }

    /// Replaces the JSON file `name`, whole or not at all.
    pub fn write_json(&self, name: &str, value: &impl Serialize, mode: u32) -> Result<(), Error> {
        let path = self.0.join(name);
        let json = serde_json::to_vec(value).map_err(FileError::at("encode", &path))?;
        Ok(files::replace(&path, &json, mode)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_without_the_optional_fields_is_read() {
        let dir = tempfile::tempdir().unwrap();
        let record = r#"{"namespace":"default","id":"db","state_dir":"/run/berth",
            "cgroup":"/berth/reserved/default--db","mounts_rootfs":true,"reserved":"2-3",
            "exec_cpus":"all","exec_oom":"first","no_new_keyring":false}"#;
        std::fs::write(dir.path().join(RECORD), record).unwrap();
        let bundle = Bundle::new(dir.path());
        assert_eq!(bundle.read_record().unwrap().unwrap().cgroup.leaf(), "default--db");
    }
}
