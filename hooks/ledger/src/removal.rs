//! Killing what is in a container's cgroup, and removing that, without touching another container's.
//!
//! A cgroup can be claimed again as soon as it is empty, before its last container is deleted.

use std::path::Path;

use berth_cgroups::Cgroup;
use berth_config::CgroupPath;
use berth_placement::{Class, Placement};

use crate::claim::Claim;
use crate::error::Error;
use crate::host::Host;
use crate::ledger::Ledger;
use crate::plan::ContainerRef;
use crate::process_id::ProcessId;
use crate::store::{Folder, Store};

impl Ledger<'_> {
    /// Whether `cgroup`, or one below it, has been claimed by a container with another bundle.
    pub fn is_reassigned(&self, cgroup: &CgroupPath, bundle: &Path) -> Result<bool, Error> {
        is_reassigned(&self.claims.store, self.claims.host, cgroup, bundle)
    }

    /// [`is_reassigned`](Self::is_reassigned), for when the lock cannot be had. A cgroup is not
    /// claimed again while it has processes, so the answer holds for as long as it has any.
    pub fn is_reassigned_unlocked(
        state_dir: &Path,
        cgroup: &Cgroup,
        bundle: &Path,
    ) -> Result<bool, Error> {
        is_reassigned(&Store::unlocked(state_dir), cgroup.layout(), cgroup.path(), bundle)
    }

    /// Makes the calling process a claim's creator, so that the claim lasts, and no other container
    /// gets its cgroup, for as long as this process lives.
    pub fn keep_alive(&mut self, cgroup: &CgroupPath, bundle: &Path) -> Result<(), Error> {
        if let Ok(claim) = self.claim(cgroup, bundle) {
            self.write_record(&Claim { creator: ProcessId::current()?, ..claim })?;
        }
        Ok(())
    }

    /// Removes the cgroup of a container whose claim has been released, unless it is reassigned.
    /// Returns whether it is still no other container's.
    pub fn remove_cgroup(
        &mut self,
        container: ContainerRef<'_>,
        cgroup: &Cgroup,
    ) -> Result<bool, Error> {
        let ContainerRef { namespace, id, bundle, .. } = container;
        if self.is_reassigned(cgroup.path(), bundle)? {
            return Ok(false);
        } else if !cgroup.is_slow_to_remove() {
            return Ok(cgroup.remove().map(|()| true)?);
        }
        // While the lock is not held, a claim keeps other containers out of the cgroup. On a full
        // disk none can be written, neither this one nor theirs.
        let claim = Claim::new(
            namespace.to_owned(),
            id.to_owned(),
            bundle.to_owned(),
            cgroup.path().clone(),
            cgroup.driver(),
            Placement { class: Class::Shared, cpus: self.claims.host.online_cpus()? },
            ProcessId::current()?,
        );
        let _ = self.write_record(&claim);
        let removed = self.unlocked(|| cgroup.remove())?;
        self.release(cgroup.path(), bundle).and(removed.map_err(Into::into))?;
        Ok(!self.is_reassigned(cgroup.path(), bundle)?)
    }
}

/// Reads the records rather than the cgroups, of which a container can make any number.
fn is_reassigned(
    store: &Store,
    host: &dyn Host,
    cgroup: &CgroupPath,
    bundle: &Path,
) -> Result<bool, Error> {
    if store.is_claimed_by_another(cgroup, bundle)? {
        return Ok(true);
    } else if !host.has_children(cgroup) {
        return Ok(false);
    }
    let claims = [store.claims(Folder::Reserved)?, store.claims(Folder::Pooled)?];
    let mut below = claims.iter().flatten().flatten().filter(|it| it.cgroup.is_within(cgroup));
    Ok(below.any(|claim| claim.bundle != bundle && host.exists(&claim.cgroup)))
}
