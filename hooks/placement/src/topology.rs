//! The host's CPUs and cores, from sysfs (Documentation/admin-guide/cputopology.rst).

use std::path::Path;

use berth_config::CpuSet;
use berth_sys::files::{self, FileError, unless_gone};

pub(crate) const SYSFS: &str = "/sys/devices/system/cpu";

/// Which CPUs exist and how they relate.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Topology {
    /// The CPUs that are online.
    pub online: CpuSet,
    /// The CPUs that `isolcpus` excludes from the scheduler's load balancing.
    pub isolated: CpuSet,
    /// The logical CPUs of each physical core, ordered by their lowest.
    pub cores: Vec<CpuSet>,
}

impl Topology {
    /// Reads this host's topology.
    pub fn read() -> Result<Self, FileError> {
        Self::read_from(Path::new(SYSFS), usize::MAX)
    }

    /// Like [`read`](Self::read), but with only the first two cores. Placing an unreserved
    /// container needs no more, and each core costs a file read.
    pub fn read_outline() -> Result<Self, FileError> {
        Self::read_from(Path::new(SYSFS), 2)
    }

    /// Reads only the online CPUs.
    pub fn online() -> Result<CpuSet, FileError> {
        berth_sys::online_cpus()
    }

    pub(crate) fn read_from(sysfs: &Path, max_cores: usize) -> Result<Self, FileError> {
        let online: CpuSet = files::parse(&sysfs.join("online"))?;
        let isolated = unless_gone(files::parse(&sysfs.join("isolated")))?.unwrap_or_default();
        let mut cores = Vec::new();
        let mut unseen = online.clone();
        for cpu in online.iter() {
            if unseen.contains(cpu) && cores.len() < max_cores {
                let list = sysfs.join(format!("cpu{cpu}/topology/thread_siblings_list"));
                let siblings: CpuSet = unless_gone(files::parse(&list))?.unwrap_or_default();
                let core = &(&siblings & &unseen) | &CpuSet::from_iter([cpu]);
                unseen = &unseen - &core;
                cores.push(core);
            }
        }
        Ok(Self { online, isolated, cores })
    }

    /// The `system` CPUs when the settings name none: the first core, or only its first thread if
    /// the host has no other core.
    pub fn default_system(&self) -> CpuSet {
        match self.cores.as_slice() {
            [first, _, ..] => first.clone(),
            _ => self.online.iter().take(1).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(online: &str, siblings: &[(u32, &str)]) -> Topology {
        let sysfs = tempfile::tempdir().unwrap();
        std::fs::write(sysfs.path().join("online"), online).unwrap();
        for (cpu, list) in siblings {
            let dir = sysfs.path().join(format!("cpu{cpu}/topology"));
            std::fs::create_dir_all(&dir).unwrap();
            std::fs::write(dir.join("thread_siblings_list"), list).unwrap();
        }
        Topology::read_from(sysfs.path(), usize::MAX).unwrap()
    }

    #[test]
    fn siblings_form_cores_without_their_offline_threads() {
        let topology = host("0-2\n", &[(0, "0,2\n"), (1, "1,3\n")]);
        let cores: Vec<_> = topology.cores.iter().map(CpuSet::to_string).collect();
        assert_eq!(cores, ["0,2", "1"]);
        assert_eq!(topology.default_system().to_string(), "0,2");
    }

    #[test]
    fn a_single_core_keeps_one_thread_for_the_system() {
        assert_eq!(host("0-1", &[(0, "0-1")]).default_system().to_string(), "0");
    }
}
