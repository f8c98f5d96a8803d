//! Finds configuration files that refer to berth, and would break once its programs are removed.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use berth_config::names::{RUNTIME_TYPE, SHIM_BINARY};

use super::edit::Original;
use super::{containerd, crio, docker, hooks, nomad};
use crate::host::daemon::Daemon;

/// Warns about each such file, and gives the command that removes berth from it.
pub fn warn() {
    let mut seen = BTreeSet::new();
    let mut check = |manager: &str, file: &Original, target: &Path| {
        if mentions_berth(&file.text) && seen.insert(file.path.clone()) {
            log::warn!(
                "{:?} still names berth, and the containers that use it cannot start without it; \
                 edit the file, or install berth again and run berth setup {manager} --remove --file {}",
                file.path,
                target.display()
            );
        }
    };
    for main in containerd::main_files() {
        match containerd::Files::load(&main) {
            Ok(files) => files.all.iter().for_each(|it| check("containerd", &it.original, &main)),
            Err(_) => Original::read(&main).iter().for_each(|it| check("containerd", it, &main)),
        }
    }
    let running = Daemon::all("dockerd").into_iter().map(|daemon| docker::file_of(&daemon));
    for file in running.chain([docker::FILE.into()]).flat_map(|path| Original::read(&path)) {
        check("docker", &file, &file.path);
    }
    for file in nomad::files_beside(Path::new(nomad::FILE)) {
        check("nomad", &file, &file.path);
    }
    let crio_dirs = crio::hooks_dirs().into_iter().flatten().chain([crio::HOOKS_DIR.into()]);
    let podman_dir = ("podman", PathBuf::from(hooks::PODMAN_DIR));
    for (manager, dir) in crio_dirs.map(|dir| ("crio", dir)).chain([podman_dir]) {
        let paths = dir.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
        let paths = paths.filter(|path| path.extension().is_some_and(|it| it == "json"));
        paths.flat_map(|path| Original::read(&path)).for_each(|file| check(manager, &file, &dir));
    }
}

/// Searches the text, so that a file that does not parse is found too.
fn mentions_berth(text: &str) -> bool {
    let mut lines = text.lines().filter(|line| !line.trim_start().starts_with('#'));
    lines.any(|line| {
        [RUNTIME_TYPE, SHIM_BINARY, hooks::PROGRAM].iter().any(|name| line.contains(name))
    })
}
