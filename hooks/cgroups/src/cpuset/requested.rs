//! The CPUs that a container requested for a child cgroup that it created, while berth has
//! overwritten them.
//!
//! Cgroup v2 keeps `cpuset.cpus` apart from `cpuset.cpus.effective`. On v1 berth has to overwrite
//! the request, so it saves that in an extended attribute, which is removed with the cgroup.

use std::path::Path;

use berth_config::CpuSet;
use rustix::buffer::spare_capacity;
use rustix::fs::{XattrFlags, getxattr, setxattr};

/// `REQUESTED;WRITTEN;WRITTEN…`
const ATTRIBUTE: &str = "trusted.berth.cpus";
const PARENTS: &str = "parent";
const MAX_BYTES: usize = 64 << 10;

#[derive(Debug, Clone)]
pub enum Requested {
    /// Whichever its parent has.
    Parents,
    Only(CpuSet),
}

impl Requested {
    /// What was saved, unless the container has since set the cgroup's CPUs itself: `now` must be
    /// one of the sets that berth wrote.
    pub fn load(dir: &Path, now: &CpuSet) -> Option<Self> {
        let mut bytes = Vec::with_capacity(MAX_BYTES);
        getxattr(dir, ATTRIBUTE, spare_capacity(&mut bytes)).ok()?;
        let mut fields = str::from_utf8(&bytes).ok()?.split(';');
        let requested = match fields.next()? {
            PARENTS => Self::Parents,
            list => Self::Only(list.parse().ok()?),
        };
        fields.any(|written| written.parse().as_ref() == Ok(now)).then_some(requested)
    }

    /// Where the attribute cannot be set, as in a user namespace, a cgroup that has come to have
    /// just its parent's CPUs follows it from then on.
    pub fn save(&self, dir: &Path, written: &[&CpuSet]) {
        let mut text = match self {
            Self::Parents => PARENTS.to_owned(),
            Self::Only(cpus) => cpus.to_string(),
        };
        text.extend(written.iter().map(|cpus| format!(";{cpus}")));
        if let Err(error) = setxattr(dir, ATTRIBUTE, text.as_bytes(), XattrFlags::empty()) {
            log::debug!("save the CPUs of {dir:?}: {error}");
        }
    }

    /// What it gets of its parent's CPUs: as on v2, all of them if it wants none of them.
    pub fn within(&self, parent: &CpuSet) -> CpuSet {
        match self {
            Self::Only(cpus) if cpus.intersects(parent) => cpus & parent,
            Self::Only(_) | Self::Parents => parent.clone(),
        }
    }
}
