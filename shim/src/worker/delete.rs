//! Removing a container from the host. Every step is harmless when repeated, and when the step that
//! it undoes was never reached.

use anyhow::{Context, Result};
use berth_cgroups::Layout;
use berth_engine::{Bundle, Container, Record, snapshot};
use berth_ledger::Ledger;
use berth_sys::describe;

/// What becomes of a container's cgroup once it is empty.
#[derive(Clone, Copy, PartialEq, Eq)]
enum EmptyCgroup {
    Keep,
    Remove,
}

/// Empties the cgroup and releases its CPUs. The cgroup stays, for its final statistics.
pub fn release(bundle: &Bundle) -> Result<()> {
    let Some(record) = bundle.read_record()? else { return Ok(()) };
    kill_and_release(bundle, &record, EmptyCgroup::Keep).map(drop)
}

/// Removes everything, and carries on after a failure. The record goes last, and only after success.
pub fn delete(bundle: &Bundle) -> Result<()> {
    let Some(record) = bundle.read_record()? else { return Ok(()) };
    let released = kill_and_release(bundle, &record, EmptyCgroup::Remove);
    if let Ok(had_cgroup) = released {
        let deleted = Container::load(bundle.clone())
            .and_then(|container| berth_engine::of(&record).delete(&container, had_cgroup));
        deleted.unwrap_or_else(|error| log::warn!("{}: {}", record.id, describe(&error)));
    }
    let unmounted = if record.mounts_rootfs { snapshot::unmount(&bundle.rootfs()) } else { Ok(()) };
    match (released, unmounted) {
        (Ok(_), Ok(())) => Ok(bundle.remove_record()?),
        (Err(first), Err(second)) => Err(second).context(format!("{first:#}; also")),
        (Err(error), Ok(())) => Err(error),
        (Ok(_), Err(error)) => Err(error.into()),
    }
}

/// Returns whether the cgroup was still this container's.
fn kill_and_release(bundle: &Bundle, record: &Record, afterwards: EmptyCgroup) -> Result<bool> {
    let layout = Layout::detect()?;
    let cgroup = record.cgroup_in(&layout);
    let mut ledger = Ledger::lock(&record.state_dir, &layout)?;
    let is_ours = !ledger.is_reassigned(cgroup.path(), bundle.dir())?;
    if is_ours && cgroup.is_populated()? {
        // The processes can take long to die, so the lock is not held meanwhile. They are killed
        // even if the claim cannot be written, as on a full disk.
        let kept = ledger.keep_alive(cgroup.path(), bundle.dir());
        kept.unwrap_or_else(|error| log::warn!("{}", describe(&error)));
        drop(ledger);
        cgroup.kill_and_wait()?;
        ledger = Ledger::lock(&record.state_dir, &layout)?;
    }
    let mut result = ledger.release(cgroup.path(), bundle.dir());
    if afterwards == EmptyCgroup::Remove {
        result = result.and(ledger.unregister_shim(bundle.dir()));
        if is_ours {
            result = result.and(cgroup.remove().map_err(Into::into));
        }
    }
    Ok(result.map(|()| is_ours)?)
}
