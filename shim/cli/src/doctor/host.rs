//! Checks the kernel and the cgroups, and that the host supports the settings.

use anyhow::Result;
use berth_cgroups::{Cgroup, Driver, Error, Layout, Version};
use berth_config::CgroupPath;
use berth_config::request::Isolation;
use berth_config::settings::{Engine, Settings};
use berth_placement::{Topology, system_cpus};
use berth_sys::{describe, program};

use super::finding::{Check, Finding};

const SETTINGS: Check = Check("settings");

pub fn kernel() -> Finding {
    let name = format!("Linux {}", rustix::system::uname().release().to_string_lossy());
    let fix = "use Linux 5.12 or later";
    match (berth_engine::kernel_is_too_old(), berth_engine::installed_runtime()) {
        (false, _) => Check("kernel").ok(name),
        (true, Some(runtime)) => {
            let message =
                format!("{name} is too old for the native engine, so {runtime:?} is used");
            Check("kernel").warn(message, fix)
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
        let root = Cgroup::new(layout, CgroupPath::root(), Driver::Cgroupfs);
        let version = match (layout.version(), root.unified_dir()) {
            (Version::V2, _) => "v2",
            (Version::V1, Some(_)) => "v1, hybrid",
            (Version::V1, None) => "v1",
        };
        root.effective_cpus().map(|cpus| format!("{version}, with CPUs {cpus}"))
    };
    match layout.map(described) {
        Ok(Ok(message)) => check.ok(message),
        Ok(Err(error)) => check.fail(describe(&error), fix),
        Err(error) => check.fail(describe(error), fix),
    }
}

pub fn settings(settings: &Settings, layout: &Layout) -> Vec<Finding> {
    let cores = cores(settings, layout);
    let mut findings =
        vec![cores.unwrap_or_else(|error| SETTINGS.fail(describe(error.as_ref()), "mount /sys"))];
    match &settings.engine {
        Engine::Runtime(name) => findings.extend(program::find(name).is_none().then(|| {
            SETTINGS.fail(
                format!("engine = {name:?} is not installed"),
                "install it, or set engine = \"auto\"",
            )
        })),
        Engine::Auto if berth_engine::installed_runtime().is_none() => findings
            .push(SETTINGS.warn(
            "with neither runc nor crun, a container that needs SELinux or a checkpoint is refused",
            "install runc, or set engine = \"native\"",
        )),
        Engine::Auto | Engine::Native => {}
    }
    match Cgroup::new(layout, CgroupPath::root(), Driver::Cgroupfs).check_partition_support() {
        Err(error) if settings.cores.isolation >= Isolation::Host => {
            findings.push(
                SETTINGS.fail(error, "use cgroup v2 and Linux 6.7, or unset cores.isolation"),
            );
        }
        Err(error) if settings.cores.allow_host_isolation => {
            findings.push(
                SETTINGS.warn(
                    error,
                    "use cgroup v2 and Linux 6.7, or unset cores.allow_host_isolation",
                ),
            );
        }
        _ => {}
    }
    if let Some(dir) = settings.logs.nomad_alloc_dir.as_ref().filter(|dir| !dir.is_dir()) {
        let fix = "set it to the alloc directory in the Nomad client's data_dir";
        findings
            .push(SETTINGS.warn(format!("logs.nomad_alloc_dir {dir:?} is not a directory"), fix));
    }
    findings
}

fn cores(settings: &Settings, layout: &Layout) -> Result<Finding> {
    let topology = Topology::read()?;
    let (online, system) = (&topology.online, system_cpus(&topology, &settings.cores));
    let mut usable = Cgroup::new(layout, CgroupPath::root(), Driver::Cgroupfs).effective_cpus()?;
    if settings.cores.allow_host_isolation || settings.cores.isolation >= Isolation::Host {
        // The root cgroup's effective CPUs exclude those of cpuset partitions.
        usable = online.clone();
    }
    let reservable = &usable - &system;
    Ok(if !system.is_subset(online) {
        let message = format!("cores.system names CPUs {}, which are not online", &system - online);
        SETTINGS.warn(message, format!("choose among {online}"))
    } else if reservable.is_empty() {
        SETTINGS.warn("no CPU can be reserved: all are system CPUs", "make cores.system smaller")
    } else {
        SETTINGS.ok(format!("valid; CPUs that can be reserved: {reservable}"))
    })
}
