//! The OCI `createRuntime` stage. Init exists, in its cgroup, and has run nothing of the container's.

use anyhow::{Context, Result, ensure};
use berth_cgroups::{Layout, RuntimeCgroup};
use berth_config::CgroupPath;
use berth_config::settings::Settings;
use berth_ledger::{Claim, ContainerRef, Ledger, Plan, ProcessId, RawSpec};
use berth_sys::{affinity, describe};

use crate::stage::{self, State};

/// The container, as its runtime has created it.
struct Container<'a> {
    state: &'a State,
    spec: RawSpec,
    cgroups: RuntimeCgroup,
}

pub fn run(settings: &Settings, state: &State) -> Result<()> {
    let spec = RawSpec::read(&state.bundle.join("config.json"))?;
    ensure!(state.pid > 0, "the state has no pid; this hook belongs in the createRuntime stage");
    let layout = Layout::detect()?;
    let cgroups = RuntimeCgroup::find(&layout, state.pid, spec.cgroups_path())?
        .context("the container's cgroup is outside this cgroup namespace")?;
    let container = Container { state, spec, cgroups };
    let cgroup = container.cgroups.cgroup();
    // Without a cgroup of its own, it is in that of whoever ran the runtime.
    let has_own = *cgroup.path() != CgroupPath::root() && cgroup.processes()? == [state.pid];
    if !stage::can_place(&container.spec, (!has_own).then_some("it has no cgroup of its own"))? {
        return Ok(());
    }

    let mut ledger = Ledger::lock(&settings.state_dir, &layout)?;
    place(&mut ledger, settings, &container).inspect_err(|_| {
        let undone = ledger.release(cgroup.path(), &state.bundle);
        undone.unwrap_or_else(|error| log::warn!("{}", describe(&error)));
    })
}

/// Takes over the container's claim or makes one, and moves the container to its CPUs.
fn place(ledger: &mut Ledger<'_>, settings: &Settings, container: &Container<'_>) -> Result<()> {
    let (state, cgroup) = (container.state, container.cgroups.cgroup());
    let claim = match ledger.find(cgroup.path())? {
        // From `precreate`. The runtime has written the spec's cpuset, which may be out of date.
        Some(mut claim) if claim.terms.lease.is_some() => {
            (claim.id, claim.bundle) = (state.id.clone(), state.bundle.clone());
            (claim.creator, claim.terms.lease) = (ProcessId::of(state.pid)?, None);
            ledger.write_record(&claim)?;
            ledger.unlocked(|| cgroup.enable_cpuset())??;
            ledger.reconcile_cpuset(&claim).map(|()| claim)?
        }
        // From the shim, or from this hook when it is configured twice.
        Some(claim) if claim.bundle == state.bundle && claim.creator.is_alive()? == Some(true) => {
            ledger.reconcile_cpuset(&claim).map(|()| claim)?
        }
        earlier => {
            // A container had this cgroup before, and its `poststop` never ran.
            if let Some(earlier) = earlier {
                ledger.release(&earlier.cgroup, &earlier.bundle)?;
            }
            new_claim(ledger, settings, container)?
        }
    };
    container.cgroups.widen_subgroup()?;
    // Init has inherited the affinity of the container manager.
    affinity::reset(state.pid).context("reset the CPU affinity")?;
    if claim.is_reserved() {
        affinity::expect(state.pid, &claim.own_cpus())?;
    }
    Ok(ledger.confirm_hold(&claim)?)
}

fn new_claim(
    ledger: &mut Ledger<'_>,
    settings: &Settings,
    container: &Container<'_>,
) -> Result<Claim> {
    let Container { state, spec, cgroups } = container;
    let cgroup = cgroups.cgroup();
    let container = ContainerRef::new(stage::namespace(spec), &state.id, &state.bundle);
    let plan = Plan::for_create(settings, container, spec)?;
    ensure!(
        plan.request.cgroup_parent.is_none()
            || plan.location.path.parent() == cgroup.path().parent(),
        "annotation berth.cgroup-parent needs the precreate stage: the container is in {} already",
        cgroup.path()
    );
    ledger.check_unclaimed(cgroup.path())?;
    let mut claim = ledger.decide_or_wait(settings, container, &plan, cgroup)?;
    claim.creator = ProcessId::of(state.pid)?;
    ledger.commit_claim(&claim, |cpus| {
        cgroup.enable_cpuset()?;
        cgroup.set_cpus(cpus)?;
        if claim.is_reserved() && spec.has_redundant_quota(cpus) {
            cgroups.remove_quota()?;
        }
        claim.terms.node.map_or(Ok(()), |node| cgroup.bind_memory(node))
    })?;
    Ok(claim)
}
