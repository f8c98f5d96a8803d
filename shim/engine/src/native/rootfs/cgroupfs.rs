//! Mounts of type `cgroup` and `cgroup2`. See runc's `mountCgroupV1` and `mountCgroupV2`.

use std::path::Path;

use anyhow::{Context, Result};
use berth_cgroups::{Cgroup, Version};
use libc::{MS_NODEV, MS_NOEXEC, MS_NOSUID, MS_RDONLY, MS_RELATIME};
use oci_spec::runtime::Mount;
use rustix::mount::MountPropagationFlags;

use super::mount;
use super::options::{ATIME_FLAGS, Flags, MountOptions};
use super::root::Root;

const NOSUID_NODEV_NOEXEC: Flags = MS_NOSUID | MS_NODEV | MS_NOEXEC;

pub fn mount(
    root: &Root,
    cgroup: &Cgroup,
    has_cgroupns: bool,
    spec: &Mount,
    options: &MountOptions,
) -> Result<()> {
    let destination = spec.destination();
    if cgroup.version() == Version::V1 && spec.typ().as_deref() == Some("cgroup") {
        return mount_v1(root, cgroup, has_cgroupns, destination, options);
    }
    let unified = cgroup.layout().hierarchies().iter().find(|hierarchy| hierarchy.is_unified());
    let bind = |dir: Option<&Path>| {
        let source = mount::open_source(dir.context("the host has no cgroup2")?)?;
        mount::bind(
            root,
            &source,
            destination,
            &as_new_mount(options.flags, &options.propagation),
            |_| Ok(()),
        )
    };
    if !has_cgroupns && unified.is_some() {
        // A new mount from the host's cgroup namespace would show the same tree, but would also
        // reset the host's mount options, `nsdelegate` among them.
        return bind(unified.map(|hierarchy| hierarchy.mount.as_path()));
    }
    let source = spec.source().as_deref().and_then(Path::to_str).unwrap_or_default();
    match mount::mount_filesystem(root, "cgroup2", source, destination, options) {
        // The container's user namespace does not own its cgroup namespace.
        Err(error) if mount::is_mount_denied(&error) => bind(cgroup.unified_dir().as_deref()),
        result => result,
    }
}

/// Mounts a tmpfs, and bind-mounts the container's directory of each hierarchy in it.
fn mount_v1(
    root: &Root,
    cgroup: &Cgroup,
    has_cgroupns: bool,
    destination: &Path,
    options: &MountOptions,
) -> Result<()> {
    let propagation_only =
        MountOptions { propagation: options.propagation.clone(), ..MountOptions::default() };
    let data = vec!["mode=755".to_owned()];
    let tmpfs = MountOptions { flags: NOSUID_NODEV_NOEXEC, data, ..propagation_only.clone() };
    mount::mount_filesystem(root, "tmpfs", "tmpfs", destination, &tmpfs)?;
    let tmpfs = root.open(&root.resolve(destination)?)?;
    let options = match has_cgroupns {
        // In a cgroup namespace, runc's `mountCgroupV1` creates new mounts, and takes only the
        // read-only flag from the spec.
        true => as_new_mount(NOSUID_NODEV_NOEXEC | options.flags & MS_RDONLY, &[]),
        false => MountOptions { flags: options.flags, ..propagation_only },
    };
    for hierarchy in
        cgroup.layout().hierarchies().iter().filter(|hierarchy| !hierarchy.is_unified())
    {
        let name = hierarchy.controllers.trim_start_matches("name=");
        let source = mount::open_source(&cgroup.dir_in(hierarchy))?;
        mount::bind(root, &source, &destination.join(name), &options, |_| Ok(()))?;
        for controller in name.split(',').filter(|controller| *controller != name) {
            rustix::fs::symlinkat(name, &tmpfs, controller)?;
        }
    }
    Ok(())
}

/// Options with which a bind mount keeps nothing of its source's flags or propagation.
fn as_new_mount(flags: Flags, propagation: &[MountPropagationFlags]) -> MountOptions {
    MountOptions {
        flags: if flags & ATIME_FLAGS == 0 { flags | MS_RELATIME } else { flags },
        propagation: [&[MountPropagationFlags::PRIVATE], propagation].concat(),
        ..MountOptions::default()
    }
}
