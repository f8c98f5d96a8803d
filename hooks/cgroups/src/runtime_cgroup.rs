//! The cgroups of a container that an OCI runtime has already created, for the `createRuntime` hook.

use berth_config::CgroupPath;
use berth_sys::files::{self, unless_gone};
use berth_sys::online_cpus;

use crate::cgroup::{Cgroup, Driver};
use crate::error::Error;
use crate::layout::{Layout, Version};
use crate::systemd::{Systemd, Value};

/// crun keeps the processes in this child of the scope, and writes their limits to both. See
/// `run.oci.systemd.subgroup` in crun(1).
const SUBGROUP: &str = "container";

/// The cgroups in which a runtime has put a container's init.
#[derive(Debug)]
pub struct RuntimeCgroup {
    cpuset: Cgroup,
    /// On v1 a runtime can give the container another path in each hierarchy.
    cpu: Option<Cgroup>,
}

impl RuntimeCgroup {
    /// Finds those of process `init`, whose spec has `cgroups_path`. `None` if they lie outside the
    /// caller's cgroup namespace.
    pub fn find(layout: &Layout, init: u32, cgroups_path: &str) -> Result<Option<Self>, Error> {
        let may_be_scope = !cgroups_path.contains('/');
        let is_scope = |path: &CgroupPath| may_be_scope && path.leaf().ends_with(".scope");
        let cgroup = |path: CgroupPath| {
            let scope = path.parent().filter(|_| path.leaf() == SUBGROUP).filter(is_scope);
            let path = scope.unwrap_or(path);
            let driver = if is_scope(&path) { Driver::Systemd } else { Driver::Cgroupfs };
            Cgroup::new(layout, path, driver)
        };
        let cpuset = layout.cgroup_of(init, "cpuset")?.map(cgroup);
        let cpu = layout.cgroup_of(init, "cpu")?.map(cgroup);
        Ok(cpuset.map(|cpuset| Self { cpuset, cpu }))
    }

    /// The cgroup that has the container's cpuset.
    pub fn cgroup(&self) -> &Cgroup {
        &self.cpuset
    }

    /// Removes the container's CFS quota.
    pub fn remove_quota(&self) -> Result<(), Error> {
        let Some((cgroup, dir)) = self.cpu.as_ref().and_then(|it| Some((it, it.dir("cpu")?)))
        else {
            return Ok(());
        };
        let property = ("CPUQuotaPerSecUSec", Value::Number(u64::MAX));
        cgroup.set_properties(&mut Systemd::default(), &[property])?;
        let (file, none) = match cgroup.version() {
            Version::V1 => ("cpu.cfs_quota_us", "-1"),
            Version::V2 => ("cpu.max", "max"),
        };
        files::write(&dir.join(file), none)?;
        unless_gone(files::write(&dir.join(SUBGROUP).join(file), none))?;
        Ok(())
    }

    /// Gives crun's subgroup every CPU, so that the scope's cpuset alone decides. On v1, setting a
    /// cpuset sets its children's too.
    pub fn widen_subgroup(&self) -> Result<(), Error> {
        if self.cpuset.version() == Version::V2 {
            let file = self.cpuset.cpuset_dir().join(SUBGROUP).join("cpuset.cpus");
            unless_gone(files::write(&file, online_cpus()?))?;
        }
        Ok(())
    }
}
