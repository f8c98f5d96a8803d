//! Locates berth's other programs.

use anyhow::{Context, Result};

/// The path of one of berth's programs: beside this one, or else on `PATH`.
pub fn find_program(name: &str) -> Result<String> {
    let beside = std::env::current_exe().map(|own| own.with_file_name(name)).ok();
    let path = beside.filter(|path| path.is_file()).or_else(|| berth_sys::program::find(name));
    let path = path.and_then(|path| path.into_os_string().into_string().ok());
    path.with_context(|| {
        format!("{name} is neither beside this program nor on PATH; install it first")
    })
}
