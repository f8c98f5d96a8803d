//! The worker's part of a create. Its steps are those of "The path of a create" in
//! docs/architecture.md.
//!
//! Nothing is undone here. After any failure, the worker's own death included, the server has the
//! container deleted, which needs only the bundle's record.

use std::mem::ManuallyDrop;
use std::path::Path;

use anyhow::{Context, Result};
use berth_cgroups::{Cgroup, DevicePolicy, Layout};
use berth_config::CpuSet;
use berth_config::request::ExecCpus;
use berth_config::settings::Settings;
use berth_engine::snapshot::{self, Mount};
use berth_engine::spec::CheckedSpec;
use berth_engine::{Bundle, Container, CreatedProcess, Engine, Record, StdioFds, spec};
use berth_io::logs::LogConfig;
use berth_ledger::{Claim, ContainerRef, Ledger, Plan, RawSpec};
use berth_sys::failpoint::reach as failpoint;
use oci_spec::runtime::{Hooks, Spec};

use super::job::{Create, Created};
use super::recover;
use crate::docker;
use crate::status::{Code, Status};

/// `shim_affinity` is the CPU affinity that the server was started with.
// Inlined, its large frame would cost every other job a page fault for each 4 KiB.
#[inline(never)]
pub fn create(
    bundle: Bundle,
    request: &Create,
    mut stdio: StdioFds,
    shim_affinity: &CpuSet,
) -> Result<(Created, CreatedProcess)> {
    failpoint("create.check_request")?;
    let mut checked = check_request(bundle, request, &mut stdio)?;
    let engine = &mut *berth_engine::of(&checked.record);
    let has_hold = place(&mut checked, engine, shim_affinity)?.hold().is_some();
    failpoint("create.write_spec")?;
    let (mut container, devices, logs) = write_spec(checked, engine)?;
    failpoint("create.mount_rootfs")?;
    mount_rootfs(&mut container, &request.rootfs)?;
    failpoint("create.set_limits")?;
    engine.set_limits(&container, &devices)?;
    failpoint("create.create_init")?;
    let init = create_init(&container, engine, stdio, request)?;
    failpoint("create.finish_cgroup")?;
    finish_cgroup(&container, engine, &devices)?;
    container.bundle.write_pid(init.pid)?;
    if has_hold {
        confirm_hold(&container)?;
    }
    failpoint("create.answer")?;
    // After a fork, freeing it would cost a page fault for each of its pages.
    Ok((response(&ManuallyDrop::new(container), engine, logs, request), init))
}

/// A create that has passed every check that can be made without changing the host.
struct Checked {
    bundle: Bundle,
    settings: Settings,
    /// `config.json`, into which the placement is injected.
    json: RawSpec,
    /// `config.json` as it came.
    spec: CheckedSpec,
    plan: Plan,
    record: Record,
    cgroup: Cgroup,
    devices: DevicePolicy,
    logs: LogConfig,
}

