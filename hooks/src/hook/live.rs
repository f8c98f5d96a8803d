//! A container that a runtime has already made, as the kernel shows it.

use std::path::Path;

use anyhow::{Context, Result};
use berth_config::{CgroupPath, CpuSet};

use crate::cgroup::systemd::Value;
use crate::cgroup::{Cgroup, Driver, Layout, Version};
use crate::files::{self, FileError, unless_gone};
use crate::{Error, RawSpec, Topology, affinity};

/// crun keeps the processes in this child of the scope, and writes their limits to both.
const SUBGROUP: &str = "container";

pub struct Live {
    init: u32,
    /// The one that has its cpuset.
    pub cgroup: Cgroup,
    /// The one that has its quota. On v1 a runtime can give it another path in each hierarchy.
    cpu: Option<Cgroup>,
}

impl Live {
    pub fn find(layout: &Layout, init: u32, spec: &RawSpec) -> Result<Self> {
        let memberships = files::read(Path::new(&format!("/proc/{init}/cgroup")))?;
        let may_be_systemds = !spec.cgroups_path().contains('/');
        let is_scope = |path: &CgroupPath| may_be_systemds && path.leaf().ends_with(".scope");
        let cgroup_for = |controller| {
            let wanted = if layout.version() == Version::V2 { "" } else { controller };
            let path: CgroupPath = memberships.lines().find_map(|line| {
                let (names, path) = line.split_once(':')?.1.split_once(':')?;
                names.split(',').any(|name| name == wanted).then(|| path.parse().ok())?
            })?;
            let scope = path.parent().filter(|_| path.leaf() == SUBGROUP).filter(is_scope);
            let path = scope.unwrap_or(path);
            let driver = if is_scope(&path) { Driver::Systemd } else { Driver::Cgroupfs };
            Some(layout.cgroup(path).with_driver(driver))
        };
        let cgroup = cgroup_for("cpuset").context("the container's cgroup is out of sight")?;
        Ok(Self { init, cgroup, cpu: cgroup_for("cpu") })
    }

    /// Whether the cgroup is the container's alone. Otherwise it is that of whoever ran the runtime.
    pub fn is_alone(&self) -> Result<bool, FileError> {
        Ok(*self.cgroup.path() != CgroupPath::root() && self.cgroup.processes()? == [self.init])
    }

    pub fn lift_quota(&self) -> Result<(), Error> {
        let Some((cgroup, dir)) = self.cpu.as_ref().and_then(|it| Some((it, it.dir("cpu")?)))
        else {
            return Ok(());
        };
        if let Some(scope) = cgroup.scope() {
            scope.set(&[("CPUQuotaPerSecUSec", Value::Number(u64::MAX))])?;
        }
        let (file, none) = match cgroup.layout().version() {
            Version::V1 => ("cpu.cfs_quota_us", "-1"),
            Version::V2 => ("cpu.max", "max"),
        };
        files::write(&dir.join(file), none)?;
        unless_gone(files::write(&dir.join(SUBGROUP).join(file), none))?;
        Ok(())
    }

    /// Leaves it to the scope alone which CPUs the container has. On v1, children follow anyway.
    pub fn widen_subgroup(&self) -> Result<(), FileError> {
        let is_v2 = self.cgroup.layout().version() == Version::V2;
        if let Some(dir) = self.cgroup.unified_dir().filter(|_| is_v2) {
            unless_gone(files::write(
                &dir.join(SUBGROUP).join("cpuset.cpus"),
                Topology::online()?,
            ))?;
        }
        Ok(())
    }

    /// Drops the mask that init has inherited from the engine, and checks a reservation.
    pub fn reset_affinity(&self, reserved: Option<CpuSet>) -> Result<()> {
        affinity::reset(self.init).context("reset the CPU affinity")?;
        Ok(reserved.map_or(Ok(()), |reserved| affinity::expect(self.init, &reserved))?)
    }
}
