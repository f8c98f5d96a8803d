//! An OCI spec as plain JSON, so that editing it loses no field.

use std::path::Path;

use berth_config::names::GRANT_DESTINATION;
use berth_config::request::{Request, Scope};
use berth_config::{CpuListError, CpuSet};
use berth_sys::files;
use serde_json::{Map, Value};

use crate::cgroup_parent::{self, Origin};
use crate::error::Error;
use crate::pod::SHARES_PER_CPU;

const CPU: [&str; 3] = ["linux", "resources", "cpu"];
const DEFAULT_PERIOD_US: u64 = 100_000;

/// A `config.json`.
#[derive(Debug, Clone, PartialEq)]
pub struct RawSpec(Value);

impl RawSpec {
    /// The size of the largest that berth reads.
    pub const MAX_BYTES: u64 = berth_config::MAX_SPEC_BYTES;

    /// Reads one from a file.
    pub fn read(path: &Path) -> Result<Self, Error> {
        Self::parse(&files::read_bounded(path, Self::MAX_BYTES)?)
    }

    /// Parses JSON, which must be an object.
    pub fn parse(json: &[u8]) -> Result<Self, Error> {
        match serde_json::from_slice(json) {
            Ok(value @ Value::Object(_)) => Ok(Self(value)),
            Ok(_) => Err(Error::Spec("the top level is not an object".to_owned())),
            Err(error) => Err(Error::SpecSyntax(error)),
        }
    }

    /// The whole document.
    pub fn value(&self) -> &Value {
        &self.0
    }

    /// The same, by value.
    pub fn into_value(self) -> Value {
        self.0
    }

    /// What the container asks of berth.
    pub fn request(&self) -> Result<Request, Error> {
        Ok(match self.origin() {
            Origin::Nomad { .. } => {
                Request::parse_with_meta(&self.annotations()?, self.environment())
            }
            _ => Request::parse(self.annotations()?, self.scope()),
        }?)
    }

    /// An image can have Nomad's variables, but cannot mount an allocation's shared folder.
    fn has_allocation(&self) -> bool {
        let Some(folder) = self.env("NOMAD_ALLOC_DIR") else { return false };
        let is_shared_folder = |mount: &Value| {
            mount["destination"] == folder
                && mount["source"].as_str().is_some_and(|source| source.ends_with("/alloc"))
        };
        self.mounts().any(is_shared_folder)
    }

    fn annotations(&self) -> Result<Vec<(&str, &str)>, Error> {
        let annotations = self.0["annotations"].as_object().into_iter().flatten();
        annotations
            .map(|(key, value)| match value.as_str() {
                Some(text) => Ok((key.as_str(), text)),
                None => Err(Error::Spec(format!("annotation {key:?} is not a string"))),
            })
            .collect()
    }

