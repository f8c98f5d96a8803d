//! What the device plugin offers, and its changes to the grants.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use berth_cgroups::Layout;
use berth_config::settings::{Cores, Settings};
use berth_config::{CgroupPath, CpuSet};
use berth_placement::{Topology, count_reservable};
use berth_sys::files::{self, FileError};
use rustix::rand::{GetRandomFlags, getrandom};

use super::file::{self, Grant, Owner, folder};
use crate::claims::Claims;
use crate::error::Error;
use crate::host::Host;
use crate::pod;
use crate::store::Store;

/// A grant, as kubelet has recorded it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Allocation {
    path: PathBuf,
    ids: BTreeSet<u32>,
    owner: Owner,
}

impl Allocation {
    /// The grant at `path`, of a pod's container.
    pub fn new(path: PathBuf, ids: BTreeSet<u32>, pod_uid: String, container: String) -> Self {
        Self { path, ids, owner: Owner { pod_uid, container } }
    }
}

/// The device ids to offer: every one that is granted, and one more for each CPU that is left.
pub fn offer(settings: &Settings, layout: &Layout) -> Result<BTreeSet<u32>, Error> {
    let (claims, _) = Claims::read(Store::unlocked(&settings.state_dir), layout)?;
    let (granted, capacity) = granted_and_capacity(&claims, &settings.cores)?;
    let unused = (0..).filter(|id| !granted.contains(id));
    Ok(unused.take(capacity - granted.len()).chain(granted.iter().copied()).collect())
}

/// Writes a grant of `ids`, and returns its path. Fails if the offer has shrunk since kubelet chose them.
pub fn grant(settings: &Settings, layout: &Layout, ids: BTreeSet<u32>) -> Result<PathBuf, Error> {
    let (claims, _) = Claims::read(Store::lock(&settings.state_dir)?, layout)?;
    let (granted, capacity) = granted_and_capacity(&claims, &settings.cores)?;
    if (&granted | &ids).len() > capacity {
        return Err(Error::NothingToGrant { wanted: ids.len(), left: capacity - granted.len() });
    }
    // No pod can name it in a volume beforehand.
    let (dir, mut name) = (folder(&settings.state_dir), [0; 16]);
    getrandom(&mut name, GetRandomFlags::empty()).map_err(FileError::at("name a file in", &dir))?;
    let path = dir.join(format!("{:032x}.json", u128::from_ne_bytes(name)));
    Grant::new(ids).write(&path)?;
    Ok(path)
}

/// The CPUs that a pod can reserve, which are those of its parent cgroup under either cgroup driver.
pub fn cpus_of_pods(claims: &Claims<'_>) -> Result<CpuSet, Error> {
    let mut cpus = claims.host.online_cpus()?;
    for pod in ["/kubepods/pod", "/kubepods.slice/pod"].iter().filter_map(|it| it.parse().ok()) {
        cpus = &cpus & &claims.cpus_below_parent(&pod)?;
    }
    Ok(cpus)
}

/// The ids that are granted, and how many can be, those included.
fn granted_and_capacity(
    claims: &Claims<'_>,
    cores: &Cores,
) -> Result<(BTreeSet<u32>, usize), Error> {
    let (granted, of_grants) = file::live(claims)?;
    let holds = if cores.hold_for.is_zero() { Vec::new() } else { claims.idle_holds()? };
    let held: CpuSet = holds.iter().map(|hold| hold.cpus()).sum();
    let taken = &(&claims.reserved_cpus() - &of_grants) | &held;
    let topology = Topology { online: cpus_of_pods(claims)?, ..Topology::read_outline()? };
    let capacity = count_reservable(&topology, cores, &taken).max(granted.len());
    Ok((granted, capacity))
}

/// Brings the files in line with kubelet's `allocations`, if those are known. That restores the grants
/// that a reboot has lost, gives each its owner and its pod's cgroup, and removes those that have ended.
pub fn follow_kubelet(
    state_dir: &Path,
    layout: &Layout,
    allocations: Option<&[Allocation]>,
) -> Result<(), Error> {
    if changes(&Store::unlocked(state_dir), layout, allocations)?.is_empty() {
        return Ok(());
    }
    let store = Store::lock(state_dir)?;
    for (path, grant) in changes(&store, layout, allocations)? {
        // containerd makes a directory of a source that is missing (`WithMounts`).
        let _ = fs::remove_dir(&path);
        grant.map_or_else(|| files::remove(&path), |grant| grant.write(&path))?;
    }
    Ok(())
}

/// The files to write, and with `None` those to remove.
fn changes(
    store: &Store,
    host: &dyn Host,
    allocations: Option<&[Allocation]>,
) -> Result<BTreeMap<PathBuf, Option<Grant>>, Error> {
    let (dir, mut changes) = (folder(store.state_dir()), BTreeMap::new());
    let listed = allocations.unwrap_or_default().iter().filter(|it| it.path.parent() == Some(&dir));
    let mut pods = None;
    for Allocation { path, ids, owner } in listed.clone() {
        let old = Grant::read(path);
        let mut new = old.clone().unwrap_or_else(|| Grant::new(ids.clone()));
        new.owner = Some(owner.clone());
        if new.pod.as_ref().and_then(pod::uid_of).as_ref() != Some(&owner.pod_uid) {
            let pods = match &pods {
                Some(pods) => pods,
                None => pods.insert(cgroups_of_pods(host)?),
            };
            new.pod = pods.get(&owner.pod_uid).cloned();
        }
        changes.extend((old.as_ref() != Some(&new)).then(|| (path.clone(), Some(new))));
    }
    // Only kubelet's record tells a pod that is slow to start from one that never will.
    let has_ended = |it: Grant| !it.is_live(host) && (it.pod.is_some() || allocations.is_some());
    for path in store.files_in(&dir)? {
        if listed.clone().all(|it| it.path != path) && Grant::read(&path).is_none_or(has_ended) {
            changes.insert(path, None);
        }
    }
    Ok(changes)
}

/// By their UIDs. kubelet's `cgroupRoot` may put `kubepods` one level down.
fn cgroups_of_pods(host: &dyn Host) -> Result<BTreeMap<String, CgroupPath>, Error> {
    let mut pods = BTreeMap::new();
    host.search(&mut |path| {
        let is_kubelets = path.relative().contains("kubepods");
        let Some(uid) = pod::uid_of(path).filter(|_| is_kubelets) else {
            return is_kubelets || path.components().count() < 2;
        };
        pods.insert(uid, path.clone());
        false
    })?;
    Ok(pods)
}
