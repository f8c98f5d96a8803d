//! The container's view of its own cgroup.

use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::{Context, Result, bail};
use berth_hooks::cgroup::{Cgroup, Version};
use oci_spec::runtime::Mount;
use rustix::mount::MountPropagationFlags;

use super::mount;
use super::options::MountOptions;
use super::root::Root;
use crate::sys::MountAttr;

pub fn mount(
    root: &Root,
    cgroup: &Cgroup,
    namespaced: bool,
    spec: &Mount,
    options: &MountOptions,
) -> Result<OwnedFd> {
    let destination = spec.destination();
    let is_v1 = cgroup.layout().version() == Version::V1 && spec.typ().as_deref() == Some("cgroup");
    if namespaced && !is_v1 {
        return mount::filesystem(root, "cgroup2", "cgroup", destination, options);
    }
    if let Some(option) = options.data.first() {
        bail!("the host's cgroups are bound there, which cannot take option {option:?}");
    }
    if is_v1 {
        return mount_v1(root, cgroup, namespaced, destination, options);
    }
    // A new mount from the host's cgroup namespace would show the same tree, but would also reset
    // the host's mount options, `nsdelegate` among them.
    let unified = cgroup.layout().hierarchies().iter().find(|hierarchy| hierarchy.is_unified());
    let host = mount::open_source(&unified.context("the host has no cgroup2")?.mount)?;
    mount::bind(root, &host, destination, options)
}

/// A tmpfs with the container's directory of each hierarchy bound in it, under the spec's options.
fn mount_v1(
    root: &Root,
    cgroup: &Cgroup,
    namespaced: bool,
    destination: &Path,
    options: &MountOptions,
) -> Result<OwnedFd> {
    let set = libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV | libc::MOUNT_ATTR_NOEXEC;
    let frame = MountOptions {
        attributes: MountAttr { set, ..MountAttr::default() },
        propagation: options.propagation.clone(),
        data: vec!["mode=755".to_owned()],
        ..MountOptions::default()
    };
    let frame = mount::filesystem(root, "tmpfs", "tmpfs", destination, &frame)?;
    let mut options = options.clone();
    if namespaced {
        // As if they were new mounts, which is what runc makes in a cgroup namespace.
        options.attributes.set |= set;
        options.propagation = vec![MountPropagationFlags::PRIVATE];
    }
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
    Ok(frame)
}
