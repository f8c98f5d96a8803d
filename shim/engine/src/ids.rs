//! A container's users and groups as the host sees them.

use anyhow::Context;
use oci_spec::runtime::{Linux, LinuxIdMapping, LinuxNamespaceType, Process, Spec};
use rustix::fs::{Gid, Uid, fchown};

use crate::error::Error;
use crate::interface::StdioFds;

/// Gives a process's pipes to its user, who could not otherwise open `/dev/stdout`. `io_owner` is
/// the runtime options `IoUid` and `IoGid`; the uid counts where the spec has no mappings.
pub fn chown_pipes(
    pipes: &StdioFds,
    spec: &Spec,
    process: &Process,
    io_owner: (u32, u32),
) -> Result<(), Error> {
    let mut namespaces = spec.linux().iter().flat_map(Linux::namespaces).flatten();
    let is_unmapped = namespaces.any(|namespace| namespace.typ() == LinuxNamespaceType::User)
        && spec.linux().as_ref().is_some_and(|linux| linux.uid_mappings().is_none());
    let uid = if is_unmapped { io_owner.0 } else { host_uid(spec, process) };
    let (owner, group) = (Uid::from_raw_unchecked(uid), Gid::from_raw_unchecked(io_owner.1));
    let mut pipes = pipes.iter().flatten().filter(|_| !owner.is_root() || !group.is_root());
    Ok(pipes.try_for_each(|pipe| fchown(pipe, Some(owner), Some(group))).context("chown a pipe")?)
}

/// Who a process is on the host.
pub fn host_uid(spec: &Spec, process: &Process) -> u32 {
    let uid = process.user().uid();
    spec.linux().as_ref().and_then(|linux| host_id(linux.uid_mappings(), uid)).unwrap_or(uid)
}

/// The host's id for `id` in the container.
pub fn host_id(map: &Option<Vec<LinuxIdMapping>>, id: u32) -> Option<u32> {
    map.iter().flatten().find_map(|range| {
        let offset =
            id.checked_sub(range.container_id()).filter(|&offset| offset < range.size())?;
        range.host_id().checked_add(offset)
    })
}
