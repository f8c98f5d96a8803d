//! Finds the hook directories that CRI-O reads.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::edit::Original;
use crate::host::daemon::Daemon;

pub const HOOKS_DIR: &str = "/usr/share/containers/oci/hooks.d";
const FILE: &str = "/etc/crio/crio.conf";
const DROP_INS: &str = "/etc/crio/crio.conf.d";

/// The directories in order of increasing precedence; `None` on a host without CRI-O.
pub fn hooks_dirs() -> Option<Vec<PathBuf>> {
    let Some(daemon) = Daemon::all("crio").pop() else {
        let (file, drop_ins) = (Path::new(FILE), Path::new(DROP_INS));
        let is_installed =
            file.exists() || drop_ins.exists() || berth_sys::program::find("crio").is_some();
        return is_installed.then(|| configured(file, drop_ins));
    };
    let flags = daemon.flags(&["hooks-dir"]);
    if !flags.is_empty() {
        return Some(flags.iter().flat_map(|it| it.split(',')).map(PathBuf::from).collect());
    }
    let drop_ins = daemon.path(&["d", "config-dir"], DROP_INS);
    Some(configured(&daemon.path(&["c", "config"], FILE), &drop_ins))
}

/// CRI-O reads every drop-in, whatever its name (`Config.UpdateFromPath`), and the last `hooks_dir`
/// wins.
fn configured(file: &Path, drop_ins: &Path) -> Vec<PathBuf> {
    let entries = drop_ins.read_dir().into_iter().flatten().flatten();
    let mut paths = Vec::from_iter(entries.map(|entry| entry.path()));
    paths.sort();
    paths.insert(0, file.to_owned());
    let hooks_dir = |path: &PathBuf| {
        let settings: Value = toml::from_str(&Original::read(path).ok()?.text).ok()?;
        serde_json::from_value(settings["crio"]["runtime"]["hooks_dir"].clone()).ok()
    };
    paths.iter().rev().find_map(hooks_dir).unwrap_or_else(|| vec![HOOKS_DIR.into()])
}
