//! The OCI `poststop` stage, which releases a container's CPUs.

use anyhow::Result;
use berth_cgroups::Layout;
use berth_config::settings::Settings;
use berth_ledger::Ledger;

use crate::stage::{self, State};

/// A claim is stale once its processes have exited, and reading the ledger removes it. That leaves
/// a claim of `precreate` whose container the runtime never created.
pub fn run(settings: &Settings, state: &State) -> Result<()> {
    if stage::is_rootless() {
        return Ok(());
    }
    let layout = Layout::detect()?;
    let mut ledger = Ledger::lock(&settings.state_dir, &layout)?;
    for claim in ledger.live_claims()? {
        let cgroup = claim.cgroup_in(&layout);
        if claim.terms.lease.is_some() && claim.id == state.id && !cgroup.is_populated()? {
            ledger.release(&claim.cgroup, &claim.bundle)?;
        }
    }
    Ok(())
}