    /// Whether it is in a pod, and under which name.
    pub fn scope(&self) -> Scope<'_> {
        let annotation = |key| self.annotation(key);
        let containerds = annotation("io.kubernetes.cri.container-type")
            .map(|kind| (kind, annotation("io.kubernetes.cri.container-name").unwrap_or("")));
        // Podman sets CRI-O's type too, on containers that have no name in Kubernetes.
        let crios = || match annotation("io.kubernetes.cri-o.ContainerType")? {
            "sandbox" => Some(("sandbox", "")),
            kind => Some((kind, annotation("io.kubernetes.container.name")?)),
        };
        match containerds.or_else(crios) {
            None => Scope::Alone,
            Some(("sandbox", _)) => Scope::Pause,
            Some((_, name)) => Scope::InPod(name),
        }
    }

    /// Its pod's name, from containerd or CRI-O.
    pub fn pod_name(&self) -> Option<&str> {
        self.annotation("io.kubernetes.cri.sandbox-name")
            .or_else(|| self.annotation("io.kubernetes.pod.name"))
    }

    /// Its pod's namespace in Kubernetes.
    pub fn pod_namespace(&self) -> Option<&str> {
        self.annotation("io.kubernetes.cri.sandbox-namespace")
            .or_else(|| self.annotation("io.kubernetes.pod.namespace"))
    }

    /// The value of an annotation.
    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.0["annotations"][key].as_str()
    }

    pub(crate) fn origin(&self) -> Origin {
        if self.scope() != Scope::Alone {
            Origin::Pod
        } else if self.env("NOMAD_ALLOC_ID").is_some() && self.has_allocation() {
            // From 2.0.5 on, a task without cores has a cpuset too: Nomad's shared one.
            let lists = [self.cpu("cpus").as_str(), self.env("NOMAD_CPU_CORES")];
            Origin::Nomad { has_cores: lists.iter().all(|it| !it.unwrap_or("").trim().is_empty()) }
        } else if self.cpu("realtimeRuntime").as_i64().is_some_and(|budget| budget != 0) {
            Origin::Realtime
        } else {
            Origin::Plain
        }
    }

    /// Sets an annotation.
    pub fn annotate(&mut self, key: &str, value: &str) -> Result<(), Error> {
        self.object(&["annotations"])?.insert(key.into(), value.into());
        Ok(())
    }

    /// The entries of `mounts`.
    pub fn mounts(&self) -> impl Iterator<Item = &Value> {
        self.0["mounts"].as_array().into_iter().flatten()
    }

    /// The same, to be changed.
    pub fn mounts_mut(&mut self) -> impl Iterator<Item = &mut Value> {
        self.0.get_mut("mounts").and_then(Value::as_array_mut).into_iter().flatten()
    }

    /// Whether Podman wrote it.
    pub fn is_podmans(&self) -> bool {
        self.0["annotations"]["io.container.manager"] == "libpod"
    }

    /// `linux.cgroupsPath`, or nothing.
    pub fn cgroups_path(&self) -> &str {
        self.0["linux"]["cgroupsPath"].as_str().unwrap_or_default()
    }

    /// The last part of [`cgroups_path`](Self::cgroups_path), in the form of either driver.
    pub fn cgroup_name(&self) -> &str {
        let path = self.cgroups_path();
        match cgroup_parent::systemd_parts(path) {
            Some([.., name]) => name,
            None => path.trim_end_matches('/').rsplit('/').next().unwrap_or_default(),
        }
    }

    /// `None` if the spec has no cpuset.
    pub(crate) fn cpuset(&self) -> Result<Option<CpuSet>, Error> {
        self.list("cpus")
    }

    /// `None` if the spec names no memory nodes.
    pub fn mems(&self) -> Result<Option<CpuSet>, Error> {
        self.list("mems")
    }

    /// Whether Nomad, or kubelet's static policy, has given the container `cpus` as its own.
    pub(crate) fn is_exclusive(&self, cpus: &CpuSet) -> bool {
        match (self.scope(), self.origin()) {
            (Scope::InPod(_), _) => {
                self.cpu("shares").as_u64() == Some(cpus.len() as u64 * SHARES_PER_CPU)
                    && cgroup_parent::is_in_guaranteed_pod(self.cgroups_path())
            }
            (_, Origin::Nomad { .. }) => {
                self.env("NOMAD_CPU_CORES").is_some_and(|list| list.parse().as_ref() == Ok(cpus))
            }
            _ => false,
        }
    }

    /// Whether something is mounted where the device plugin has its grant mounted.
    pub fn has_grant_mount(&self) -> bool {
        self.mounts().any(|mount| mount["destination"] == GRANT_DESTINATION)
    }

    /// Whole CPUs that a pod's container requests.
    pub(crate) fn requested_cpus(&self) -> usize {
        (self.cpu("shares").as_u64().unwrap_or(0) / SHARES_PER_CPU).try_into().unwrap_or(usize::MAX)
    }

    pub(crate) fn set_placement(&mut self, cgroup: &str, cpus: &CpuSet) -> Result<(), Error> {
        self.object(&["linux"])?.insert("cgroupsPath".into(), cgroup.into());
        self.object(&CPU)?.insert("cpus".into(), cpus.to_string().into());
        if let Some(nodes) = self.mems()? {
            self.object(&CPU)?.insert("mems".into(), nodes.to_string().into());
        }
        Ok(())
    }

    /// Tells the container which CPUs are its own, and removes a quota that could only throttle it.
    pub(crate) fn set_reserved(&mut self, cpus: &CpuSet) -> Result<(), Error> {
        if self.has_redundant_quota(cpus) {
            self.object(&CPU)?.insert("quota".into(), (-1).into());
        }
        export_cpus(self.object(&["process"])?.entry("env").or_insert(Value::Null), cpus);
        Ok(())
    }

    /// Whether its CFS quota is [redundant](quota_is_redundant) on `cpus`.
    pub fn has_redundant_quota(&self, cpus: &CpuSet) -> bool {
        quota_is_redundant(self.cpu("quota").as_i64(), self.cpu("period").as_u64(), cpus)
    }

    pub(crate) fn bind_memory(&mut self, node: u32) -> Result<(), Error> {
        self.object(&CPU)?.insert("mems".into(), node.to_string().into());
        Ok(())
    }

    fn list(&self, field: &'static str) -> Result<Option<CpuSet>, Error> {
        let text = match self.cpu(field) {
            Value::Null => "",
            Value::String(text) => text,
            _ => return Err(Error::Spec(format!("linux.resources.cpu.{field}: not a string"))),
        };
        let set =
            parse_cpuset(field, text).map_err(|source| Error::SpecCpuList { field, source })?;
        Ok(Some(set).filter(|set| !set.is_empty()))
    }

    fn cpu(&self, field: &str) -> &Value {
        &CPU.iter().fold(&self.0, |value, key| &value[key])[field]
    }

    /// A variable of init's environment.
    pub fn env(&self, name: &str) -> Option<&str> {
        self.environment().rev().find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))
    }

    pub(crate) fn environment(&self) -> impl DoubleEndedIterator<Item = &str> {
        self.0["process"]["env"].as_array().into_iter().flatten().filter_map(Value::as_str)
    }

    /// The object at `path`, created if it is absent.
    fn object(&mut self, path: &[&str]) -> Result<&mut Map<String, Value>, Error> {
        let mut object = self.0.as_object_mut();
        for key in path {
            object = object.and_then(|object| {
                let value = object.entry(*key).or_insert(Value::Null);
                if value.is_null() {
                    *value = Map::new().into();
                }
                value.as_object_mut()
            });
        }
        object.ok_or_else(|| Error::Spec(format!("{} is not an object", path.join("."))))
    }
}

