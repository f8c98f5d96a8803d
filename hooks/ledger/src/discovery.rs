//! Finding the running containers of a ledger without its records: by the copies of their claims on
//! their cgroups, and by their bundles.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use berth_cgroups::{Cgroup, Driver, Layout};
use berth_config::{CgroupPath, CpuSet};
use berth_placement::{Class, Placement};
use berth_sys::{ProcStat, affinity, describe, files};
use serde::Deserialize;

use crate::claim::Claim;
use crate::copied_claim;
use crate::error::Error;
use crate::process_id::ProcessId;
use crate::shims::Shim;

/// No container manager nests a container's cgroup deeper than this.
pub const MAX_DEPTH: usize = 16;
/// The first 15 bytes of a shim's file name, which is all that the kernel keeps.
const SHIM_NAME: &str = "containerd-shim";
const MAX_RECORD_BYTES: u64 = 1 << 20;
/// The field of `/proc/PID/stat`.
const PARENT_PID: usize = 4;

/// A container that has been found on the host.
pub struct Found {
    pub claim: Claim,
    pub shim: Option<Shim>,
}

/// What a claim needs of a bundle's `berth.json`, as every release writes it.
#[derive(Deserialize)]
struct BundleRecord {
    namespace: String,
    id: String,
    state_dir: PathBuf,
    cgroup: CgroupPath,
    #[serde(default)]
    driver: Driver,
    reserved: Option<CpuSet>,
    #[serde(default)]
    has_partition: bool,
}

/// The containers of the ledger under `state_dir`. Some may have ended.
pub fn discover(layout: &Layout, state_dir: &Path) -> Result<Vec<Found>, Error> {
    let mut claims = copied_claims(layout, state_dir);
    let shims = running_shims();
    let folders = BTreeSet::from_iter(shims.iter().filter_map(|&shim| bundles_folder(shim)));
    let bundles = folders.iter().flat_map(fs::read_dir).flatten().flatten().map(|it| it.path());
    let records = bundles.filter_map(|bundle| Some((read_record(&bundle)?, bundle)));
    let records = Vec::from_iter(records.filter(|(record, _)| record.state_dir == state_dir));

    let of_claims = claims.values().filter(|it| it.is_reserved()).map(|it| &it.placement.cpus);
    let reserved: CpuSet = records.iter().flat_map(|(it, _)| &it.reserved).chain(of_claims).sum();
    for (record, bundle) in records {
        let cgroup = Cgroup::new(layout, record.cgroup.clone(), record.driver);
        if !claims.contains_key(&record.cgroup) && cgroup.is_populated()? {
            claims.insert(record.cgroup.clone(), claim_of(record, bundle, &cgroup, &reserved)?);
        }
    }
    let with_shim = |claim: Claim| {
        let init = init_of(&claim.bundle).and_then(|init| ProcStat::read(init).ok()?);
        let parent = init.and_then(|init| init.number(PARENT_PID)?.try_into().ok());
        let server = parent.filter(|parent| shims.contains(parent));
        Found { claim, shim: server.and_then(|server| shim_of(server, &reserved)) }
    };
    Ok(claims.into_values().map(with_shim).collect())
}

/// A shim has been kept off the CPUs that it lacks, unless they are `reserved`, or were until now.
fn shim_of(server: u32, reserved: &CpuSet) -> Option<Shim> {
    let lacks = &berth_sys::online_cpus().ok()? - &affinity::get(server).ok()?;
    Some(Shim { process: ProcessId::of(server).ok()?, avoids: &lacks - reserved })
}

fn copied_claims(layout: &Layout, state_dir: &Path) -> BTreeMap<CgroupPath, Claim> {
    let at = |path: &CgroupPath| Cgroup::new(layout, path.clone(), Driver::Cgroupfs);
    let mut claims = BTreeMap::new();
    let searched = at(&CgroupPath::root()).search(|path| {
        let claim = copied_claim::read(&at(path), state_dir);
        // The children of a running container's cgroup are its own.
        let is_running = claim.is_some() && at(path).is_populated().unwrap_or(false);
        claims.extend(claim.map(|claim| (path.clone(), claim)));
        !is_running && path.components().count() < MAX_DEPTH
    });
    searched.unwrap_or_else(|error| log::warn!("look for containers: {}", describe(&error)));
    claims
}

/// Root's shims in this PID namespace, of any runtime. A container's process cannot pass for one.
fn running_shims() -> BTreeSet<u32> {
    let namespace = |dir: &Path| fs::read_link(dir.join("ns/pid")).ok();
    let own = namespace(Path::new("/proc/self"));
    let is_shim = |dir: &Path| {
        files::read(&dir.join("comm")).is_ok_and(|name| name.trim_end() == SHIM_NAME)
            && dir.metadata().is_ok_and(|meta| meta.uid() == 0)
            && namespace(dir) == own
    };
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pid = |entry: fs::DirEntry| {
        entry.file_name().to_str()?.parse().ok().filter(|_| is_shim(&entry.path()))
    };
    entries.filter_map(pid).collect()
}

/// The folder in which containerd keeps the bundles of a shim's namespace. The shim's standard error
/// is the `log` FIFO of its first bundle, and the link names that even after it has been removed.
fn bundles_folder(shim: u32) -> Option<PathBuf> {
    let log = fs::read_link(format!("/proc/{shim}/fd/2")).ok()?;
    Some(log.parent()?.parent()?.to_owned())
}

fn read_record(bundle: &Path) -> Option<BundleRecord> {
    let path = bundle.join("berth.json");
    path.symlink_metadata().ok().filter(|meta| meta.is_file() && meta.uid() == 0)?;
    serde_json::from_slice(&files::read_bounded(&path, MAX_RECORD_BYTES).ok()?).ok()
}

/// The pid that a shim has written to the bundle.
pub fn init_of(bundle: &Path) -> Option<u32> {
    files::parse(&bundle.join("init.pid")).ok()
}

/// The claim of a container whose cgroup has no copy, as after an upgrade. An unreserved one counts
/// as pinned if it lacks some CPU that is not `reserved`.
fn claim_of(
    record: BundleRecord,
    bundle: PathBuf,
    cgroup: &Cgroup,
    reserved: &CpuSet,
) -> Result<Claim, Error> {
    let mut idle = CpuSet::default();
    let placement = match record.reserved {
        Some(own) => {
            idle = &cgroup.partition_cpus()? - &own;
            Placement { class: Class::Reserved, cpus: &own | &idle }
        }
        None => {
            let (cpus, pool) = (cgroup.effective_cpus()?, &cgroup.cpus_of_parent()? - reserved);
            match pool.is_subset(&cpus) {
                true => Placement { class: Class::Shared, cpus: &pool | reserved },
                false => Placement { class: Class::Pinned, cpus },
            }
        }
    };
    let creator = ProcessId::of(init_of(&bundle).unwrap_or_else(std::process::id))?;
    let BundleRecord { namespace, id, cgroup, driver, has_partition, .. } = record;
    let mut claim = Claim::new(namespace, id, bundle, cgroup, driver, placement, creator);
    (claim.terms.idle, claim.terms.partition) = (idle, has_partition);
    Ok(claim)
}
