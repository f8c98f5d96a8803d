//! The sources of bind mounts, and what the worker does with them because init may not. See runc's
//! `goCreateMountSources`.

use std::fs::File;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use oci_spec::runtime::{Linux, LinuxNamespaceType, Mount};
use rustix::io::Errno;

use super::mount;
use super::options::{Idmap, MountOptions};
use crate::container::Container;
use crate::idmap::{IdMap, set_idmap};

/// What init asks of the worker. A mount is given by its index in the spec.
pub trait Worker {
    /// Opens a source to which the root of a user namespace is denied access.
    fn open_source(&self, index: usize) -> Result<OwnedFd>;

    /// Idmaps a detached mount. Init has cloned that in its own mount namespace, so the flags and
    /// the mounts below that are locked there stay locked (mount_namespaces(7)).
    fn idmap(&self, index: usize, mount: BorrowedFd<'_>) -> Result<()>;
}

pub fn mounts(container: &Container) -> &[Mount] {
    container.spec.mounts().as_deref().unwrap_or_default()
}

/// The source of a bind mount, which may be relative to the bundle.
pub fn source(container: &Container, mount: &Mount) -> PathBuf {
    container.bundle.dir().join(mount.source().as_deref().unwrap_or(Path::new("")))
}

/// The worker's side of [`Worker::open_source`]. Init is process `pid`.
pub fn open_mount_source(container: &Container, pid: u32, index: usize) -> Result<OwnedFd, Errno> {
    let mount = mounts(container).get(index).ok_or(Errno::INVAL)?;
    mount::open_source_in_namespace_of(pid, &source(container, mount))
}

/// The worker's side of [`Worker::idmap`]. Init is process `pid`.
pub fn idmap_mount(
    container: &Container,
    linux: &Linux,
    pid: u32,
    index: usize,
    detached: BorrowedFd<'_>,
) -> Result<()> {
    let mount = mounts(container).get(index).context("there is no such mount")?;
    let idmap = || {
        let namespace = match own_mappings(mount, linux)? {
            Some(mappings) => mappings.user_namespace()?,
            None => File::open(format!("/proc/{pid}/ns/user"))?,
        };
        set_idmap(detached, &namespace, MountOptions::parse(mount)?.idmap == Some(Idmap::Recursive))
    };
    idmap().with_context(|| describe(mount))
}

/// The mappings of an idmapped mount, or `None` if they are those of the container's user namespace.
pub fn own_mappings(mount: &Mount, linux: &Linux) -> Result<Option<IdMap>> {
    let in_userns =
        linux.namespaces().iter().flatten().any(|it| it.typ() == LinuxNamespaceType::User);
    if in_userns && mount.uid_mappings().is_none() && mount.gid_mappings().is_none() {
        return Ok(None);
    }
    let own = IdMap::new(mount.uid_mappings(), mount.gid_mappings());
    ensure!(own.is_complete(), "an idmapped mount needs both uidMappings and gidMappings");
    let is_containers = in_userns && own == IdMap::new(linux.uid_mappings(), linux.gid_mappings());
    Ok((!is_containers).then_some(own))
}

/// The context of an error.
pub fn describe(mount: &Mount) -> String {
    let source = mount.source().as_deref().unwrap_or(Path::new(""));
    format!("mount {source:?} on {:?}", mount.destination())
}
