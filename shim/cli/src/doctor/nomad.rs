//! Compares the CPUs that a running Nomad client keeps from its tasks with `cores.system`.

use anyhow::Result;
use berth_cgroups::{Cgroup, Driver, Layout, Version};
use berth_config::CpuSet;
use berth_config::settings::Settings;
use berth_placement::{Topology, system_cpus};

use super::finding::{Check, Finding};
use crate::host::daemon::Daemon;

const CHECK: Check = Check("nomad");

/// The client writes the CPUs that tasks may have to its parent cgroup (`cgroupslib.Init`).
pub fn check(settings: &Settings, layout: &Layout) -> Result<Option<Finding>> {
    let parent = if layout.version() == Version::V1 { "/nomad" } else { "/nomad.slice" };
    let below = Cgroup::new(layout, format!("{parent}/task").parse()?, Driver::Cgroupfs);
    let parent = Cgroup::new(layout, parent.parse()?, Driver::Cgroupfs);
    if !parent.exists() || Daemon::all("nomad").is_empty() {
        return Ok(None);
    }
    let topology = Topology::read()?;
    let system = system_cpus(&topology, &settings.cores);
    let of_nomad = parent.allowed_by_ancestors(topology.online)?;
    let of_tasks = below.allowed_by_ancestors(of_nomad.clone())?;
    let unknown = &(&of_nomad - &of_tasks) - &system;
    Ok(Some(if of_tasks.intersects(&system) {
        let all: CpuSet = &system | &unknown;
        CHECK.warn(
            format!("Nomad can give a task the system CPUs {}", &of_tasks & &system),
            format!("give its client reserved {{ cores = \"{all}\" }}, as berth setup nomad does, and restart it"),
        )
    } else if !unknown.is_empty() {
        CHECK.warn(
            format!("Nomad keeps CPUs {unknown} from its tasks, and they are not system CPUs"),
            format!("set cores.system = \"{}\"", &system | &unknown),
        )
    } else {
        CHECK.ok("it keeps the system CPUs from its tasks")
    }))
}
