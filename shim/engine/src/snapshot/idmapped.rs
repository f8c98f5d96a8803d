//! Idmapped mounts of a snapshot, for a container with a user namespace.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use berth_sys::files;
use berth_sys::mount::{MountAttr, set_mount_attr};
use rustix::fs::CWD;
use rustix::mount::{
    MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags, mount_change,
    move_mount, open_tree,
};

use crate::idmap::set_idmap;

/// The directory beside `rootfs` on which the layers are mounted while the overlay is created.
pub const LAYERS_DIR: &str = "berth.layers";

/// Read-only, idmapped mounts of an overlay's lower layers. overlayfs clones them, so they are needed
/// only during mount(2), and are unmounted on drop. See containerd's `prepareIDMappedOverlay`.
pub struct IdmappedLayers(PathBuf);

impl IdmappedLayers {
    /// Replaces the value of a `lowerdir` option by paths that are relative to [`dir`](Self::dir).
    /// Each layer has a mount of its own, since it may be a filesystem of its own, as with erofs.
    pub fn new(lowerdir: &mut String, namespace: &File, rootfs: &Path) -> Result<Self> {
        let layers = Self(rootfs.with_file_name(LAYERS_DIR));
        files::private_dir(&layers.0)?;
        // Below a private mount they reach no other mount namespace, and one call unmounts all.
        rustix::mount::mount("tmpfs", &layers.0, "tmpfs", MountFlags::empty(), c"mode=700")
            .and_then(|()| mount_change(&layers.0, MountPropagationFlags::PRIVATE))
            .with_context(|| format!("mount {:?}", layers.0))?;
        let mount = |(index, layer): (usize, &str)| {
            // `::` comes before a layer that has only data.
            if layer.is_empty() {
                return Ok(String::new());
            }
            let target = layers.0.join(index.to_string());
            files::private_dir(&target)?;
            bind(Path::new(layer), &target, namespace, libc::MOUNT_ATTR_RDONLY)?;
            Ok(index.to_string())
        };
        let names = lowerdir.trim_start_matches("lowerdir=").split(':').enumerate().map(mount);
        *lowerdir = format!("lowerdir={}", names.collect::<Result<Vec<_>>>()?.join(":"));
        Ok(layers)
    }

    pub fn dir(&self) -> &Path {
        &self.0
    }
}

impl Drop for IdmappedLayers {
    fn drop(&mut self) {
        let _ = rustix::mount::unmount(&self.0, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW);
    }
}

/// Makes a recursive, private and idmapped bind mount, which also has the attributes `set`.
pub fn bind(source: &Path, target: &Path, namespace: &File, set: u64) -> Result<()> {
    let bind = || {
        let flags = OpenTreeFlags::OPEN_TREE_CLONE
            | OpenTreeFlags::OPEN_TREE_CLOEXEC
            | OpenTreeFlags::AT_RECURSIVE;
        let tree = open_tree(CWD, source, flags)?;
        let propagation = MountPropagationFlags::PRIVATE.bits().into();
        set_mount_attr(tree.as_fd(), MountAttr { set, propagation, ..MountAttr::default() }, true)?;
        set_idmap(tree.as_fd(), namespace, true)?;
        anyhow::Ok(move_mount(&tree, "", CWD, target, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
    };
    bind().with_context(|| format!("make an idmapped mount of {source:?}"))
}
