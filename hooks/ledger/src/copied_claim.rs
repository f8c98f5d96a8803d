//! A copy of a claim in an extended attribute of its cgroup, from which a lost ledger is rebuilt.

use std::fmt;
use std::path::{Path, PathBuf};

use berth_cgroups::{Cgroup, Layout};
use berth_sys::files::FileError;
use serde::{Deserialize, Serialize};

use crate::claim::Claim;

/// Only a process with `CAP_SYS_ADMIN` on the host can read or write a `trusted` attribute.
const ATTRIBUTE: &str = "trusted.berth.claim";

#[derive(Serialize, Deserialize)]
pub struct CopiedClaim {
    /// Says which ledger the claim belongs to.
    pub state_dir: PathBuf,
    pub claim: Claim,
}

impl CopiedClaim {
    pub fn write(&self, layout: &Layout) -> Result<(), FileError> {
        let json = serde_json::to_vec(self).unwrap_or_default();
        self.claim.cgroup_in(layout).set_attribute(ATTRIBUTE, &json)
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
