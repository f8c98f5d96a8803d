//! kubelet's files: its sockets, its record of allocated devices, and its CPU manager's policy.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use berth_config::names::CORES_RESOURCE;
use berth_ledger::grants::Allocation;
use berth_sys::files::{self, unless_gone};
use prost::Message;
use serde::Deserialize;
use serde_json::Value;

use super::api::ContainerAllocateResponse;

const MAX_BYTES: u64 = 16 << 20;

/// kubelet's `--root-dir`.
#[derive(Clone)]
pub struct Kubelet(pub PathBuf);

/// `PodDevicesEntry` in kubelet's `devicemanager/checkpoint`.
#[derive(Deserialize)]
struct Entry {
    #[serde(rename = "PodUID")]
    pod_uid: String,
    #[serde(rename = "ContainerName")]
    container: String,
    /// By NUMA node.
    #[serde(rename = "DeviceIDs")]
    ids: BTreeMap<String, Vec<String>>,
    #[serde(rename = "AllocResp")]
    response: String,
}

impl Kubelet {
    pub const DEFAULT_DIR: &str = "/var/lib/kubelet";

    /// A file in the directory of the plugins' sockets. That is under the default directory, whatever
    /// `--root-dir` says, unless a distribution has built kubelet with another.
    pub fn plugin_file(&self, name: &str) -> PathBuf {
        let own = self.0.join("device-plugins");
        if own.is_dir() { own } else { Path::new(Self::DEFAULT_DIR).join("device-plugins") }
            .join(name)
    }

    /// Whether its CPU manager gives containers CPUs of their own.
    pub fn has_static_policy(&self) -> Result<bool> {
        let state = read_json(&self.0.join("cpu_manager_state"))?;
        Ok(state.is_some_and(|state| state["policyName"] == "static"))
    }

    /// Its allocations of berth's resource, if it has a checkpoint. That keeps those of a pod that has
    /// ended until kubelet next writes it.
    pub fn allocations(&self) -> Result<Option<Vec<Allocation>>> {
        let path = self.plugin_file("kubelet_internal_checkpoint");
        let allocations = read_json(&path)?.as_ref().map(allocations_in).transpose();
        allocations.with_context(|| format!("read {path:?}"))
    }
}

fn read_json(path: &Path) -> Result<Option<Value>> {
    let json = unless_gone(files::read_bounded(path, MAX_BYTES))?;
    let value = json.as_deref().map(serde_json::from_slice).transpose();
    value.with_context(|| format!("read {path:?}"))
}

fn allocations_in(checkpoint: &Value) -> Result<Vec<Allocation>> {
    let entries = checkpoint["Data"].get("PodDeviceEntries").context("its format is unknown")?;
    let read = |entry: &Value| {
        let Entry { pod_uid, container, ids, response } = Entry::deserialize(entry)?;
        let mut response = ContainerAllocateResponse::decode(&*BASE64_STANDARD.decode(response)?)?;
        let path = response.mounts.pop().context("an allocation has no mount")?.host_path;
        let ids = ids.values().flatten().map(|id| id.parse()).collect::<Result<_, _>>()?;
        Ok(Allocation::new(path.into(), ids, pod_uid, container))
    };
    let entries = entries.as_array().into_iter().flatten();
    entries.filter(|entry| entry["ResourceName"] == CORES_RESOURCE).map(read).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const CHECKPOINT: &str = r#"{"Data":{"PodDeviceEntries":[
        {"PodUID":"a","ContainerName":"c","ResourceName":"other/gpu","DeviceIDs":{"0":["x"]},"AllocResp":""},
        {"PodUID":"b","ContainerName":"db","ResourceName":"berth.local/cores","DeviceIDs":{"-1":["2","0"]},
        "AllocResp":"EgoKAi9kEgIvZxgB"}],"RegisteredDevices":{}},"Checksum":1}"#;

    #[test]
    fn only_berths_allocations_are_read() {
        let read = |text| allocations_in(&serde_json::from_str(text).unwrap());
        let expected = Allocation::new("/g".into(), [0, 2].into(), "b".into(), "db".into());
        assert_eq!(read(CHECKPOINT).unwrap(), [expected]);
        assert_eq!(read(r#"{"Data":{"PodDeviceEntries":null}}"#).unwrap(), []);
        assert!(read(r#"{"data":"of a later kubelet"}"#).is_err());
    }

    #[test]
    fn fuzz_a_checkpoint_has_no_more_allocations_than_entries() {
        berth_fuzz::fuzz(&[CHECKPOINT], |bytes, _| {
            let Ok(checkpoint) = serde_json::from_slice::<Value>(bytes) else { return };
            let entries = checkpoint["Data"]["PodDeviceEntries"].as_array().map_or(0, Vec::len);
            assert!(allocations_in(&checkpoint).unwrap_or_default().len() <= entries);
        });
    }
}
