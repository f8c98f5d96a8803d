//! The host's cgroup hierarchies, found without reading its mount table, which grows with the
//! number of containers.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use berth_config::CgroupPath;
use berth_sys::files;

use crate::error::Error;

const ROOT: &str = "/sys/fs/cgroup";
const CGROUP_MAGIC: u32 = 0x0027_e0eb;
const CGROUP2_MAGIC: u32 = 0x6367_7270;

/// Which interface the controllers have. A hybrid host is `V1`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Version {
    /// A hierarchy for each group of controllers.
    V1,
    /// One hierarchy for all.
    V2,
}

/// A mounted hierarchy.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Hierarchy {
    /// Where it is mounted.
    pub mount: PathBuf,
    /// As `/proc/self/cgroup` names them: `cpu,cpuacct` or `name=systemd`. Empty for v2.
    pub controllers: String,
}

impl Hierarchy {
    /// Whether this is the v2 hierarchy.
    pub fn is_unified(&self) -> bool {
        self.controllers.is_empty()
    }

    fn has(&self, controller: &str) -> bool {
        self.controllers.split(',').any(|name| name == controller)
    }
}

/// The hierarchies under `/sys/fs/cgroup`.
#[derive(Debug, Clone)]
pub struct Layout {
    hierarchies: Arc<[Hierarchy]>,
    /// The index of the one with the cpuset controller.
    cpuset: usize,
}

impl Layout {
    /// Looks at this host.
    pub fn detect() -> Result<Self, Error> {
        let root = Path::new(ROOT);
        if magic(root) == Some(CGROUP2_MAGIC) {
            return Ok(Self::unified());
        }
        let memberships = files::read(Path::new("/proc/self/cgroup"))?;
        let names = memberships.lines().filter_map(|line| line.split(':').nth(1));
        let hierarchies: Arc<[_]> = names.filter_map(|names| find_mount(root, names)).collect();
        let cpuset = hierarchies.iter().position(|hierarchy| hierarchy.has("cpuset"));
        Ok(Self { cpuset: cpuset.ok_or(Error::NoCpuset(CgroupPath::root()))?, hierarchies })
    }

    /// That of a host with only cgroup v2.
    pub fn unified() -> Self {
        let unified = Hierarchy { mount: ROOT.into(), controllers: String::new() };
        Self { hierarchies: [unified].into(), cpuset: 0 }
    }

    /// Which interface the controllers have.
    pub fn version(&self) -> Version {
        if self.cpuset().is_unified() { Version::V2 } else { Version::V1 }
    }

    /// All of them.
    pub fn hierarchies(&self) -> &[Hierarchy] {
        &self.hierarchies
    }

    pub(crate) fn cpuset(&self) -> &Hierarchy {
        &self.hierarchies[self.cpuset]
    }

    pub(crate) fn unified_hierarchy(&self) -> Option<&Hierarchy> {
        self.hierarchies.iter().find(|hierarchy| hierarchy.is_unified())
    }

    pub(crate) fn hierarchy(&self, controller: &str) -> Option<&Hierarchy> {
        match self.version() {
            Version::V1 => self.hierarchies.iter().find(|hierarchy| hierarchy.has(controller)),
            Version::V2 => self.unified_hierarchy(),
        }
    }
}

/// Hierarchies are mounted under their controllers' names, joined or single.
fn find_mount(root: &Path, controllers: &str) -> Option<Hierarchy> {
    let (name, expected) = match controllers {
        "" => ("unified", CGROUP2_MAGIC),
        names => (names.trim_start_matches("name="), CGROUP_MAGIC),
    };
    let mut candidates = std::iter::once(name).chain(name.split(',')).map(|name| root.join(name));
    let mount = candidates.find(|dir| magic(dir) == Some(expected))?;
    Some(Hierarchy { mount, controllers: controllers.to_owned() })
}

fn magic(dir: &Path) -> Option<u32> {
    rustix::fs::statfs(dir).ok().and_then(|fs| fs.f_type.try_into().ok())
}
