//! Finds the containers that have asked for CPUs and have none, under berth or another runtime.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use berth_config::names::{CORES_RESOURCE, SHIM_BINARY};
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

    let bundles = Vec::from_iter(processes.iter().filter_map(bundle_of_another_shim));
    let mut others = BTreeMap::from_iter(bundles.iter().filter_map(|it| describe(it, annotation)));
    // A pod's shim is in the bundle of its pause container, beside those of the others.
    let namespaces = BTreeSet::from_iter(bundles.iter().filter_map(|bundle| bundle.parent()));
    let beside = namespaces.into_iter().flat_map(std::fs::read_dir).flatten().flatten();
    let beside = beside.map(|entry| entry.path()).filter(|it| !it.join("berth.json").exists());
    others.extend(beside.filter_map(|bundle| describe(&bundle, grant)));
    // Another handler does not pass a pod's annotations on to its spec.
    for pod in cri_sockets.iter().flat_map(|socket| cri::pods(socket)).flatten() {
        if let Some(key) = pod.annotations.keys().filter(|key| Request::is_key(key)).min() {
            others.insert(
                pod.id.clone(),
                (format!("pod {}", pod.name()), format!("the annotation {key}")),
            );
        }
    }
    others.retain(|id, _| containers.iter().all(|it| it.claim.id != *id));
    let ignored = others.into_values().map(|(title, what)| {
        let message = format!("{title} has {what}, but runs under another runtime");
        CHECK.warn(message, "create it again with berth as its runtime or its runtimeClassName")
    });
    let ok = CHECK.ok("every container that asks for CPUs has them");
    unmet.chain(unused).chain(ignored).chain([ok]).collect()
}

fn fix_for(container: &Container) -> &'static str {
    match (container.falls_back, &container.identity.pod, &container.shim_version) {
        _ if container.claim.terms.grant.is_some() => "request as many whole CPUs as it is granted",
        (false, ..) => {
            "name the container, as in berth.cores/NAME, and request as many whole CPUs for it"
        }
        (true, None, Some(_)) => "when CPUs are free, restart it or run berth resize",
        (true, ..) => "when CPUs are free, restart it",
    }
}

/// The working directory of another runtime's shim, which is the bundle `NAMESPACE/ID`.
fn bundle_of_another_shim(shim: &Process) -> Option<PathBuf> {
    let is_berths = || shim.link("exe").to_string_lossy().contains(SHIM_BINARY);
    (shim.name == SHIM_NAME && shim.is_on_host() && !is_berths()).then(|| shim.link("cwd"))
}

/// The id of a bundle's container, its title, and what `asks` finds in its spec.
fn describe(
    bundle: &Path,
    asks: impl Fn(&RawSpec) -> Option<String>,
) -> Option<(String, (String, String))> {
    let (id, namespace) = (bundle.file_name()?.to_str()?, bundle.parent()?.file_name()?.to_str()?);
    let spec = RawSpec::read(&bundle.join("config.json")).ok()?;
    let title = names::title(namespace, id, names::of(&spec, namespace, id).as_deref());
    Some((id.to_owned(), (title, asks(&spec)?)))
}

fn annotation(spec: &RawSpec) -> Option<String> {
    let key = spec.value()["annotations"].as_object()?.keys().find(|key| Request::is_key(key))?;
    Some(format!("the annotation {key}"))
}

fn grant(spec: &RawSpec) -> Option<String> {
    spec.has_grant_mount().then(|| format!("a grant of {CORES_RESOURCE}"))
}
