//! The stages that every OCI runtime has.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use berth_config::Settings;
use serde::Deserialize;

use super::live::Live;
use crate::admission::decide;
use crate::cgroup::Layout;
use crate::ledger::{Claim, Creator};
use crate::messages::chain;
use crate::placement::Class;
use crate::{Applicant, Error, Node, RawSpec, plan};

/// What a runtime tells a hook.
#[derive(Deserialize)]
pub struct State {
    id: String,
    bundle: PathBuf,
    #[serde(default)]
    pid: u32,
}

impl State {
    pub fn read() -> Result<Self> {
        let json = super::input("the container's state")?;
        serde_json::from_slice(&json).context("parse the container's state on standard input")
    }
}

/// Init exists, in its cgroup, and has run nothing of the container's.
pub fn create(settings: &Settings, state: &State) -> Result<()> {
    let spec = RawSpec::read(&state.bundle.join("config.json"))?;
    ensure!(state.pid > 0, "the state has no pid; this hook belongs in the createRuntime stage");
    let layout = Layout::detect()?;
    let live = Live::find(&layout, state.pid, &spec)?;
    if !super::check(&spec, (!live.is_alone()?).then_some("it has no cgroup of its own"))? {
        return Ok(());
    }

    let mut node = Node::lock(&settings.state_dir, &layout)?;
    settle(&mut node, settings, state, &spec, &live).inspect_err(|_| {
        let undone = node.leave(live.cgroup.path(), &state.bundle);
        undone.unwrap_or_else(|error| log::warn!("{}", chain(&error)));
    })
}

/// Takes over the container's claim or makes one, and has the kernel follow it.
fn settle(
    node: &mut Node<'_>,
    settings: &Settings,
    state: &State,
    spec: &RawSpec,
    live: &Live,
) -> Result<()> {
    let claim = match node.claim_on(live.cgroup.path())? {
        // From `precreate`. The runtime has written the spec's cpuset, which may be out of date.
        Some(mut claim) if claim.terms.lease.is_some() => {
            (claim.record.id, claim.record.bundle) = (state.id.clone(), state.bundle.clone());
            (claim.record.creator, claim.terms.lease) = (Creator::of(state.pid)?, None);
            node.store(&claim)?;
            live.cgroup.provide_cpuset()?;
            node.fit(&claim).map(|()| claim)?
        }
        // From the shim, or from this hook when it is configured twice.
        Some(claim) if claim.bundle == state.bundle && claim.creator.is_alive()? == Some(true) => {
            node.fit(&claim).map(|()| claim)?
        }
        earlier => {
            // A container had this cgroup before, and no `poststop`.
            if let Some(earlier) = earlier {
                node.leave(&earlier.cgroup, &earlier.bundle)?;
            }
            place(node, settings, state, spec, live)?
        }
    };
    live.widen_subgroup()?;
    live.reset_affinity((claim.placement.class == Class::Reserved).then(|| claim.own_cpus()))
}

fn place(
    node: &mut Node<'_>,
    settings: &Settings,
    state: &State,
    spec: &RawSpec,
    live: &Live,
) -> Result<Claim> {
    let (namespace, cgroup) = (spec.hook_namespace(), &live.cgroup);
    let applicant = Applicant { namespace, id: &state.id, bundle: &state.bundle };
    let plan = plan(settings, applicant, spec)?;
    ensure!(
        plan.request.cgroup_parent.is_none()
            || plan.location.path.parent() == cgroup.path().parent(),
        "annotation berth.cgroup-parent needs the precreate stage: the container is in {} already",
        cgroup.path()
    );
    node.check_unclaimed(cgroup.path())?;
    let mut claim = decide(node, settings, applicant, &plan, cgroup)?;
    claim.record.creator = Creator::of(state.pid)?;
    node.book(claim.clone(), |cgroup, cpus| {
        cgroup.provide_cpuset()?;
        cgroup.set_cpus(cpus)?;
        if claim.placement.class == Class::Reserved && spec.has_redundant_quota(cpus) {
            live.lift_quota()?;
        }
        claim.terms.node.map_or(Ok::<_, Error>(()), |node| cgroup.bind_memory(node))
    })?;
    Ok(claim)
}

/// A container's record dies with its processes, and looking at the claims removes it. What is left
/// is a claim of `precreate` for a container that the runtime never got to.
pub fn stop(settings: &Settings, state: &State) -> Result<()> {
    if super::is_rootless() {
        return Ok(());
    }
    let layout = Layout::detect()?;
    let mut node = Node::lock(&settings.state_dir, &layout)?;
    for claim in node.claims()? {
        let cgroup = claim.cgroup_in(&layout);
        if claim.terms.lease.is_some() && claim.id == state.id && !cgroup.is_populated()? {
            node.leave(&claim.cgroup, &claim.bundle)?;
        }
    }
    Ok(())
}