impl From<Map<String, Value>> for RawSpec {
    fn from(fields: Map<String, Value>) -> Self {
        Self(fields.into())
    }
}

/// Reads a spec's `cpus` or `mems`, as `field` says. `N` is the last one that is online.
pub fn parse_cpuset(field: &str, list: &str) -> Result<CpuSet, CpuListError> {
    CpuSet::from_kernel_list(list, || {
        let kind = if field == "mems" { "node" } else { "cpu" };
        let online =
            files::parse::<CpuSet>(Path::new(&format!("/sys/devices/system/{kind}/online")));
        // A kernel without NUMA has no such file, and one node.
        online.ok().and_then(|online| online.iter().last()).unwrap_or(0)
    })
}

/// Sets `BERTH_CPUS` in the `env` of an OCI process.
pub fn export_cpus(env: &mut Value, cpus: &CpuSet) {
    let mut entries = env.as_array().cloned().unwrap_or_default();
    entries.retain(|entry| !entry.as_str().is_some_and(|text| text.starts_with("BERTH_CPUS=")));
    entries.push(format!("BERTH_CPUS={cpus}").into());
    *env = entries.into();
}

/// Whether a CFS quota allows at least what `cpus` can deliver. Such a quota limits nothing, yet
/// rounding in the kernel's accounting still throttles a busy container.
pub fn quota_is_redundant(quota: Option<i64>, period: Option<u64>, cpus: &CpuSet) -> bool {
    let period = period.filter(|&period| period > 0).unwrap_or(DEFAULT_PERIOD_US);
    let quota = quota.and_then(|quota| u64::try_from(quota).ok()).unwrap_or(0);
    quota > 0 && quota / period >= cpus.len() as u64
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_image_alone_cannot_bring_meta_keys() {
        let env = ["NOMAD_ALLOC_ID=1", "NOMAD_ALLOC_DIR=/alloc", "NOMAD_META_berth_log=file"];
        let is_read = |source| {
            let mounts = json!([{"destination": "/alloc", "source": source}]);
            RawSpec(json!({"process": {"env": env}, "mounts": mounts}))
                .request()
                .unwrap()
                .log
                .is_some()
        };
        assert_eq!(["/opt/nomad/alloc/1/alloc", "/volumes/3f9c/_data"].map(is_read), [true, false]);
    }

    #[test]
    fn injection_changes_only_what_it_means_to() {
        let spec = |path, cpu, env| {
            json!({
                "x-vendor": {"big": u64::MAX},
                "process": {"env": env, "future": [1]},
                "linux": {"cgroupsPath": path, "resources": {"cpu": cpu}},
            })
        };
        let mut raw =
            RawSpec(spec("/a", json!({"quota": 200_000}), json!(["BERTH_CPUS=9", "A=1"])));
        let cpus = "2-3".parse().unwrap();
        raw.set_placement("/b/c", &cpus).unwrap();
        raw.set_reserved(&cpus).unwrap();
        let cpu = json!({"quota": -1, "cpus": "2-3"});
        assert_eq!(raw.0, spec("/b/c", cpu, json!(["A=1", "BERTH_CPUS=2-3"])));
    }

    #[test]
    fn missing_objects_are_made_and_wrong_ones_named() {
        let place = |json: &str| {
            let mut raw = RawSpec::parse(json.as_bytes())?;
            raw.set_placement("/a", &CpuSet::from_iter([1]))?;
            raw.cpuset()
        };
        assert_eq!(place(r#"{"linux": null}"#).unwrap(), Some(CpuSet::from_iter([1])));
        let error = place(r#"{"linux": {"resources": 3}}"#).unwrap_err().to_string();
        assert_eq!(error, "config.json: linux.resources.cpu is not an object");
        assert!(place("[]").is_err());
    }

    #[test]
    fn only_what_kubelet_or_nomad_has_made_exclusive_is_adopted() {
        let cpus = "2-3".parse().unwrap();
        let with_mount = |mut env: Value, source: &str| {
            env.as_array_mut().unwrap().push("NOMAD_ALLOC_DIR=/alloc".into());
            let mounts = json!([{"source": source, "destination": "/alloc"}]);
            RawSpec(json!({"process": {"env": env}, "mounts": mounts})).is_exclusive(&cpus)
        };
        assert!(!with_mount(
            json!(["NOMAD_ALLOC_ID=a", "NOMAD_CPU_CORES=2,3"]),
            "/volumes/v/_data"
        ));
        let nomad = |env| with_mount(env, "/opt/nomad/alloc/a/alloc");
        assert!(nomad(json!(["NOMAD_ALLOC_ID=a", "NOMAD_CPU_CORES=2,3"])));
        assert!(!nomad(json!(["NOMAD_ALLOC_ID=a", "NOMAD_CPU_CORES=2"])));
        assert!(!nomad(json!(["NOMAD_ALLOC_ID=a", "NOMAD_CPU_CORES= "])));
        assert!(!nomad(json!(["NOMAD_CPU_CORES=2,3"])));

        let pod = |kind, path, shares| {
            let linux = json!({"cgroupsPath": path, "resources": {"cpu": {"shares": shares}}});
            let annotations = json!({"io.kubernetes.cri.container-type": kind});
            RawSpec(json!({"annotations": annotations, "linux": linux})).is_exclusive(&cpus)
        };
        for path in ["/kubepods/pod1/c", "/root/kubepods/pod1/c", "kubepods-pod1.slice:cri:c"] {
            assert!(pod("container", path, 2048), "{path}");
            assert!(!pod("container", path, 2560) && !pod("sandbox", path, 2048), "{path}");
        }
        assert!(pod("container", "root-kubepods-pod1.slice:cri:c", 2048));
        for path in ["/kubepods/burstable/pod1/c", "kubepods-burstable-pod1.slice:cri:c", ""] {
            assert!(!pod("container", path, 2048), "{path}");
        }
    }

    #[test]
    fn a_quota_below_the_cpu_count_stays() {
        let two = "0-1".parse().unwrap();
        assert!(quota_is_redundant(Some(200_000), None, &two));
        assert!(quota_is_redundant(Some(100_000), Some(50_000), &two));
        assert!(!quota_is_redundant(Some(199_999), Some(100_000), &two));
        assert!(!quota_is_redundant(Some(-1), None, &two));
    }

    #[test]
    fn fuzz_a_spec_that_is_planned_has_a_cgroup_of_its_own_and_takes_its_injection() {
        let samples = [
            r#"{"annotations":{"berth.cores":"1"},"linux":{"cgroupsPath":"a-b.slice:p:c","resources":{"cpu":{"cpus":"0-3","quota":5,"period":1}}}}"#,
            r#"{"process":{"env":["NOMAD_ALLOC_ID=1","NOMAD_CPU_CORES=2"]},"linux":{"cgroupsPath":"/docker/c","resources":{"cpu":{"cpus":"2"}}}}"#,
            r#"{"annotations":{"io.kubernetes.cri.container-type":"container"},"linux":{"cgroupsPath":"/kubepods/p/c","resources":{"cpu":{"shares":1024,"cpus":"1"}}}}"#,
        ];
        berth_fuzz::fuzz(&samples, |bytes, _| {
            let container = crate::ContainerRef::new("n", "c", "/".as_ref());
            let Ok(mut spec) = RawSpec::parse(bytes) else { return };
            let Ok(plan) = crate::Plan::new(&Default::default(), container, &spec) else { return };
            assert!(plan.location.path.parent().is_some());
            let cpus = "1".parse().unwrap();
            if spec
                .set_placement(&plan.location.in_spec, &cpus)
                .and(spec.set_reserved(&cpus))
                .is_ok()
            {
                assert_eq!(
                    (spec.cpuset().unwrap(), spec.env("BERTH_CPUS")),
                    (Some(cpus), Some("1"))
                );
            }
        });
    }
}
