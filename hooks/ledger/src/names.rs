//! The names by which users know their containers.

use berth_config::request::Scope;

use crate::cgroup_parent::Origin;
use crate::docker;
use crate::spec::RawSpec;
pub use crate::title::{short_id, title};

/// The longest name that Kubernetes allows.
const MAX_CHARS: usize = 253;

/// A pod's `NAMESPACE/POD/CONTAINER`, Nomad's `JOB/TASK`, or Docker's name. It is untrusted text.
pub fn of(spec: &RawSpec, namespace: &str, id: &str) -> Option<String> {
    let join = |parts: &[&str]| Vec::from_iter(parts.iter().map(|it| truncate(it))).join("/");
    let in_pod = || {
        let container = if let Scope::InPod(name) = spec.scope() { name } else { "POD" };
        Some(join(&[spec.pod_namespace()?, spec.pod_name()?, container]))
    };
    let nomads = || Some(join(&[spec.env("NOMAD_JOB_NAME")?, spec.env("NOMAD_TASK_NAME")?]));
    match spec.origin() {
        Origin::Pod => in_pod(),
        Origin::Nomad { .. } => nomads().or_else(|| dockers(spec, namespace, id)),
        // An image can set Nomad's variables, so they come last here.
        Origin::Plain | Origin::Realtime => dockers(spec, namespace, id).or_else(nomads),
    }
}

/// Docker's name for a container, which a Nomad task has too.
pub fn dockers(spec: &RawSpec, namespace: &str, id: &str) -> Option<String> {
    let config = docker::is_dockers(namespace).then(|| docker::read_config(spec, id).ok())??;
    Some(truncate(config["Name"].as_str()?.trim_start_matches('/')))
}

/// As much of a name as is kept.
pub fn truncate(name: &str) -> String {
    name.chars().take(MAX_CHARS).collect()
}
