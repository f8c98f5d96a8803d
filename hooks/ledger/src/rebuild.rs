//! Writing the records that a ledger has lost.
//!
//! A ledger that has been removed looks like one that has never been used. So the first holder of
//! the lock searches the host for containers, and then marks the ledger as complete.

use std::time::Duration;

use berth_sys::{describe, lock};

use crate::discovery::Found;
use crate::error::Error;
use crate::holds::Hold;
use crate::host::Host;
use crate::shims;
use crate::store::Store;

/// Rebuilds the ledger unless it is complete. Returns whether any record was missing.
pub fn if_lost(store: &mut Store, host: &dyn Host, timeout: Duration) -> Result<bool, Error> {
    if store.is_complete() {
        return Ok(false);
    }
    // The search walks containers' cgroups, so it has a lock of its own, under which it runs once.
    store.unlock();
    let _searching = lock::acquire(&store.search_lock(), timeout)?;
    let found = if store.is_complete() { None } else { Some(host.discover(store.state_dir())?) };
    store.relock(timeout)?;
    let Some(found) = found else { return Ok(false) };
    // A restored record creates its folder, which must not make the ledger look complete.
    store.unmark_complete()?;
    let has_restored = restore(store, host, found)?;
    // Without the mark, as on a full disk, the next holder searches again.
    store.mark_complete().unwrap_or_else(|error| log::warn!("{}", describe(&error)));
    Ok(has_restored)
}

/// Those of `found` that are live and have no record, readable or not.
pub fn unrecorded(store: &Store, host: &dyn Host, found: Vec<Found>) -> Result<Vec<Found>, Error> {
    let mut missing = Vec::new();
    for container in found {
        if store.claim(&container.claim.cgroup)?.is_none() && host.is_alive(&container.claim)? {
            missing.push(container);
        }
    }
    Ok(missing)
}

/// Records those of `found` that are [`unrecorded`], and their shims. Returns whether there were any.
pub fn restore(store: &Store, host: &dyn Host, found: Vec<Found>) -> Result<bool, Error> {
    let missing = unrecorded(store, host, found)?;
    for Found { claim, shim } in &missing {
        log::warn!("the ledger had lost its record of {}, which is restored", claim.name());
        shim.iter().try_for_each(|shim| shims::add(store, &claim.bundle, shim))?;
        Hold::of(claim).iter().try_for_each(|hold| hold.write(store))?;
        claim.execs_claim().iter().try_for_each(|execs| store.write(execs))?;
        store.write(claim)?;
    }
    Ok(!missing.is_empty())
}
