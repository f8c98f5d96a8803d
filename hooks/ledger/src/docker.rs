//! Recognising Docker's containers, and reading dockerd's own record of one.

use std::path::Path;

use berth_sys::files::{self, FileError};
use serde_json::Value;

use crate::spec::RawSpec;

/// dockerd binds these from a container's folder, which may be that of the one whose network it joins.
const FROM_FOLDER: [&str; 3] = ["/etc/hostname", "/etc/hosts", "/etc/resolv.conf"];
const DEFAULT_FOLDERS: &str = "/var/lib/docker/containers";

/// Whether a containerd namespace is dockerd's: `moby`, or `moby-UID.GID` with `userns-remap`.
pub fn is_dockers(namespace: &str) -> bool {
    namespace.split('-').next() == Some("moby")
}

/// The `config.v2.json` in a container's folder. dockerd's API is locked during a start.
pub fn read_config(spec: &RawSpec, id: &str) -> Result<Value, FileError> {
    let mounts = spec.value()["mounts"].as_array().into_iter().flatten();
    let from_folder = mounts.filter(|it| FROM_FOLDER.iter().any(|path| it["destination"] == *path));
    let folders = from_folder.filter_map(|it| Path::new(it["source"].as_str()?).ancestors().nth(2));
    let config_in = |folders: &Path| folders.join(id).join("config.v2.json");
    let found = folders.map(config_in).find(|path| path.exists());
    let path = found.unwrap_or_else(|| config_in(Path::new(DEFAULT_FOLDERS)));
    let json = files::read_bounded(&path, RawSpec::MAX_BYTES)?;
    serde_json::from_slice(&json).map_err(FileError::at("parse", &path))
}
