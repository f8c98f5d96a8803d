//! A copy of each claim in an extended attribute of its cgroup, from which a lost ledger is rebuilt.

use std::fmt;
use std::path::{Path, PathBuf};

use berth_cgroups::{Cgroup, Layout};
use berth_sys::describe;
use serde::{Deserialize, Serialize};

use super::interface::{Effect, Released};
use crate::claim::Claim;
use crate::claims::Claims;
use crate::error::Error;

/// Only a process with `CAP_SYS_ADMIN` on the host can read or write a `trusted` attribute.
const ATTRIBUTE: &str = "trusted.berth.claim";

pub struct ClaimCopy<'a>(pub &'a Layout);

#[derive(Serialize, Deserialize)]
pub struct CopiedClaim {
    /// Says which ledger the claim belongs to.
    state_dir: PathBuf,
    pub claim: Claim,
}

impl Effect for ClaimCopy<'_> {
    type Change = CopiedClaim;

    fn desired(&self, claims: &Claims<'_>, claim: &Claim) -> Result<Vec<CopiedClaim>, Error> {
        let state_dir = claims.store.state_dir().to_owned();
        Ok(vec![CopiedClaim { state_dir, claim: claim.clone() }])
    }

    /// The copy goes with the cgroup, and until then is of a claim that is not live.
    fn restored(&self, _: &Claims<'_>, _: &[Released]) -> Result<Vec<CopiedClaim>, Error> {
        Ok(Vec::new())
    }

    /// A container runs as well without a copy. Its cgroup may not exist yet, or berth may be in a
    /// user namespace.
    fn apply(&self, change: &CopiedClaim) -> Result<(), Error> {
        let json = serde_json::to_vec(change).unwrap_or_default();
        let stored = change.claim.cgroup_in(self.0).set_attribute(ATTRIBUTE, &json);
        stored.unwrap_or_else(|error| log::debug!("{change}: {}", describe(&error)));
        Ok(())
    }
}

/// The claim of the ledger under `state_dir` that has been copied to `cgroup`.
pub fn read(cgroup: &Cgroup, state_dir: &Path) -> Option<Claim> {
    let copy: CopiedClaim = serde_json::from_slice(&cgroup.attribute(ATTRIBUTE)?).ok()?;
    // A berth that runs inside a container has other paths for the same cgroups.
    let is_ours = copy.state_dir == state_dir && copy.claim.cgroup == *cgroup.path();
    is_ours.then_some(copy.claim)
}

impl fmt::Display for CopiedClaim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "copy the claim of {} to its cgroup", self.claim.name())
    }
}
