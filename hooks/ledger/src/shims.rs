//! The ledger's list of shims. Each is listed once for each of its containers, from the create to
//! the delete.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use berth_config::CpuSet;
use berth_sys::files::{self, FileError};
use serde::{Deserialize, Serialize};

use crate::process_id::ProcessId;
use crate::store::{self, Store};

#[derive(Debug, Serialize, Deserialize)]
pub struct Shim {
    pub process: ProcessId,
    /// The CPUs that the operator has kept it off, as with `taskset containerd`.
    pub avoids: CpuSet,
}

pub fn add(store: &Store, bundle: &Path, shim: &Shim) -> Result<(), FileError> {
    store::write_file(&path(store, bundle), shim)
}

/// Doing so twice is harmless.
pub fn remove(store: &Store, bundle: &Path) -> Result<(), FileError> {
    files::remove_replaced(&path(store, bundle))
}

/// The pid of a bundle's shim, if that is listed and alive.
pub fn pid_of(store: &Store, bundle: &Path) -> Option<u32> {
    let Shim { process, .. } = read(&path(store, bundle))?;
    process.is_alive().ok()??.then_some(process.pid())
}

/// The pid of each live shim, with the CPUs that it avoids. Those that have died leave the list.
pub fn live(store: &Store) -> Result<BTreeMap<u32, CpuSet>, FileError> {
    let mut shims = BTreeMap::new();
    for path in store.files_in(&store.shims())? {
        let Some(Shim { process, avoids }) = read(&path) else {
            log::warn!("{path:?} is unreadable, so its shim stays where it is");
            continue;
        };
        match process.is_alive()? {
            Some(true) => drop(shims.insert(process.pid(), avoids)),
            Some(false) => files::remove(&path)?,
            None => {}
        }
    }
    Ok(shims)
}

fn path(store: &Store, bundle: &Path) -> PathBuf {
    let label = bundle.file_name().unwrap_or_default().to_string_lossy();
    store.shims().join(store::file_name(&label, bundle.as_os_str().as_encoded_bytes()))
}

fn read(path: &Path) -> Option<Shim> {
    serde_json::from_str(&files::read(path).ok()?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_list_that_commit_4b80264_wrote_is_read_and_keeps_its_file_names() {
        let state = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/4b80264");
        let store = Store::unlocked(&state);
        let bundles = store.claims(store::Folder::Reserved).unwrap().into_iter();
        let bundles = bundles.chain(store.claims(store::Folder::Pooled).unwrap());
        let listed = bundles.filter_map(|claim| read(&path(&store, &claim.unwrap().bundle)));
        assert_eq!(listed.count(), 4);
    }
}
