//! Podman's `precreate` stage, which runs before the runtime and can still change the spec.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use berth_cgroups::Layout;
use berth_config::settings::Settings;
use berth_ledger::{ContainerRef, Lease, Ledger, Plan, ProcessId, RawSpec};
use berth_sys::{describe, start_time};

use crate::stage;

/// Places the container, and passes its spec to `output`. No process can keep the claim alive until
/// the runtime has created one, so the claim has a lease.
pub fn run(
    settings: &Settings,
    mut spec: RawSpec,
    lease: Duration,
    output: impl FnOnce(&RawSpec) -> Result<()>,
) -> Result<()> {
    let has_no_cgroup = spec.is_podmans() && spec.cgroups_path().is_empty();
    if !stage::can_place(&spec, has_no_cgroup.then_some("Podman gives it no cgroup"))? {
        return output(&spec);
    }
    let id = id_of(&spec)?;
    let container = ContainerRef::new(stage::namespace(&spec), &id, Path::new(""));
    let plan = Plan::for_create(settings, container, &spec)?;
    let layout = Layout::detect()?;
    let cgroup = plan.cgroup_in(&layout);

    let mut ledger = Ledger::lock(&settings.state_dir, &layout)?;
    // An earlier attempt to start this container may have got no further than this stage.
    if let Some(earlier) = ledger.find(cgroup.path())?
        && earlier.terms.lease.is_some()
        && !cgroup.is_populated()?
    {
        ledger.release(cgroup.path(), &earlier.bundle)?;
    }
    ledger.check_unused(cgroup.path())?;
    let mut claim = ledger.decide_or_wait(settings, container, &plan, &cgroup)?;
    // The spec's own parent may not be ready for children, as under `podman --cgroups=split`.
    let creates_cgroup = !cgroup.is_scope() && plan.location.in_spec != spec.cgroups_path();
    claim.terms.lease = Some(Lease::starting_now(lease, creates_cgroup));
    let committed = ledger.commit_claim(&claim, |cpus| {
        if creates_cgroup { cgroup.create(cpus, None) } else { Ok(()) }
    });
    // Until its cgroup existed, this process kept the claim alive.
    claim.creator = ProcessId::NONE;
    let committed = committed.and_then(|cpus| ledger.write_record(&claim).map(|()| cpus));
    drop(ledger);

    let injected = committed.and_then(|cpus| plan.inject(&mut spec, &claim, &cpus));
    injected.map_err(Into::into).and_then(|()| output(&spec)).inspect_err(|_| {
        let ledger = Ledger::lock(&settings.state_dir, &layout);
        let undone = ledger.and_then(|mut ledger| ledger.release(cgroup.path(), &claim.bundle));
        undone.unwrap_or_else(|error| log::warn!("{}", describe(&error)));
    })
}

/// This stage is given no id, but container managers name the cgroup after it.
fn id_of(spec: &RawSpec) -> Result<String> {
    let (name, pid) = (spec.cgroup_name(), std::process::id());
    Ok(match name.strip_prefix("libpod-").unwrap_or(name) {
        "" => format!("{pid}-{}", start_time(pid)?.unwrap_or_default()),
        id => id.to_owned(),
    })
}
