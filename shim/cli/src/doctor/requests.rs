//! Finds the containers that have asked for CPUs and have none, under berth or another runtime.

use std::collections::BTreeMap;
use std::path::PathBuf;

use berth_config::names::SHIM_BINARY;
use berth_config::request::Request;
use berth_ledger::{RawSpec, names};

use super::cri;
use super::finding::{Check, Finding};
use crate::host::process::Process;
use crate::inventory::Container;
use crate::unmet;

const CHECK: Check = Check("requests");
/// The first 15 bytes of a shim's file name, which is all that the kernel keeps.
const SHIM_NAME: &str = "containerd-shim";

/// `cri_sockets` are those of the containerds that serve CRI.
pub fn check(
    containers: &[Container],
    processes: &[Process],
    cri_sockets: &[PathBuf],
) -> Vec<Finding> {
    let unmet = containers.iter().filter_map(|it| {
        let message = format!("{} has no reserved CPUs: {}", it.title(), it.unmet.as_ref()?);
        Some(CHECK.warn(message, fix_for(it)))
    });
    let unused = containers.iter().filter_map(|it| {
        let message = format!("{}: {}", it.title(), unmet::describe(it.unused_keys.first()?));
        Some(CHECK.warn(message, "correct the container's name after the slash"))
    });

    let mut others = BTreeMap::from_iter(processes.iter().filter_map(of_another_shim));
    // Another handler does not pass a pod's annotations on to its spec.
    for pod in cri_sockets.iter().flat_map(|socket| cri::pods(socket)).flatten() {
        if let Some(key) = pod.annotations.keys().filter(|key| Request::is_key(key)).min() {
            others.insert(pod.id.clone(), (format!("pod {}", pod.name()), key.clone()));
        }
    }
    others.retain(|id, _| containers.iter().all(|it| it.claim.id != *id));
    let ignored = others.into_values().map(|(title, key)| {
        let message = format!("{title} has the annotation {key}, but runs under another runtime");
        CHECK.warn(message, "create it again with berth as its runtime or its runtimeClassName")
    });
    let ok = CHECK.ok("every container that asks for CPUs has them");
    unmet.chain(unused).chain(ignored).chain([ok]).collect()
}

fn fix_for(container: &Container) -> &'static str {
    match (container.falls_back, &container.identity.pod, &container.shim_version) {
        (false, ..) => {
            "name the container, as in berth.cores/NAME, and request as many whole CPUs for it"
        }
        (true, None, Some(_)) => "when CPUs are free, restart it or run berth resize",
        (true, ..) => "when CPUs are free, restart it",
    }
}

/// The id of the container of another runtime's shim, its title, and one of berth's annotations that
/// it has. A shim's working directory is the bundle `NAMESPACE/ID`.
fn of_another_shim(shim: &Process) -> Option<(String, (String, String))> {
    let is_berths = || shim.link("exe").to_string_lossy().contains(SHIM_BINARY);
    if shim.name != SHIM_NAME || !shim.is_on_host() || is_berths() {
        return None;
    }
    let bundle = shim.link("cwd");
    let (id, namespace) = (bundle.file_name()?.to_str()?, bundle.parent()?.file_name()?.to_str()?);
    let spec = RawSpec::read(&bundle.join("config.json")).ok()?;
    let key = spec.value()["annotations"].as_object()?.keys().find(|key| Request::is_key(key))?;
    let title = names::title(namespace, id, names::of(&spec, namespace, id).as_deref());
    Some((id.to_owned(), (title, key.clone())))
}
