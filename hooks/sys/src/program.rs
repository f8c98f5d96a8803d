//! Finding a program on the host.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

/// A name is looked up on `PATH`, and a path must be absolute.
pub fn find(name: &str) -> Option<PathBuf> {
    if name.contains('/') {
        return Some(PathBuf::from(name)).filter(|path| is_program(path));
    }
    let dirs = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&dirs).map(|dir| dir.join(name)).find(|path| is_program(path))
}

/// Whether `path` is absolute and names an executable file.
pub fn is_program(path: &Path) -> bool {
    path.is_absolute()
        && path
            .metadata()
            .is_ok_and(|meta| meta.is_file() && meta.permissions().mode() & 0o111 != 0)
}