/// Reads the settings and the spec, chooses the engine, and checks the annotations and the limits.
fn check_request(bundle: Bundle, request: &Create, stdio: &mut StdioFds) -> Result<Checked> {
    let Create { namespace, id, options, .. } = request;
    let settings = Settings::load(&options.settings)?;
    let mut json = RawSpec::from(bundle.read_spec()?);
    if !berth_engine::kernel_is_too_old() {
        docker::make_read_only_recursive(&mut json, namespace, id);
    }
    let checked = spec::check(json.value())?;
    let restores = request.checkpoint.is_some();
    let runtime = berth_engine::select(&settings.engine, &options.runc, id, &checked, restores)?;
    let spec = &checked.spec;
    check_terminal(spec, request)?;

    let plan = Plan::for_create(&settings, ContainerRef::new(namespace, id, bundle.dir()), &json)?;
    check_exec_cpus(&plan, runtime.as_deref())?;
    let logs = LogConfig::new(settings.logs.clone(), &plan.request, spec, namespace, id)?;
    let logs = logs.with_user_name(plan.user_name.clone());
    prepare_pipes(stdio, spec, &logs, request)?;

    let cgroup = plan.cgroup_in(&Layout::detect()?);
    let resources = spec::resources(spec);
    resources.iter().try_for_each(|resources| cgroup.check_limits(resources))?;
    let rules = resources.and_then(|resources| resources.devices().as_deref());
    let devices = DevicePolicy::new(rules.unwrap_or_default())?;

    let mut record =
        Record::new(namespace, id, &cgroup, &settings, &options.runc, &plan.request, spec);
    record.runtime = runtime;
    record.mems = json.mems()?;
    record.is_waiting = plan.may_wait();
    record.follows_request = plan.follows_request();
    record.mounts_rootfs = !request.rootfs.is_empty();
    record.pipes =
        stdio.each_ref().map(|pipe| Some(rustix::fs::fstat(pipe.as_ref()?).ok()?.st_ino));
    Ok(Checked { bundle, settings, json, spec: checked, plan, record, cgroup, devices, logs })
}

fn check_terminal(spec: &Spec, request: &Create) -> Result<(), Status> {
    let wanted = spec.process().as_ref().and_then(|process| process.terminal()).unwrap_or(false);
    if wanted != request.terminal {
        return Err(Status::new(
            Code::InvalidArgument,
            "process.terminal and the task's I/O disagree",
        ));
    }
    Ok(())
}

fn check_exec_cpus(plan: &Plan, runtime: Option<&Path>) -> Result<(), Status> {
    match runtime.filter(|_| plan.request.exec_cpus == ExecCpus::Shared && plan.reserves()) {
        None => Ok(()),
        Some(runtime) => Err(Status::new(
            Code::InvalidArgument,
            format_args!(
                "annotation berth.exec-cpus = \"shared\" needs the native engine, and this container is delegated to {}",
                runtime.display()
            ),
        )),
    }
}

/// Closes the pipes whose output nobody wants, and gives the others to init's user.
fn prepare_pipes(
    stdio: &mut StdioFds,
    spec: &Spec,
    logs: &LogConfig,
    request: &Create,
) -> Result<()> {
    for (pipe, is_wanted) in stdio[1..].iter_mut().zip(request.outputs) {
        pipe.take_if(|_| !is_wanted && !logs.has_files());
    }
    let process = spec.process().as_ref().context("config.json has no process")?;
    let io_owner = (request.options.runc.io_uid, request.options.runc.io_gid);
    Ok(berth_engine::chown_pipes(stdio, spec, process, io_owner)?)
}

/// Under the ledger's lock: writes `berth.json`, records the claim, moves the neighbours and the
/// shims, and creates the cgroup with its cpuset. A wait for CPUs is without the lock.
fn place(checked: &mut Checked, engine: &mut dyn Engine, shim_affinity: &CpuSet) -> Result<Claim> {
    let Checked { bundle, settings, json, spec, plan, record, cgroup, devices, .. } = checked;
    let scope_start = engine.prepare_scope(cgroup, &spec.spec, devices)?;

    let mut ledger = Ledger::lock(&settings.state_dir, cgroup.layout())?;
    // Once the record exists, a delete kills whatever is in the cgroup. So this check comes first.
    ledger.check_unused(cgroup.path())?;
    cgroup.check_thawed()?;
    failpoint("create.write_record")?;
    bundle.write_record(record)?;
    failpoint("create.admit")?;
    ledger.register_shim(bundle.dir(), std::os::unix::process::parent_id(), shim_affinity)?;
    let container = ContainerRef::new(&record.namespace, &record.id, bundle.dir());
    let claim = ledger.decide_or_wait(settings, container, plan, cgroup)?;
    if record.is_waiting {
        cgroup.check_thawed()?;
        record.is_waiting = false;
        bundle.write_record(record)?;
    }
    let admitted = ledger.admit_claim(&claim, plan, cgroup, scope_start.as_ref(), json);
    // A call that has timed out may yet take CPUs from a neighbour.
    if admitted.is_err() && ledger.has_deferred_any() && ledger.has_deferred_cpusets() {
        recover::start(&settings.state_dir);
    }
    let cpus = admitted?;
    drop(ledger);

    log::debug!("{} is {:?} on CPUs {cpus} in {}", record.id, claim.placement.class, record.cgroup);
    if claim.is_reserved() {
        record.reserved = Some(cpus);
        record.has_partition = claim.terms.partition;
        record.node = claim.terms.node;
        record.is_split = claim.terms.execs.is_some();
        bundle.write_record(record)?;
    }
    Ok(claim)
}

