//! Taking a container off the host. Every step is harmless when repeated, and when the step that
//! it undoes was never reached.

use anyhow::{Context, Result};
use berth_hooks::Node;
use berth_hooks::cgroup::Layout;

use super::snapshot;
use crate::bundle::{Bundle, Record};
use crate::fault::describe;
use crate::{cgroup, engine};

/// Empties the cgroup and gives its CPUs back. The cgroup stays, for its final statistics.
pub fn release(bundle: &Bundle) -> Result<()> {
    bundle.read_record()?.map_or(Ok(()), |record| vacate(bundle, &record, false).map(drop))
}

/// Removes everything, carrying on past a failure. The record goes last, and only after success.
pub fn delete(bundle: &Bundle) -> Result<()> {
    let Some(record) = bundle.read_record()? else { return Ok(()) };
    let vacated = vacate(bundle, &record, true);
    if let Ok(had_cgroup) = vacated {
        let finished = engine::Subject::load(bundle.clone())
            .and_then(|subject| engine::of(&record).deleted(&subject, had_cgroup));
        if let Err(error) = finished {
            log::warn!("{}: {error:#}", record.id);
        }
    }
    let unmounted = if record.mounts_rootfs { snapshot::unmount(&bundle.rootfs()) } else { Ok(()) };
    match (vacated.map(drop), unmounted) {
        (Ok(()), Ok(())) => bundle.remove_record(),
        (Err(first), Err(second)) => Err(second).context(format!("{first:#}; also")),
        (Err(error), Ok(())) | (Ok(()), Err(error)) => Err(error),
    }
}

/// Returns whether the cgroup was still this container's.
fn vacate(bundle: &Bundle, record: &Record, remove: bool) -> Result<bool> {
    let layout = Layout::detect()?;
    let cgroup = record.cgroup_in(&layout);
    let mut node = Node::lock(&record.state_dir, &layout)?;
    let is_ours = !node.is_reassigned(&cgroup, bundle.dir())?;
    if is_ours && cgroup.is_populated()? {
        // Dying can take long, and nobody else should wait for that. A full state disk must not
        // prevent it.
        node.hold(&record.cgroup, bundle.dir())
            .unwrap_or_else(|error| log::warn!("{}", describe(&error.into())));
        drop(node);
        cgroup::empty(&cgroup)?;
        node = Node::lock(&record.state_dir, &layout)?;
    }
    let mut done = node.leave(&record.cgroup, bundle.dir());
    if remove {
        done = done.and(node.discharge_shim(bundle.dir()));
    }
    if is_ours && remove {
        done = done.and(cgroup.remove());
    }
    Ok(done.map(|()| is_ours)?)
}
