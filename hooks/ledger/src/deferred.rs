//! Writing the cpusets that effects have put off, without the ledger's lock.
//!
//! Their cgroups are listed in a file, under the ledger's lock, from when a write is put off until
//! it has been acknowledged and its value is still the right one. One process at a time writes them,
//! under a second lock, and computes the values after it has taken that. A reservation waits until it
//! has written every listed cgroup itself. So no earlier write can follow that one, and bring a
//! neighbour back.

use std::collections::BTreeSet;
use std::fs::File;
use std::time::{Duration, Instant};

use berth_cgroups::{Error as CgroupError, Systemd, SystemdError};
use berth_config::{CgroupPath, CpuSet};
use berth_sys::files::{self, unless_gone};
use berth_sys::{describe, lock};

use crate::claim::Claim;
use crate::effects::DeferredCpusets;
use crate::error::{Error, failpoint};
use crate::ledger::Ledger;
use crate::pool::desired_cpus;
use crate::store::{self, Store};

const LIST: &str = "deferred.json";

impl Ledger<'_> {
    /// Writes every deferred cpuset. Fails if another writer, systemd or a walk takes more than
    /// `timeout` over one. With less than [`TIMEOUT`](Self::TIMEOUT), it also stops after that time.
    pub fn write_deferred(&mut self, timeout: Duration) -> Result<(), Error> {
        if self.deferred()?.is_empty() {
            return Ok(());
        }
        let writing = self.lock_writer(timeout)?;
        self.write_listed(&writing, timeout)
    }

    /// Runs `apply`, which may defer cpusets, and writes every one. Another writer takes a cgroup off
    /// the list even if its write is refused, so after a wait for one, `apply` runs again.
    pub(crate) fn write_deferred_after(
        &mut self,
        apply: impl Fn(&mut Self) -> Result<(), Error>,
    ) -> Result<(), Error> {
        apply(self)?;
        if self.deferred()?.is_empty() {
            return Ok(());
        }
        let writing = match lock::try_acquire(&self.claims.store.writer_lock())? {
            Some(writing) => writing,
            None => self.lock_writer(Self::TIMEOUT).and_then(|it| apply(self).map(|()| it))?,
        };
        self.write_listed(&writing, Self::TIMEOUT)
    }

    /// Whether any cpuset is still to be written, by this process or by another.
    pub fn has_deferred_cpusets(&self) -> bool {
        !self.deferred().is_ok_and(|listed| listed.is_empty())
    }

    /// Whether a cpuset is still to be written, or a move to be finished.
    pub fn has_unfinished_work(&self) -> bool {
        self.has_deferred_cpusets() || self.has_moves()
    }

    pub(crate) fn is_deferred(&self, claim: &Claim) -> Result<bool, Error> {
        Ok(self.deferred()?.contains(&claim.cgroup))
    }

    /// Whether this process has put off any cpuset since it took the lock.
    pub fn has_deferred_any(&self) -> bool {
        self.has_deferred
    }

    /// Writes the cpuset of `claim`, if that is deferred.
    pub(crate) fn write_deferred_of(&mut self, claim: &Claim) -> Result<(), Error> {
        if !self.is_deferred(claim)? {
            return Ok(());
        }
        let writing = self.lock_writer(Self::TIMEOUT)?;
        // The last writer may have taken it off the list, and nothing unlisted may be written.
        self.list_deferred(Some(claim.cgroup.clone()))?;
        self.write_cpusets(&writing, vec![claim.clone()], Self::TIMEOUT, |_| Some(claim.clone()))
    }

    /// For a release, which does not fail for a neighbour that has yet to regain CPUs.
    pub(crate) fn write_deferred_or_warn(&mut self) -> Result<(), Error> {
        if self.has_deferred {
            self.write_deferred(Self::BRIEF_TIMEOUT).unwrap_or_else(warn);
        }
        self.relock()
    }

    /// Writes the deferred cpusets unless another process is doing so.
    pub(crate) fn adopt_deferred(&mut self) -> Result<(), Error> {
        if self.has_deferred {
            return self.write_deferred_or_warn();
        } else if !self.deferred()?.is_empty()
            && let Some(writing) = lock::try_acquire(&self.claims.store.writer_lock())?
        {
            self.write_listed(&writing, Self::BRIEF_TIMEOUT).unwrap_or_else(warn);
        }
        self.relock()
    }

    /// Lists the cgroups that effects have put off, and `more`. This must come before the record
    /// that calls for them is removed.
    pub(crate) fn list_deferred(&mut self, more: Option<CgroupPath>) -> Result<(), Error> {
        let mut new = self.effects.deferred.take();
        new.extend(more);
        if !new.is_empty() {
            self.has_deferred = true;
            new.append(&mut self.deferred()?);
            self.save_deferred(new);
        }
        Ok(())
    }

    fn deferred(&self) -> Result<BTreeSet<CgroupPath>, Error> {
        let path = self.claims.store.file(LIST);
        let mut listed = match unless_gone(files::read(&path)).map(|text| text.map(parse)) {
            Ok(None) => BTreeSet::new(),
            Ok(Some(Some(listed))) => listed,
            Ok(Some(None)) | Err(_) => {
                log::warn!("{path:?} is unreadable, so every cpuset is written again");
                self.claims.all()?.into_iter().map(|claim| claim.cgroup).collect()
            }
        };
        listed.extend(self.unsaved.iter().cloned());
        Ok(listed)
    }

    /// On a full disk the list is kept in memory. No reservation can be recorded then either.
    fn save_deferred(&mut self, listed: BTreeSet<CgroupPath>) {
        self.unsaved = match save(&self.claims.store, &listed) {
            Ok(()) => BTreeSet::new(),
            Err(error) => {
                log::warn!("{}", describe(&error));
                listed
            }
        };
    }

    fn lock_writer(&mut self, timeout: Duration) -> Result<File, Error> {
        let path = self.claims.store.writer_lock();
        match lock::try_acquire(&path)? {
            Some(lock) => Ok(lock),
            None => Ok(self.unlocked(|| lock::acquire(&path, timeout))??),
        }
    }

    /// `writing` is the writer's lock.
    fn write_listed(&mut self, writing: &File, timeout: Duration) -> Result<(), Error> {
        let mut listed = self.deferred()?;
        let mut claims = self.claims.all()?;
        claims.retain(|claim| listed.contains(&claim.cgroup));
        if claims.len() < listed.len() {
            listed.retain(|cgroup| claims.iter().any(|claim| claim.cgroup == *cgroup));
            self.save_deferred(listed);
        }
        // An owner gains its CPUs only after the neighbours have left them.
        claims.sort_by_key(Claim::is_reserved);
        let store = Store::unlocked(self.claims.store.state_dir());
        self.write_cpusets(writing, claims, timeout, |cgroup| store.claim(cgroup).ok()??.ok())
    }

    /// Writes the cpusets of `claims`, and takes those off the list that still have the right value
    /// afterwards. `current` returns the claim that a cgroup has by then.
    fn write_cpusets(
        &mut self,
        writing: &File,
        claims: Vec<Claim>,
        timeout: Duration,
        current: impl Fn(&CgroupPath) -> Option<Claim>,
    ) -> Result<(), Error> {
        let with_cpus = |claim| desired_cpus(&self.claims, &claim).map(|cpus| (claim, cpus));
        let writes = claims.into_iter().map(with_cpus).collect::<Result<Vec<_>, _>>()?;
        let writer = self.effects.deferred.clone();
        let (finished, result) =
            self.unlocked(|| write_all(&*writer, writing, &writes, timeout))?;
        let mut listed = self.deferred()?;
        for (Claim { cgroup, .. }, written) in &writes[..finished] {
            let desired = current(cgroup).map(|claim| desired_cpus(&self.claims, &claim));
            if desired.transpose()?.is_none_or(|desired| desired == *written) {
                listed.remove(cgroup);
            }
        }
        self.save_deferred(listed);
        result
    }
}

