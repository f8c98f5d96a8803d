//! The files of the grants, and what they mean given the live claims. They are written under the
//! ledger's lock.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use berth_config::{CgroupPath, CpuSet};
use berth_sys::files::{self, FileError};
use serde::{Deserialize, Serialize};

use crate::claim::{Claim, Lease};
use crate::claims::Claims;
use crate::host::Host;
use crate::store;

pub const FOLDER: &str = "grants";
/// How long a grant counts while its pod's cgroup is not known. kubelet may refuse the pod after all.
const LEASE: Duration = Duration::from_secs(120);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    /// kubelet gives the ids of an init container to the pod's later containers again.
    pub ids: BTreeSet<u32>,
    lease: Lease,
    /// Whose it is, once kubelet's checkpoint has shown that.
    pub owner: Option<Owner>,
    /// The cgroup of its pod, once that has been found or the grant has been used.
    pub pod: Option<CgroupPath>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    pub pod_uid: String,
    pub container: String,
}

impl Grant {
    pub fn new(ids: BTreeSet<u32>) -> Self {
        Self { ids, lease: Lease::starting_now(LEASE, false), owner: None, pod: None }
    }

    /// `None` for anything but a grant in a regular file that only root can write.
    pub fn read(path: &Path) -> Option<Self> {
        let meta = path.symlink_metadata().ok()?;
        let is_roots = meta.is_file() && meta.uid() == 0 && meta.mode() & 0o022 == 0;
        let json = is_roots.then(|| files::read_bounded(path, store::MAX_FILE_BYTES))?;
        serde_json::from_slice(&json.ok()?).ok()
    }

    pub fn write(&self, path: &Path) -> Result<(), FileError> {
        store::write_file(path, self)
    }

    pub fn is_live(&self, host: &dyn Host) -> bool {
        self.pod.as_ref().map_or_else(|| self.lease.is_running(), |pod| host.exists(pod))
    }
}

/// The grants' directory as a spec names it: containerd resolves the symlinks in a mount's source.
pub fn folder(state_dir: &Path) -> PathBuf {
    state_dir.canonicalize().unwrap_or_else(|_| state_dir.to_owned()).join(FOLDER)
}

/// The ids of the live grants, and the CPUs that are reserved for those.
pub fn live(claims: &Claims<'_>) -> Result<(BTreeSet<u32>, CpuSet), FileError> {
    let (mut ids, mut cpus) = (BTreeSet::new(), CpuSet::default());
    for path in claims.store.files_in(&claims.store.state_dir().join(FOLDER))? {
        let Some(grant) = Grant::read(&path).filter(|it| it.is_live(claims.host)) else { continue };
        let uses_it = |it: &&Claim| {
            it.terms.grant.as_ref().is_some_and(|it| it.file_name() == path.file_name())
        };
        let used = claims.reserved.iter().filter(uses_it).map(|claim| &claim.placement.cpus);
        cpus = &cpus | &used.sum();
        ids.extend(grant.ids);
    }
    Ok((ids, cpus))
}

/// How many CPUs are granted and not reserved, as while a container restarts.
pub fn unused_count(claims: &Claims<'_>) -> Result<usize, FileError> {
    live(claims).map(|(ids, cpus)| ids.len().saturating_sub(cpus.len()))
}

/// Has the grant of `claim`, if it has one, belong to its pod from now on.
pub fn bind(claim: &Claim) -> Result<(), FileError> {
    let Some(path) = &claim.terms.grant else { return Ok(()) };
    match Grant::read(path).filter(|grant| grant.pod.is_none()) {
        Some(grant) => Grant { pod: claim.cgroup.parent(), ..grant }.write(path),
        None => Ok(()),
    }
}
