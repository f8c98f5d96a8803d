//! Finding the container and the CPUs of a record that cannot be read.

use berth_cgroups::Part;
use berth_config::{CgroupPath, CpuSet};
use serde::Deserialize;

use crate::discovery::MAX_DEPTH;
use crate::error::Error;
use crate::host::Host;
use crate::store::{CorruptRecord, Folder, Store};

/// The CPUs that the record names, if it is whole and merely of another format. Otherwise those of
/// its [`cgroup_of`].
pub fn cpus_of(record: &CorruptRecord, store: &Store, host: &dyn Host) -> Result<CpuSet, Error> {
    /// The field that every format has.
    #[derive(Deserialize)]
    struct AnyFormat {
        cpus: CpuSet,
    }
    let bytes = std::fs::read(&record.path).unwrap_or_default();
    if let Ok(AnyFormat { cpus }) = serde_json::from_slice(&bytes) {
        return Ok(cpus);
    }
    cgroup_of(record, store, host)?.map_or(Ok(CpuSet::default()), |it| cpus_in(&it, host))
}

/// The CPUs of the container in `cgroup`, going by the kernel alone.
pub fn cpus_in(cgroup: &CgroupPath, host: &dyn Host) -> Result<CpuSet, Error> {
    let part = Part::Init.of(cgroup);
    host.effective_cpus(if host.exists(&part) { &part } else { cgroup })
}

/// The cgroup that the record's file is named after, if that has processes.
pub fn cgroup_of(
    record: &CorruptRecord,
    store: &Store,
    host: &dyn Host,
) -> Result<Option<CgroupPath>, Error> {
    let is_named = |path: &CgroupPath| {
        [Folder::Reserved, Folder::Pooled].into_iter().any(|it| store.path(it, path) == record.path)
    };
    let mut named = None;
    host.search(&mut |path| {
        named = named.take().or_else(|| is_named(path).then(|| path.clone()));
        // The children of a running container's cgroup are its own.
        let is_running =
            || matches!(store.claim(path), Ok(Some(_))) && host.is_populated(path).unwrap_or(false);
        named.is_none() && path.components().count() < MAX_DEPTH && !is_running()
    })?;
    match named {
        Some(cgroup) if host.is_populated(&cgroup)? => Ok(Some(cgroup)),
        _ => Ok(None),
    }
}
