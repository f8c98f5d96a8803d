//! Completing the specs of Docker's containers.
//!
//! dockerd makes a read-only volume recursively so, with `rro`, only for a runtime binary whose
//! features list that option (`supportsRecursivelyReadOnly`). It never asks a shim, and sends `ro`.

use berth_ledger::RawSpec;
use berth_ledger::docker::{is_dockers, read_config};
use berth_sys::describe;
use serde_json::Value;

/// Turns `ro` into `rro` on Docker's recursive binds, except those whose user asked otherwise.
pub fn make_read_only_recursive(spec: &mut RawSpec, namespace: &str, id: &str) {
    if !is_dockers(namespace) || !spec.mounts_mut().any(|mount| is_candidate(mount)) {
        return;
    }
    let config = match read_config(spec, id) {
        Ok(config) => config,
        Err(error) => {
            let error = describe(&error);
            return log::warn!("mounts below a read-only volume stay writable: {error}");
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
