//! Recognising Docker's containers, and completing their specs.
//!
//! dockerd makes a read-only volume recursively so, with `rro`, only for a runtime binary whose
//! features list that option (`supportsRecursivelyReadOnly`). It never asks a shim, and sends `ro`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use berth_ledger::RawSpec;
use berth_sys::files;
use serde_json::Value;

/// dockerd binds these from a container's folder, which may be that of the one whose network it joins.
const FROM_FOLDER: [&str; 3] = ["/etc/hostname", "/etc/hosts", "/etc/resolv.conf"];
const DEFAULT_FOLDERS: &str = "/var/lib/docker/containers";

/// Whether a containerd namespace is dockerd's: `moby`, or `moby-UID.GID` with `userns-remap`.
pub fn is_dockers(namespace: &str) -> bool {
    namespace.split('-').next() == Some("moby")
}

/// Turns `ro` into `rro` on Docker's recursive binds, except those whose user asked otherwise.
pub fn make_read_only_recursive(spec: &mut RawSpec, namespace: &str, id: &str) {
    if !is_dockers(namespace) || !spec.mounts_mut().any(|mount| is_candidate(mount)) {
        return;
    }
    let config = match read_config(spec, id) {
        Ok(config) => config,
        Err(error) => {
            return log::warn!("mounts below a read-only volume stay writable: {error:#}");
        }
    };
    for mount in spec.mounts_mut().filter(|mount| is_candidate(mount)) {
        let point = &config["MountPoints"][mount["destination"].as_str().unwrap_or_default()];
        if point["Spec"]["BindOptions"]["ReadOnlyNonRecursive"] != true {
            let options = mount["options"].as_array_mut().into_iter().flatten();
            options.filter(|option| *option == "ro").for_each(|option| *option = "rro".into());
        }
    }
}

fn is_candidate(mount: &Value) -> bool {
    let options = mount["options"].as_array().map(Vec::as_slice).unwrap_or_default();
    ["rbind", "ro"].iter().all(|name| options.iter().any(|option| option == name))
}

/// dockerd's own record of the container. Its API is locked during a start.
fn read_config(spec: &RawSpec, id: &str) -> Result<Value> {
    let mounts = spec.value()["mounts"].as_array().into_iter().flatten();
    let from_folder = mounts.filter(|it| FROM_FOLDER.iter().any(|path| it["destination"] == *path));
    let folders = from_folder.filter_map(|it| Path::new(it["source"].as_str()?).ancestors().nth(2));
    let paths = folders.chain([Path::new(DEFAULT_FOLDERS)]);
    let path: PathBuf = paths
        .map(|folders| folders.join(id).join("config.v2.json"))
        .find(|path| path.exists())
        .context("Docker's folder for the container was not found")?;
    let json = files::read_bounded(&path, RawSpec::MAX_BYTES)?;
    serde_json::from_slice(&json).with_context(|| format!("parse {path:?}"))
}
