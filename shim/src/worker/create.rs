//! The path of one create: request, placement, injected spec, cgroup, launch.
//!
//! Nothing is undone here. After any failure, the worker's own death included, the server has the
//! container deleted, which needs only the bundle's record.

use anyhow::{Context, Result};
use berth_config::{CpuSet, Engine, Isolation, Settings};
use berth_hooks::cgroup::{Driver, Layout};
use berth_hooks::placement::Class;
use berth_hooks::{Applicant, Node};
use oci_spec::runtime::LinuxResources;

use super::{Create, Created, docker, snapshot};
use crate::bundle::{Bundle, Record};
use crate::cgroup::{DevicePolicy, Placeholder, controls, scope_devices};
use crate::engine::{self, Needs, Parked, Subject};
use crate::fault::Kind;
use crate::spec::resources;
use crate::stdio::ChildEnds;
use crate::{logs, spec};

/// `mask` is the CPU affinity that the server was started with.
pub fn create(
    bundle: Bundle,
    request: Create,
    mut streams: ChildEnds,
    mask: &CpuSet,
) -> Result<(Created, Parked)> {
    let Create { namespace, id, rootfs, terminal, options, restore, outputs } = request;

    // The request. Nothing changes until all of it has been checked.
    let (settings, logs) = Settings::load_with_logs(&options.settings)?;
    let mut raw = bundle.read_spec()?;
    if !engine::kernel_is_too_old() {
        docker::make_read_only_recursive(&mut raw, &namespace, &id);
    }
    let (checked, unknown) = spec::check(&raw)?;
    let restores = !restore.is_empty();
    let needs =
        Needs { id: &id, spec: &checked, unknown: unknown.as_deref(), options: &options, restores };
    let runtime = engine::select(&settings.engine, &needs)?;
    let process = checked.process().as_ref().context("config.json has no process")?;
    if process.terminal().unwrap_or(false) != terminal {
        return Err(Kind::InvalidArgument
            .because("process.terminal and the task's I/O disagree")
            .into());
    }
    let applicant = Applicant { namespace: &namespace, id: &id, bundle: bundle.dir() };
    let plan = berth_hooks::plan(&settings, applicant, &raw)?;
    let output = logs::Plan::new(logs, &plan.request, &checked, &namespace, &id)?;
    for (pipe, is_wanted) in streams[1..].iter_mut().zip(outputs) {
        pipe.take_if(|_| !is_wanted && !output.has_files());
    }
    let io_owner = (options.io_uid, options.io_gid);
    engine::give_pipes(&streams, &checked, process, io_owner)?;
    let path = |text: &str| (!text.is_empty()).then(|| text.into());
    let mut record = Record {
        namespace: namespace.clone(),
        id: id.clone(),
        state_dir: settings.state_dir.clone(),
        cgroup: plan.location.path.clone(),
        driver: plan.location.driver,
        runtime,
        mounts_rootfs: !rootfs.is_empty(),
        reserved: None,
        has_partition: false,
        quota: resources(&checked).and_then(|resources| resources.cpu().as_ref()?.quota()),
        exec_cpus: plan.request.exec_cpus,
        exec_oom: plan.request.exec_oom,
        no_new_keyring: options.no_new_keyring,
        no_pivot_root: options.no_pivot_root,
        native_only: settings.engine == Engine::Native,
        pipes: streams.each_ref().map(|pipe| Some(rustix::fs::fstat(pipe.as_ref()?).ok()?.st_ino)),
        memory: None,
        period: None,
        skips_poststop: engine::has_poststop(&checked),
        runtime_root: path(&options.root),
        criu_work_path: path(&options.criu_work_path),
        io_owner,
    };
    let layout = Layout::detect()?;
    let cgroup = record.cgroup_in(&layout);
    let controls = controls(&cgroup);
    resources(&checked).map_or(Ok(()), |resources| controls.check(resources))?;
    let rules = resources(&checked).and_then(|resources| resources.devices().as_deref());
    let devices = DevicePolicy::new(rules.unwrap_or_default())?;

    // Placement. A runtime opens its own scope, and sets the limits itself.
    let is_native = record.runtime.is_none();
    let opens_scope = is_native && record.driver == Driver::Systemd;
    let placeholder = opens_scope
        .then(|| Placeholder::fork(&cgroup, resources(&checked), &devices))
        .transpose()?;
    let opening = placeholder.as_ref().map(|placeholder| &placeholder.opening);
    let mut node = Node::lock(&settings.state_dir, &layout)?;
    // The record licenses a later delete to kill whatever is in the cgroup, so this comes first.
    node.check_vacant(&cgroup)?;
    bundle.write_record(&record)?;
    node.enlist_shim(bundle.dir(), std::os::unix::process::parent_id(), mask)?;
    let admitted =
        berth_hooks::admit(&mut node, &settings, applicant, &plan, &cgroup, opening, &mut raw)?;
    drop(node);
    log::debug!("{id} is {:?} on CPUs {} in {}", admitted.class, admitted.cpus, record.cgroup);
    if admitted.class == Class::Reserved {
        record.reserved = Some(admitted.cpus);
        record.has_partition = plan.request.isolation == Isolation::Host;
        bundle.write_record(&record)?;
    }
    let runtime = record.runtime.as_ref().and_then(|path| path.file_name()?.to_str());
    if cgroup.scope().is_some() && runtime.is_some_and(|name| name.contains("crun")) {
        // It would keep a second copy of every limit in a child of the scope, beyond any update.
        raw.annotate("run.oci.systemd.subgroup", "")?;
    }
    bundle.write_spec(&raw)?;
    let spec = spec::reread(&raw)?;
    snapshot::mount(&rootfs, &bundle.rootfs())?;
    engine::rootfs_path(&bundle, &spec)?;
    // From here on, runc would have a container to destroy.
    if std::mem::take(&mut record.skips_poststop) {
        bundle.write_record(&record)?;
    }
    let (mut limits, mut last_limits) =
        (resources(&spec).cloned().unwrap_or_default(), LinuxResources::default());
    if placeholder.is_some() {
        // It would take one of the container's pids.
        last_limits.set_pids(limits.pids_mut().take());
    }
    if is_native {
        controls.apply(&limits, &devices)?;
        controls.restrict_devices(&devices)?;
    }

    // The launch.
    std::env::set_current_dir(bundle.dir())?;
    let engine = engine::of(&record);
    let subject = Subject { bundle, record, spec, cgroup };
    let kills_before = controls.oom_kills().unwrap_or(0);
    let parked = match engine.create(&subject, streams, &restore) {
        Err(error) if controls.oom_kills() > Some(kills_before) => {
            Err(error).context("init was OOM-killed; the memory limit may be too low")
        }
        result => result,
    }?;
    drop(placeholder);
    controls.apply(&last_limits, &devices)?;
    let Subject { bundle, record, cgroup, .. } = &subject;
    if !is_native {
        scope_devices::recapture(cgroup)?;
        // The runtime has written the cpuset of the spec, which a reservation may have outdated.
        let node = Node::lock(&record.state_dir, &layout)?;
        node.fit(&node.claim(&record.cgroup, bundle.dir())?.record)?;
    }
    bundle.write_pid(parked.pid)?;
    let needs_start = restore.is_empty() && engine.needs_start(&subject);
    Ok((
        Created {
            cgroup: record.cgroup.clone(),
            driver: record.driver,
            is_reserved: record.reserved.is_some(),
            needs_start,
            output,
            memory_limit: limits.memory().as_ref().and_then(|memory| memory.limit()),
        },
        parked,
    ))
}
