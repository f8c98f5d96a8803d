//! An OCI spec as plain JSON, so that editing it loses no field.

use berth_config::{CpuSet, Scope};
use serde_json::{Map, Value};

use crate::Error;
use crate::parent::Origin;

const CPU: [&str; 3] = ["linux", "resources", "cpu"];
const DEFAULT_PERIOD_US: u64 = 100_000;

/// A `config.json`.
#[derive(Debug, Clone, PartialEq)]
pub struct RawSpec(Value);

impl RawSpec {
    /// Parses JSON, which must be an object.
    pub fn parse(json: &[u8]) -> Result<Self, Error> {
        match serde_json::from_slice(json) {
            Ok(value @ Value::Object(_)) => Ok(Self(value)),
            Ok(_) => Err(Error::Spec("the top level is not an object".to_owned())),
            Err(error) => Err(Error::Spec(error.to_string())),
        }
    }

    /// The whole document.
    pub fn value(&self) -> &Value {
        &self.0
    }

    pub(crate) fn annotations(&self) -> Result<Vec<(&str, &str)>, Error> {
        let annotations = self.0["annotations"].as_object().into_iter().flatten();
        annotations
            .map(|(key, value)| match value.as_str() {
                Some(text) => Ok((key.as_str(), text)),
                None => Err(Error::Spec(format!("annotation {key:?} is not a string"))),
            })
            .collect()
    }

    pub(crate) fn scope(&self) -> Scope<'_> {
        let annotation = |key: &str| self.0["annotations"][key].as_str();
        match annotation("io.kubernetes.cri.container-type") {
            None => Scope::Alone,
            Some("sandbox") => Scope::Pause,
            Some(_) => Scope::InPod(annotation("io.kubernetes.cri.container-name").unwrap_or("")),
        }
    }

    pub(crate) fn origin(&self) -> Origin {
        if self.scope() != Scope::Alone {
            Origin::Pod
        } else if self.env("NOMAD_ALLOC_ID").is_some() {
            Origin::Nomad { has_cores: !self.cpu("cpus").as_str().unwrap_or("").is_empty() }
        } else if self.cpu("realtimeRuntime").as_i64().is_some_and(|budget| budget != 0) {
            Origin::Realtime
        } else {
            Origin::Plain
        }
    }

    pub(crate) fn cgroups_path(&self) -> &str {
        self.0["linux"]["cgroupsPath"].as_str().unwrap_or_default()
    }

    /// `None` if the spec has no cpuset.
    pub(crate) fn cpuset(&self) -> Result<Option<CpuSet>, Error> {
        match self.cpu("cpus").as_str().unwrap_or_default().parse::<CpuSet>() {
            Ok(cpus) => Ok(Some(cpus).filter(|cpus| !cpus.is_empty())),
            Err(error) => Err(Error::Spec(format!("linux.resources.cpu.cpus: {error}"))),
        }
    }

    /// Whole CPUs that a pod's container requests: kubelet gives 1024 shares for each.
    pub(crate) fn requested_cpus(&self) -> usize {
        (self.cpu("shares").as_u64().unwrap_or(0) / 1024).try_into().unwrap_or(usize::MAX)
    }

    pub(crate) fn set_placement(&mut self, cgroup: &str, cpus: &CpuSet) -> Result<(), Error> {
        self.object(&["linux"])?.insert("cgroupsPath".into(), cgroup.into());
        self.object(&CPU)?.insert("cpus".into(), cpus.to_string().into());
        Ok(())
    }

    /// Tells the container which CPUs are its own, and lifts a quota that could only throttle it.
    pub(crate) fn set_reserved(&mut self, cpus: &CpuSet) -> Result<(), Error> {
        if quota_is_redundant(self.cpu("quota").as_i64(), self.cpu("period").as_u64(), cpus) {
            self.object(&CPU)?.insert("quota".into(), (-1).into());
        }
        export_cpus(self.object(&["process"])?.entry("env").or_insert(Value::Null), cpus);
        Ok(())
    }

    fn cpu(&self, field: &str) -> &Value {
        &CPU.iter().fold(&self.0, |value, key| &value[key])[field]
    }

    fn env(&self, name: &str) -> Option<&str> {
        let entries = self.0["process"]["env"].as_array()?.iter().filter_map(Value::as_str);
        entries.rev().find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))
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
    fn a_quota_below_the_cpu_count_stays() {
        let two = "0-1".parse().unwrap();
        assert!(quota_is_redundant(Some(200_000), None, &two));
        assert!(quota_is_redundant(Some(100_000), Some(50_000), &two));
        assert!(!quota_is_redundant(Some(199_999), Some(100_000), &two));
        assert!(!quota_is_redundant(Some(-1), None, &two));
    }
}
