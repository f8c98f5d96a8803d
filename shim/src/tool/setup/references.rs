//! The engines' files that name berth, which matter once its programs are gone.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::daemon::Daemon;
use super::edit::Original;
use super::{containerd, crio, docker, hooks, nomad};
use crate::{BINARY, RUNTIME};

/// Warns of each, with the command that takes berth out of it.
pub fn warn() {
    let mut seen = BTreeSet::new();
    let mut check = |engine: &str, file: &Original, target: &Path| {
        if names_berth(&file.text) && seen.insert(file.path.clone()) {
            log::warn!(
                "{:?} still names berth, and the containers that use it cannot start without it; \
                 edit the file, or install berth again and run berth setup {engine} --remove --file {}",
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
    let crios = crio::hooks_dirs().into_iter().flatten().chain([crio::HOOKS_DIR.into()]);
    let podmans = ("podman", PathBuf::from(hooks::PODMAN_DIR));
    for (engine, dir) in crios.map(|dir| ("crio", dir)).chain([podmans]) {
        let paths = dir.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
        let paths = paths.filter(|path| path.extension().is_some_and(|it| it == "json"));
        paths.flat_map(|path| Original::read(&path)).for_each(|file| check(engine, &file, &dir));
    }
}

/// By the text, so that a file that does not parse counts too.
fn names_berth(text: &str) -> bool {
    let mut lines = text.lines().filter(|line| !line.trim_start().starts_with('#'));
    lines.any(|line| [RUNTIME, BINARY, hooks::PROGRAM].iter().any(|name| line.contains(name)))
}
