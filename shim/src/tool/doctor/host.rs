//! Whether the machine can do what the settings say.

use anyhow::Result;
use berth_config::{CgroupPath, Engine, Logs, Settings};
use berth_hooks::cgroup::{Layout, Version};
use berth_hooks::{Error, Topology, placement};

use super::{Check, Finding};
use crate::fault::describe;
use crate::{engine, program};

const SETTINGS: Check = Check("settings");

pub fn kernel() -> Finding {
    let name = format!("Linux {}", rustix::system::uname().release().to_string_lossy());
    let fix = "use Linux 5.12 or later";
    match (engine::kernel_is_too_old(), engine::installed()) {
        (false, _) => Check("kernel").ok(name),
        (true, Some(runtime)) => {
            Check("kernel").warn(format!("{name} is so old that {runtime:?} must launch"), fix)
        }
        (true, None) => Check("kernel").fail(
            format!("{name} is too old for the native engine"),
            format!("install runc, or {fix}"),
        ),
    }
}

pub fn cgroups(layout: Result<&Layout, &Error>) -> Finding {
    let check = Check("cgroups");
    let fix = "mount the cgroups at /sys/fs/cgroup, and boot without cgroup_disable=cpuset";
    let described = |layout: &Layout| {
        let root = layout.cgroup(CgroupPath::root());
        let version = match (layout.version(), root.unified_dir()) {
            (Version::V2, _) => "v2",
            (Version::V1, Some(_)) => "v1, hybrid",
            (Version::V1, None) => "v1",
        };
        root.effective_cpus().map(|cpus| format!("{version}, with CPUs {cpus}"))
    };
    match layout.map(described) {
        Ok(Ok(message)) => check.ok(message),
        Ok(Err(error)) => check.fail(describe(&error.into()), fix),
        Err(error) => check.fail(berth_hooks::messages::chain(error), fix),
    }
}

pub fn settings(settings: &Settings, logs: &Logs, layout: &Layout) -> Vec<Finding> {
    let cores = cores(settings, layout);
    let mut findings =
        vec![cores.unwrap_or_else(|error| SETTINGS.fail(describe(&error), "mount /sys"))];
    match &settings.engine {
        Engine::Runtime(name) => findings.extend(program::locate(name).err().map(|_| {
            SETTINGS.fail(
                format!("engine = {name:?} is not installed"),
                "install it, or set engine = \"auto\"",
            )
        })),
        Engine::Auto if engine::installed().is_none() => findings.push(SETTINGS.warn(
            "with neither runc nor crun, a container that needs SELinux or a checkpoint is refused",
            "install runc, or set engine = \"native\"",
        )),
        Engine::Auto | Engine::Native => {}
    }
    if settings.cores.allow_host_isolation
        && let Err(error) = layout.cgroup(CgroupPath::root()).check_can_isolate()
    {
        findings.push(SETTINGS.warn(error, "use cgroup v2, or unset cores.allow_host_isolation"));
    }
    if let Some(dir) = logs.nomad_alloc_dir.as_ref().filter(|dir| !dir.is_dir()) {
        let fix = "set it to the folder alloc in the Nomad client's data_dir";
        findings
            .push(SETTINGS.warn(format!("logs.nomad_alloc_dir {dir:?} is not a directory"), fix));
    }
    findings
}

fn cores(settings: &Settings, layout: &Layout) -> Result<Finding> {
    let topology = Topology::read()?;
    let (online, system) = (&topology.online, placement::system(&topology, &settings.cores));
    let mut usable = layout.cgroup(CgroupPath::root()).effective_cpus()?;
    if settings.cores.allow_host_isolation {
        // The root lacks those of the partitions.
        usable = online.clone();
    }
    let reservable = &usable - &system;
    Ok(if !system.is_subset(online) {
        let message = format!("cores.system names CPUs {}, which are not online", &system - online);
        SETTINGS.warn(message, format!("choose among {online}"))
    } else if reservable.is_empty() {
        SETTINGS.warn("no CPU can be reserved: all are the system's", "make cores.system smaller")
    } else {
        SETTINGS.ok(format!("valid; CPUs that can be reserved: {reservable}"))
    })
}
