//! Finding an OCI runtime on the host.

use std::path::PathBuf;

use berth_sys::program::find;

use crate::error::Error;

/// What `engine = "auto"` delegates to, in order of preference.
const RUNTIMES: [&str; 2] = ["runc", "crun"];

/// The OCI runtime to which `engine = "auto"` delegates.
pub fn installed_runtime() -> Option<PathBuf> {
    RUNTIMES.into_iter().find_map(find)
}

/// The runtime with this name or absolute path, which has to be there.
pub fn locate(name: &str) -> Result<PathBuf, Error> {
    find(name).ok_or_else(|| {
        let advice = "install it on containerd's PATH, or give its absolute path";
        Error::invalid(format_args!("the OCI runtime {name:?} is not installed; {advice}"))
    })
}
