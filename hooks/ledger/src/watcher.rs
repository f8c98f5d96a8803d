//! The detached process that keeps the [host's values](crate::host_values) in line between two
//! changes to the ledger. It exists only while a reservation asks for any, or one is left to restore.
//!
//! It polls, because the kernel announces neither a new interrupt nor a change of affinity. A driver
//! can choose its own CPUs, and an irqbalance that has restarted has forgotten its ban.

use std::path::Path;
use std::time::{Duration, Instant};

use berth_cgroups::Layout;
use berth_config::CpuSet;
use berth_sys::{affinity, lock, process};

use crate::claims::Claims;
use crate::detached;
use crate::error::Error;
use crate::host_values::Update;
use crate::ledger::Ledger;
use crate::store::Store;

/// The shortest and the longest pause. irqbalance makes its first pass 10 s after its start.
const PAUSES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(5)];
/// Within those limits, a pause is this many times as long as the last check.
const PAUSE_FACTOR: u32 = 100;

/// The whole life of that process. Returns at once if another is running.
pub fn watch_host(state_dir: &Path) -> Result<(), Error> {
    let _ = rustix::thread::set_name(c"berth-watch");
    let layout = Layout::detect()?;
    // A reservation can come just before the lock is given up, so the last check is made without it.
    while pending_update(state_dir, &layout)?.is_some() {
        let Some(_only) = lock::try_acquire(&detached::watcher_lock(state_dir))? else { break };
        let mut pause = PAUSES[0];
        loop {
            std::thread::sleep(pause);
            let began = Instant::now();
            if check(state_dir, &layout).is_ok_and(|is_needed| !is_needed) {
                break;
            }
            pause = (began.elapsed() * PAUSE_FACTOR).clamp(PAUSES[0], PAUSES[1]);
        }
    }
    Ok(())
}

/// Takes the ledger's lock only if there is something to write. Returns whether to carry on.
fn check(state_dir: &Path, layout: &Layout) -> Result<bool, Error> {
    let Some(update) = pending_update(state_dir, layout)? else { return Ok(false) };
    if update.is_due()? {
        let ledger = Ledger::lock(state_dir, layout)?;
        Update::of(&ledger.claims)?.map(|update| update.apply()).transpose()?;
        drop(ledger);
        detached::start_needed();
    }
    while process::reap().is_some() {}
    Ok(true)
}

/// Also moves this process off the reserved CPUs.
fn pending_update(state_dir: &Path, layout: &Layout) -> Result<Option<Update>, Error> {
    let (claims, _) = Claims::read(Store::unlocked(state_dir), layout)?;
    let _ = affinity::set(0, &(&CpuSet::every() - &claims.reserved_cpus()));
    Update::of(&claims)
}
