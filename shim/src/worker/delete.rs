//! Removing a container from the host. Every step is harmless when repeated, and when the step that
//! it undoes was never reached.

use std::time::Duration;

use anyhow::{Context, Result};
use berth_cgroups::{Cgroup, Layout};
use berth_engine::{Bundle, Record, snapshot};
use berth_ledger::{ContainerRef, Ledger};
use berth_sys::describe;
use berth_sys::failpoint::reach as failpoint;

use super::recover;

/// Empties the cgroup and releases its CPUs. The cgroup stays, for its final statistics. An exit
/// waits for this, so what cannot be done soon is left to [`recover`].
pub fn release(bundle: &Bundle) -> Result<()> {
    let Some(record) = bundle.read_record()? else { return Ok(()) };
    let cgroup = record.cgroup_in(&Layout::detect()?);
    failpoint("release.kill")?;
    let ledger = kill(bundle, &record, &cgroup)?;
    with_ledger(ledger, &record, &cgroup, Ledger::BRIEF_TIMEOUT, |ledger| {
        failpoint("release.claim")?;
        Ok(ledger.release(cgroup.path(), bundle.dir())?)
    })
}

/// Removes everything, and carries on after a failure. The record goes last, and only after success.
pub fn delete(bundle: &Bundle) -> Result<()> {
    let Some(record) = bundle.read_record()? else { return Ok(()) };
    let removed = remove_cgroup(bundle, &record);
    if let Ok(had_cgroup) = removed {
        failpoint("delete.engine")?;
        let deleted = berth_engine::of(&record).delete(bundle, &record, had_cgroup);
        deleted.unwrap_or_else(|error| log::warn!("{}: {}", record.id, describe(&error)));
    }
    failpoint("delete.unmount")?;
    let unmounted = if record.mounts_rootfs { snapshot::unmount(&bundle.rootfs()) } else { Ok(()) };
    failpoint("delete.remove_record")?;
    match (removed, unmounted) {
        (Ok(_), Ok(())) => Ok(bundle.remove_record()?),
        (Err(first), Err(second)) => Err(first).context(format!("{}; also", describe(&second))),
        (Err(error), Ok(())) => Err(error),
        (Ok(_), Err(error)) => Err(error.into()),
    }
}

/// Removes the cgroup, its processes and its claim. Returns whether it was still this container's.
fn remove_cgroup(bundle: &Bundle, record: &Record) -> Result<bool> {
    let cgroup = record.cgroup_in(&Layout::detect()?);
    if record.is_waiting {
        // Taking the lock takes the create off the list of waiters.
        Ledger::lock(&record.state_dir, cgroup.layout())?.unregister_shim(bundle.dir())?;
        return Ok(false);
    }
    failpoint("delete.kill")?;
    let ledger = kill(bundle, record, &cgroup)?;
    with_ledger(ledger, record, &cgroup, Ledger::TIMEOUT, |ledger| {
        failpoint("delete.claim")?;
        let released = ledger.release(cgroup.path(), bundle.dir());
        if released.as_ref().is_err_and(berth_ledger::Error::is_unavailable) {
            return Ok(released.map(|()| false)?);
        }
        let released = released.and(ledger.unregister_shim(bundle.dir()));
        failpoint("delete.remove_cgroup")?;
        let container = ContainerRef::new(&record.namespace, &record.id, bundle.dir());
        Ok(released.and(ledger.remove_cgroup(container, &cgroup))?)
    })
}

/// Kills the processes in the cgroup, whether or not the ledger's lock can be had. Returns the ledger
/// if that is still locked.
fn kill<'a>(bundle: &Bundle, record: &Record, cgroup: &'a Cgroup) -> Result<Option<Ledger<'a>>> {
    let state_dir = &record.state_dir;
    let mut ledger = Ledger::lock_within(state_dir, cgroup.layout(), Ledger::BRIEF_TIMEOUT).ok();
    // Without the lock, this must be read first.
    let is_populated = cgroup.is_populated()?;
    let is_ours = !match &ledger {
        Some(ledger) => ledger.is_reassigned(cgroup.path(), bundle.dir())?,
        None => Ledger::is_reassigned_unlocked(state_dir, cgroup, bundle.dir())?,
    };
    if is_ours && is_populated {
        // The processes can take long to die, so the lock is not held meanwhile. They are killed
        // even if the claim cannot be written, as on a full disk.
        let kept = ledger.take().map(|mut it| it.keep_alive(cgroup.path(), bundle.dir()));
        if let Some(Err(error)) = kept {
            log::warn!("{}", describe(&error));
        }
        // If it is not kept alive, the cgroup can be claimed again as soon as it is empty.
        let is_reassigned = || Ledger::is_reassigned_unlocked(state_dir, cgroup, bundle.dir());
        cgroup.kill_and_wait(|| !is_reassigned().unwrap_or(false))?;
    }
    Ok(ledger)
}

/// Runs `change` on `locked`, or else on the ledger after waiting `timeout` for it. Starts
/// [`recover`] if that leaves CPUs to be returned.
fn with_ledger<'a, T>(
    locked: Option<Ledger<'a>>,
    record: &Record,
    cgroup: &'a Cgroup,
    timeout: Duration,
    change: impl FnOnce(&mut Ledger<'a>) -> Result<T>,
) -> Result<T> {
    let lock = || Ledger::lock_within(&record.state_dir, cgroup.layout(), timeout);
    let mut ledger = locked.map_or_else(lock, Ok).inspect_err(|error| {
        if error.is_unavailable() && record.reserved.is_some() {
            recover::start(&record.state_dir);
        }
    })?;
    let changed = change(&mut ledger);
    if (record.reserved.is_some() || ledger.has_deferred_any()) && ledger.has_deferred_cpusets() {
        drop(ledger);
        recover::start(&record.state_dir);
    }
    changed
}
