//! The container's view of its own cgroup.

use std::path::Path;

use anyhow::{Context, Result};
use berth_hooks::cgroup::{Cgroup, Version};
use libc::{MS_NODEV, MS_NOEXEC, MS_NOSUID, MS_RDONLY, MS_RELATIME};
use oci_spec::runtime::Mount;
use rustix::mount::MountPropagationFlags;

use super::mount;
use super::options::{ATIME_FLAGS, Flags, MountOptions};
use super::root::Root;

const RESTRICTED: Flags = MS_NOSUID | MS_NODEV | MS_NOEXEC;

pub fn mount(
    root: &Root,
    cgroup: &Cgroup,
    namespaced: bool,
    spec: &Mount,
    options: &MountOptions,
) -> Result<()> {
    let destination = spec.destination();
    if cgroup.layout().version() == Version::V1 && spec.typ().as_deref() == Some("cgroup") {
        return mount_v1(root, cgroup, namespaced, destination, options);
    }
    let unified = cgroup.layout().hierarchies().iter().find(|hierarchy| hierarchy.is_unified());
    let bind = |dir: Option<&Path>| {
        let source = mount::open_source(dir.context("the host has no cgroup2")?)?;
        mount::bind(root, &source, destination, &like_new(options.flags, &options.propagation))
    };
    if !namespaced && unified.is_some() {
        // A new mount from the host's cgroup namespace would show the same tree, but would also
        // reset the host's mount options, `nsdelegate` among them.
        return bind(unified.map(|hierarchy| hierarchy.mount.as_path()));
    }
    let source = spec.source().as_deref().and_then(Path::to_str).unwrap_or_default();
    match mount::filesystem(root, "cgroup2", source, destination, options) {
        // The container's user namespace does not own its cgroup namespace.
        Err(error) if error.downcast_ref() == Some(&nix::Error::EPERM) => {
            bind(cgroup.unified_dir().as_deref())
        }
        result => result,
    }
}

/// A tmpfs with the container's directory of each hierarchy bound in it, under the spec's options.
fn mount_v1(
    root: &Root,
    cgroup: &Cgroup,
    namespaced: bool,
    destination: &Path,
    options: &MountOptions,
) -> Result<()> {
    let plain =
        MountOptions { propagation: options.propagation.clone(), ..MountOptions::default() };
    let data = vec!["mode=755".to_owned()];
    let frame = MountOptions { flags: RESTRICTED, data, ..plain.clone() };
    mount::filesystem(root, "tmpfs", "tmpfs", destination, &frame)?;
    let frame = root.open(&root.resolve(destination)?)?;
    let options = match namespaced {
        // runc makes new mounts there, and heeds no flag but this one.
        true => like_new(RESTRICTED | options.flags & MS_RDONLY, &[]),
        false => MountOptions { flags: options.flags, ..plain },
    };
    for hierarchy in
        cgroup.layout().hierarchies().iter().filter(|hierarchy| !hierarchy.is_unified())
    {
        let name = hierarchy.controllers.trim_start_matches("name=");
        let own = mount::open_source(&cgroup.dir_in(hierarchy))?;
        mount::bind(root, &own, &destination.join(name), &options)?;
        for controller in name.split(',').filter(|controller| *controller != name) {
            rustix::fs::symlinkat(name, &frame, controller)?;
        }
    }
    Ok(())
}

/// Options with which a bind mount keeps nothing of its source's flags or propagation.
fn like_new(flags: Flags, propagation: &[MountPropagationFlags]) -> MountOptions {
    MountOptions {
        flags: if flags & ATIME_FLAGS == 0 { flags | MS_RELATIME } else { flags },
        propagation: [&[MountPropagationFlags::PRIVATE], propagation].concat(),
        ..MountOptions::default()
    }
}
