//! A cpuset that a container manager writes too, as Nomad does (`copyCpuset` in its Docker driver).
//!
//! Before berth overwrites the manager's CPUs, it saves them in an extended attribute. The manager
//! may write the very set that berth wrote last, so the file's content does not show who did. Its
//! modification time does: kernfs changes that only for a writer that truncates, which berth never does.

use std::os::unix::fs::MetadataExt;

use berth_config::CpuSet;
use berth_sys::describe;
use berth_sys::files::{self, FileError, unless_gone};
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, utimensat};

use crate::cgroup::Cgroup;

/// `MANAGERS;OLD;NEW`, where the last two are the file's values around berth's last write.
const ATTRIBUTE: &str = "trusted.berth.managed";

/// The CPUs that a container manager allows a cgroup.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct ManagersCpus {
    /// Empty if it sets no limit.
    pub cpus: CpuSet,
    /// Whether it has written them since berth's last write. systemd then does not know of them.
    pub is_new: bool,
}

impl ManagersCpus {
    /// Those of `cpus` that the manager allows.
    pub fn limit(&self, cpus: &CpuSet) -> CpuSet {
        if self.cpus.is_empty() { cpus.clone() } else { cpus & &self.cpus }
    }
}

impl Cgroup {
    /// What the manager last wrote to its cpuset, or else `initial`.
    pub fn managers_cpus(&self, initial: &CpuSet) -> Result<ManagersCpus, FileError> {
        let unchanged = |cpus: &CpuSet| ManagersCpus { cpus: cpus.clone(), is_new: false };
        let file = self.cpuset_dir().join("cpuset.cpus");
        let Some([saved, old, new]) = self.attribute(ATTRIBUTE).as_deref().and_then(parse) else {
            return Ok(unchanged(initial));
        };
        let now = unless_gone(files::parse::<CpuSet>(&file))?;
        let meta = unless_gone(file.metadata().map_err(FileError::at("read", &file)))?;
        Ok(match now.zip(meta) {
            Some((cpus, meta)) if meta.mtime() != 0 || (cpus != old && cpus != new) => {
                ManagersCpus { cpus, is_new: true }
            }
            _ => unchanged(&saved),
        })
    }

    /// Comes before each of berth's writes of `cpus`, so that they are not taken for the manager's.
    /// In a user namespace the attribute cannot be set, and the manager's writes then go unnoticed.
    pub fn save_managers_cpus(&self, of: &ManagersCpus, cpus: &CpuSet) {
        let file = self.cpuset_dir().join("cpuset.cpus");
        let save = || {
            let text = format!("{};{};{cpus}", of.cpus, files::parse::<CpuSet>(&file)?);
            self.set_attribute(ATTRIBUTE, text.as_bytes())?;
            let epoch = Timespec::default();
            let times = Timestamps { last_access: epoch, last_modification: epoch };
            utimensat(CWD, &file, &times, AtFlags::empty()).map_err(FileError::at("touch", &file))
        };
        save().unwrap_or_else(|error| log::debug!("{}", describe(&error)));
    }
}

fn parse(attribute: &[u8]) -> Option<[CpuSet; 3]> {
    let sets = str::from_utf8(attribute).ok()?.split(';').map(|list| list.parse().ok());
    sets.collect::<Option<Vec<_>>>()?.try_into().ok()
}
