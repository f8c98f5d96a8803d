//! The [copy of each claim](crate::copied_claim) on its cgroup.

use berth_cgroups::Layout;
use berth_sys::describe;

use super::interface::{Effect, Released};
use crate::claim::Claim;
use crate::claims::Claims;
use crate::copied_claim::CopiedClaim;
use crate::error::Error;

pub struct ClaimCopy<'a>(pub &'a Layout);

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
        let stored = change.write(self.0);
        stored.unwrap_or_else(|error| log::debug!("{change}: {}", describe(&error)));
        Ok(())
    }
}
