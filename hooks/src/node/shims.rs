//! Keeping berth's own processes off the reserved CPUs.
//!
//! A shim stays in containerd's cgroup, which is not berth's to change, so it is moved by its mask.
//! It is listed once for each of its containers, from the create to the delete.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use berth_config::CpuSet;
use rustix::process::{Pid, getpgid, getsid};
use serde::{Deserialize, Serialize};

use super::Node;
use crate::ledger::{self, Creator};
use crate::{Error, Topology, affinity, files};

#[derive(Serialize, Deserialize)]
struct Shim {
    process: Creator,
    /// The CPUs that the operator has kept it off, as with `taskset containerd`.
    avoids: CpuSet,
}

impl Node<'_> {
    /// Lists the shim of a bundle, and moves it off what is reserved now. `mask` is the one that it
    /// was started with.
    pub fn enlist_shim(&self, bundle: &Path, pid: u32, mask: &CpuSet) -> Result<(), Error> {
        let avoids = &(&Topology::online()? - mask) - &self.partitioned();
        let shim = Shim { process: Creator::of(pid)?, avoids };
        ledger::write_file(&self.shim_file(bundle), &shim)?;
        let reserved = self.reserved();
        if !reserved.is_empty() {
            move_shim(pid, &shim.avoids, &reserved);
        }
        Ok(())
    }

    /// Takes the shim of a bundle off the list. Doing so twice is harmless.
    pub fn discharge_shim(&self, bundle: &Path) -> Result<(), Error> {
        Ok(files::remove_replaced(&self.shim_file(bundle))?)
    }

    /// The pid of a bundle's shim, if that is listed and alive.
    pub(super) fn shim_of(&self, bundle: &Path) -> Option<u32> {
        let Shim { process, .. } = read(&self.shim_file(bundle))?;
        process.is_alive().ok()??.then_some(process.pid())
    }

    pub(super) fn move_shims(&self, reserved: &CpuSet) -> Result<(), Error> {
        let mut shims = BTreeMap::new();
        for path in self.ledger.files_in(&self.ledger.shims())? {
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
        shims.iter().for_each(|(&pid, avoids)| move_shim(pid, avoids, reserved));
        Ok(())
    }

    fn shim_file(&self, bundle: &Path) -> PathBuf {
        let label = bundle.file_name().unwrap_or_default().to_string_lossy();
        self.ledger.shims().join(ledger::file_name(&label, bundle.as_os_str().as_encoded_bytes()))
    }
}

fn read(path: &Path) -> Option<Shim> {
    serde_json::from_str(&files::read(path).ok()?).ok()
}

/// The server moves first, so that workers which start from then on inherit its new mask.
fn move_shim(server: u32, avoids: &CpuSet, reserved: &CpuSet) {
    let unreserved = &CpuSet::every() - reserved;
    let masks = [&unreserved - avoids, unreserved];
    let Some(mask) = masks.iter().find(|mask| affinity::set_all(server, mask).is_ok()) else {
        if Path::new(&format!("/proc/{server}")).exists() {
            log::warn!("shim {server} stays on reserved CPUs: its cgroup has no others");
        }
        return;
    };
    let children = files::read(Path::new(&format!("/proc/{server}/task/{server}/children")));
    let children = children.unwrap_or_default();
    for child in children.split_whitespace().filter_map(|pid| pid.parse().ok()) {
        if is_worker(child, server) {
            // It may have exited.
            let _ = affinity::set_all(child, mask);
        }
    }
}

/// Containers' processes are the server's children too. But only a worker leads a process group in
/// the server's session: the others are in their worker's group until they have their own session.
fn is_worker(child: u32, server: u32) -> bool {
    let [child, server] = [child, server].map(|pid| Pid::from_raw(pid as i32));
    // A process that gets its own session between the two looks fails one of them, in this order.
    getpgid(child).ok() == child && getsid(child).ok() == server
}
