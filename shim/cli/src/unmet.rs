//! Why a container that asked for CPUs has none.

use std::path::PathBuf;

use berth_config::Quoted;
use berth_config::request::{Request, Scope};
use berth_ledger::{Claim, RawSpec};

/// What one container's spec says of its pod.
pub struct Pod {
    id: String,
    /// `None` for the pause container.
    container: Option<String>,
    /// Where kubelet makes a folder for each container that it starts. Only the pause container has it.
    log_dir: Option<PathBuf>,
    /// Those of berth's annotations that are for one container.
    targeted_keys: Vec<String>,
}

impl Pod {
    pub fn of(spec: &RawSpec) -> Option<Self> {
        let container = match spec.scope() {
            Scope::Alone => return None,
            Scope::Pause => None,
            Scope::InPod(name) => Some(name.to_owned()),
        };
        let keys = spec.value()["annotations"].as_object()?.keys();
        let is_targeted = |key: &&String| Request::is_key(key) && key.contains('/');
        let id = spec.annotation("io.kubernetes.cri.sandbox-id").or(spec.pod_name());
        Some(Self {
            id: format!("{:?}/{id:?}", spec.pod_namespace()),
            container,
            log_dir: spec.annotation("io.kubernetes.cri.sandbox-log-directory").map(PathBuf::from),
            targeted_keys: keys.filter(is_targeted).cloned().collect(),
        })
    }
}

/// What the container's own claim and annotations show.
pub fn of(claim: &Claim, request: Option<&Request>) -> Option<String> {
    // A shim of version 0.1.0 recorded no reason, and had only this one.
    let asks = request.is_some_and(|it| it.reservation.is_some()) && claim.terms.resized.is_empty();
    let unrecorded =
        || asks.then(|| "it requests too few CPUs for its pod's annotation".to_owned());
    claim.terms.unmet.clone().or_else(unrecorded).filter(|_| !claim.is_reserved())
}

/// The annotations of a pod's container that are for a container that the pod has never had. `all`
/// are the host's containers.
pub fn keys_for_no_container(own: &Pod, all: &[Option<Pod>]) -> Vec<String> {
    let has_started = |name: &str| {
        let is_known = |it: &Pod| {
            it.container.as_deref() == Some(name)
                || it
                    .log_dir
                    .as_ref()
                    .is_some_and(|dir| !name.is_empty() && dir.join(name).exists())
        };
        all.iter().flatten().filter(|it| it.id == own.id).any(is_known)
    };
    let is_unknown =
        |key: &&String| key.split_once('/').is_some_and(|(_, name)| !has_started(name));
    own.targeted_keys
        .iter()
        .filter(|_| own.container.is_some())
        .filter(is_unknown)
        .cloned()
        .collect()
}

/// Whether such a key asks for CPUs.
pub fn reserves(key: &str) -> bool {
    ["berth.cores/", "berth.cpuset/"].iter().any(|start| key.starts_with(start))
}

/// What is wrong with such a key.
pub fn describe(key: &str) -> String {
    format!("annotation {} names no container that has started in its pod", Quoted::new(key))
}