/// Returns how many writes have ended, and the first failure. A write that has been refused has
/// ended, and leaves the cgroup's file with its old value. One that has timed out may still run.
fn write_all(
    writer: &dyn DeferredCpusets,
    writing: &File,
    writes: &[(Claim, CpuSet)],
    timeout: Duration,
) -> (usize, Result<(), Error>) {
    let (mut systemd, mut result) = (Systemd::default(), Ok(()));
    let deadline = (timeout < Ledger::TIMEOUT).then(|| Instant::now() + timeout);
    for (at, (claim, cpus)) in writes.iter().enumerate() {
        if (claim.is_reserved() && result.is_err())
            || deadline.is_some_and(|it| Instant::now() > it)
        {
            return (at, result);
        }
        lock::renew(writing);
        let written = failpoint("ledger.write_deferred")
            .and_then(|()| writer.write(claim, cpus, &mut systemd, timeout));
        match written {
            Err(error) if error.is_unavailable() => return (at, Err(error)),
            // systemd has no socket while it executes itself again.
            Err(error @ Error::Cgroup(CgroupError::Systemd(SystemdError::Connect(_)))) => {
                return (at, Err(error));
            }
            written => result = result.and(written),
        }
    }
    (writes.len(), result)
}

fn parse(text: String) -> Option<BTreeSet<CgroupPath>> {
    serde_json::from_str(&text).ok()
}

fn save(store: &Store, listed: &BTreeSet<CgroupPath>) -> Result<(), Error> {
    match listed.is_empty() {
        true => files::remove_replaced(&store.file(LIST))?,
        false => store::write_file(&store.file(LIST), listed)?,
    }
    #[cfg(test)]
    crate::crash::point();
    Ok(())
}

fn warn(error: Error) {
    log::warn!("some containers have yet to regain CPUs: {}", describe(&error));
}
