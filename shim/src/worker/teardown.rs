//! Taking a container off the host. Every step is harmless when repeated, and when the step that
//! it undoes was never reached.

use std::io::ErrorKind;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use berth_hooks::Node;
use berth_hooks::cgroup::Layout;

use super::{jobs, snapshot};
use crate::bundle::{Bundle, Record};
use crate::{cgroup, engine};

/// The kernel can hold a cgroup for a moment after its last process has left the list.
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(2);

/// Empties the cgroup and gives its CPUs back. The cgroup stays, for its final statistics.
pub fn release(bundle: &Bundle) -> Result<()> {
    bundle.read_record()?.map_or(Ok(()), |record| vacate(bundle, &record, false))
}

/// Removes everything, carrying on past a failure. The record goes last, and only after success.
pub fn delete(bundle: &Bundle) -> Result<()> {
    let Some(record) = bundle.read_record()? else { return Ok(()) };
    let deadline = Instant::now() + REMOVAL_TIMEOUT;
    let vacated = loop {
        match vacate(bundle, &record, true) {
            Err(error) if is_busy(&error) && Instant::now() < deadline => {
                std::thread::sleep(Duration::from_millis(1));
            }
            result => break result,
        }
    };
    if vacated.is_ok() {
        let finished =
            jobs::subject(bundle.clone()).and_then(|subject| engine::of(&record).deleted(&subject));
        if let Err(error) = finished {
            log::warn!("{}: {error:#}", record.id);
        }
    }
    let unmounted = if record.mounts_rootfs { snapshot::unmount(&bundle.rootfs()) } else { Ok(()) };
    match (vacated, unmounted) {
        (Ok(()), Ok(())) => bundle.remove_record(),
        (Err(first), Err(second)) => Err(second).context(format!("{first:#}; also")),
        (Err(error), Ok(())) | (Ok(()), Err(error)) => Err(error),
    }
}

fn vacate(bundle: &Bundle, record: &Record, remove: bool) -> Result<()> {
    let layout = Layout::detect()?;
    let cgroup = layout.cgroup(record.cgroup.clone());
    let lock = || -> Result<Option<Node<'_>>> {
        let node = Node::lock(&record.state_dir, &layout)?;
        // Once empty, the cgroup may have been taken by a new container with the same path.
        Ok((!node.is_reassigned(&record.cgroup, bundle.dir())?).then_some(node))
    };
    let Some(mut node) = lock()? else { return Ok(()) };
    if !cgroup.processes()?.is_empty() {
        // Dying can take long, and nobody else should wait for that.
        drop(node);
        cgroup::empty(&cgroup)?;
        let Some(relocked) = lock()? else { return Ok(()) };
        node = relocked;
    }
    node.leave(&record.cgroup)?;
    if remove {
        cgroup.remove()?;
    }
    Ok(())
}

fn is_busy(error: &anyhow::Error) -> bool {
    let file_error = error.downcast_ref::<berth_hooks::files::FileError>();
    file_error.is_some_and(|error| error.kind() == ErrorKind::ResourceBusy)
}
