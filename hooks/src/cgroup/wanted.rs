//! The CPUs that a container gave a cgroup of its own making, while berth has given it others.
//!
//! Cgroup v2 keeps these apart from the effective ones. On v1 berth has to overwrite them, so it
//! keeps them in an extended attribute, which goes when the cgroup does.

use std::path::Path;

use berth_config::CpuSet;
use rustix::buffer::spare_capacity;
use rustix::fs::{XattrFlags, getxattr, setxattr};

/// `WANTED;WRITTEN;WRITTEN…`
const ATTRIBUTE: &str = "trusted.berth.cpus";
const PARENTS: &str = "parent";
const MAX_BYTES: usize = 64 << 10;

#[derive(Debug, Clone)]
pub enum Wanted {
    /// Whichever its parent has.
    Parents,
    Only(CpuSet),
}

impl Wanted {
    /// What was saved, unless the container has since set the cgroup's CPUs itself: `now` must be
    /// one of the sets that berth wrote.
    pub fn load(dir: &Path, now: &CpuSet) -> Option<Self> {
        let mut bytes = Vec::with_capacity(MAX_BYTES);
        getxattr(dir, ATTRIBUTE, spare_capacity(&mut bytes)).ok()?;
        let mut fields = str::from_utf8(&bytes).ok()?.split(';');
        let wanted = match fields.next()? {
            PARENTS => Self::Parents,
            list => Self::Only(list.parse().ok()?),
        };
        fields.any(|written| written.parse().as_ref() == Ok(now)).then_some(wanted)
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