/// Replaces `config.json` with the injected spec, which hooks and OCI runtimes read.
fn write_spec(
    checked: Checked,
    engine: &dyn Engine,
) -> Result<(Container, DevicePolicy, LogConfig)> {
    let Checked { bundle, mut json, spec, record, cgroup, devices, logs, .. } = checked;
    for (key, value) in engine.annotations(&cgroup) {
        json.annotate(key, value)?;
    }
    bundle.write_spec(json.value())?;
    Ok((Container::new(bundle, record, spec, json.into_value(), cgroup)?, devices, logs))
}

fn mount_rootfs(container: &mut Container, mounts: &[Mount]) -> Result<()> {
    snapshot::mount(mounts, &container.bundle.rootfs())?;
    container.rootfs_path()?;
    // From here on runc would have a container to destroy, and so would run the poststop hooks.
    if container.spec.hooks().iter().flat_map(Hooks::poststop).any(|hooks| !hooks.is_empty()) {
        container.record.skips_poststop = false;
        container.bundle.write_record(&container.record)?;
    }
    Ok(())
}

/// Returns when init is confined and waits to be started.
fn create_init(
    container: &Container,
    engine: &mut dyn Engine,
    stdio: StdioFds,
    request: &Create,
) -> Result<CreatedProcess> {
    container.bundle.enter()?;
    let kills_before = container.cgroup.oom_kills().unwrap_or(0);
    match engine.create(container, stdio, request.checkpoint.as_deref()) {
        Err(error) if container.cgroup.oom_kills() > Some(kills_before) => {
            Err(error).context("init was OOM-killed; the memory limit may be too low")
        }
        result => Ok(result?),
    }
}

fn finish_cgroup(
    container: &Container,
    engine: &mut dyn Engine,
    devices: &DevicePolicy,
) -> Result<()> {
    let Container { bundle, record, cgroup, .. } = container;
    let reconcile_cpuset = || {
        let mut ledger = Ledger::lock(&record.state_dir, cgroup.layout())?;
        let claim = ledger.claim(&record.cgroup, bundle.dir())?;
        Ok(ledger.reconcile_cpuset(&claim)?)
    };
    Ok(engine.finish_cgroup(container, devices, &reconcile_cpuset)?)
}

fn confirm_hold(Container { bundle, record, cgroup, .. }: &Container) -> Result<()> {
    let mut ledger = Ledger::lock(&record.state_dir, cgroup.layout())?;
    let claim = ledger.claim(&record.cgroup, bundle.dir())?;
    Ok(ledger.confirm_hold(&claim)?)
}

/// What the server needs to know.
fn response(
    container: &Container,
    engine: &dyn Engine,
    logs: LogConfig,
    request: &Create,
) -> Created {
    Created {
        cgroup: container.record.cgroup.clone(),
        driver: container.record.driver,
        may_be_reserved: container.record.reserved.is_some() || container.record.follows_request,
        // A restored container is running already.
        needs_start: request.checkpoint.is_none() && engine.needs_start(container),
        logs,
        memory_limit: container.resources().and_then(|it| it.memory().as_ref()?.limit()),
    }
}
