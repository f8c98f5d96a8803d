//! Podman's stage before the runtime, in which the spec can still be changed.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use berth_config::Settings;

use crate::admission::{decide, inject};
use crate::cgroup::{Cgroup, Layout};
use crate::ledger::{Creator, Lease};
use crate::messages::chain;
use crate::{Applicant, Node, RawSpec, parent, plan, start_time};

/// Places the container, and hands its spec to `deliver`. No process stands for the container until
/// its runtime has one, so the claim has a lease.
pub fn run(
    settings: &Settings,
    mut spec: RawSpec,
    lease: Duration,
    deliver: impl FnOnce(&RawSpec) -> Result<()>,
) -> Result<()> {
    let has_no_cgroup = spec.is_podmans() && spec.cgroups_path().is_empty();
    if !super::check(&spec, has_no_cgroup.then_some("Podman gives it no cgroup"))? {
        return deliver(&spec);
    }
    let id = id_of(&spec)?;
    let applicant = Applicant { namespace: spec.hook_namespace(), id: &id, bundle: Path::new("") };
    let plan = plan(settings, applicant, &spec)?;
    let layout = Layout::detect()?;
    let cgroup = plan.cgroup_in(&layout);
    let mut node = Node::lock(&settings.state_dir, &layout)?;
    // An earlier attempt to start this container may have got no further than here.
    if let Some(earlier) = node.claim_on(cgroup.path())?
        && earlier.terms.lease.is_some()
        && !cgroup.is_populated()?
    {
        node.leave(cgroup.path(), &earlier.bundle)?;
    }
    node.check_vacant(&cgroup)?;
    let mut claim = decide(&node, settings, applicant, &plan, &cgroup)?;
    // An engine's own parent may not be ready for children, as under `podman --cgroups=split`.
    let makes_cgroup = cgroup.scope().is_none() && plan.location.in_spec != spec.cgroups_path();
    claim.record.creator = Creator::UNSEEN;
    claim.terms.lease = Some(Lease::starting_now(lease, makes_cgroup));
    let prepare =
        |cgroup: &Cgroup, cpus: &_| if makes_cgroup { cgroup.create(cpus, None) } else { Ok(()) };
    let booked = node.book(claim.clone(), prepare);
    drop(node);
    let injected = booked.and_then(|cpus| inject(&mut spec, &plan, &claim, &cpus));
    injected.map_err(Into::into).and_then(|()| deliver(&spec)).inspect_err(|_| {
        let node = Node::lock(&settings.state_dir, &layout);
        let undone = node.and_then(|mut node| node.leave(cgroup.path(), &claim.bundle));
        undone.unwrap_or_else(|error| log::warn!("{}", chain(&error)));
    })
}

/// This stage is told no id, but engines name the cgroup after it.
fn id_of(spec: &RawSpec) -> Result<String> {
    let path = spec.cgroups_path();
    let name = match parent::unit_parts(path) {
        Some([.., name]) => name,
        None => path.trim_end_matches('/').rsplit('/').next().unwrap_or_default(),
    };
    let pid = std::process::id();
    Ok(match name.strip_prefix("libpod-").unwrap_or(name) {
        "" => format!("{pid}-{}", start_time(pid)?.unwrap_or_default()),
        id => id.to_owned(),
    })
}
