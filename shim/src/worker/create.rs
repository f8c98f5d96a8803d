//! The path of one create: request, placement, injected spec, cgroup, launch.
//!
//! Nothing is undone here. After any failure, the worker's own death included, the server has the
//! container deleted, which needs only the bundle's record.

use anyhow::{Context, Result};
use berth_config::Settings;
use berth_hooks::cgroup::Layout;
use berth_hooks::placement::Class;
use berth_hooks::{Applicant, Node};
use oci_spec::runtime::{LinuxResources, Spec};

use super::{Create, Created, snapshot};
use crate::bundle::{Bundle, Record};
use crate::cgroup::{DevicePolicy, controls};
use crate::engine::{self, Parked, Subject};
use crate::fault::Kind;
use crate::spec;
use crate::stdio::ChildEnds;

pub fn create(bundle: Bundle, request: Create, streams: ChildEnds) -> Result<(Created, Parked)> {
    let Create { namespace, id, rootfs, terminal, options } = request;
    let settings = Settings::load(&options.settings)?;
    let mut raw = bundle.read_spec()?;
    let checked = spec::check(&raw)?;
    let engine = engine::select(&settings.engine, &checked, &options)?;
    if checked.process().as_ref().and_then(|process| process.terminal()).unwrap_or(false)
        != terminal
    {
        return Err(Kind::InvalidArgument
            .because("process.terminal and the task's I/O disagree")
            .into());
    }
    let rules = resources(&checked).and_then(|resources| resources.devices().as_deref());
    let devices = DevicePolicy::new(rules.unwrap_or_default())?;
    let applicant = Applicant { namespace: &namespace, id: &id, bundle: bundle.dir() };
    let plan = berth_hooks::plan(&settings, applicant, &raw)?;

    let layout = Layout::detect()?;
    let cgroup = layout.cgroup(plan.cgroup.clone());
    let mut node = Node::lock(&settings.state_dir, &layout)?;
    // The record licenses a later delete to kill whatever is in the cgroup, so this comes first.
    node.check_vacant(&cgroup)?;
    let mut record = Record {
        namespace: namespace.clone(),
        id: id.clone(),
        state_dir: settings.state_dir.clone(),
        cgroup: plan.cgroup.clone(),
        mounts_rootfs: !rootfs.is_empty(),
        reserved: None,
        exec_cpus: plan.request.exec_cpus,
        exec_oom: plan.request.exec_oom,
        no_new_keyring: options.no_new_keyring,
    };
    bundle.write_record(&record)?;
    let admitted = berth_hooks::admit(&mut node, &settings, applicant, &plan, &cgroup, &mut raw)?;
    drop(node);
    log::debug!("{id} is {:?} on CPUs {} in {}", admitted.class, admitted.cpus, plan.cgroup);
    if admitted.class == Class::Reserved {
        record.reserved = Some(admitted.cpus);
        bundle.write_record(&record)?;
    }
    bundle.write_spec(&raw)?;
    let spec = spec::reread(&raw)?;

    let controls = controls(&cgroup);
    resources(&spec).map_or(Ok(()), |resources| controls.apply(resources))?;
    controls.restrict_devices(&devices)?;
    snapshot::mount(&rootfs, &bundle.rootfs())?;

    std::env::set_current_dir(bundle.dir())?;
    let poststart = spec.hooks().as_ref().and_then(|hooks| hooks.poststart().as_ref());
    let created = Created {
        cgroup: plan.cgroup,
        is_reserved: record.reserved.is_some(),
        has_poststart_hooks: poststart.is_some_and(|hooks| !hooks.is_empty()),
    };
    let subject = Subject { bundle, record, spec, cgroup };
    let kills_before = controls.oom_kills();
    let parked = match engine.create(&subject, streams) {
        Err(error) if controls.oom_kills() > kills_before => {
            Err(error).context("init was OOM-killed; the memory limit may be too low")
        }
        result => result,
    }?;
    subject.bundle.write_pid(parked.pid)?;
    Ok((created, parked))
}

fn resources(spec: &Spec) -> Option<&LinuxResources> {
    spec.linux().as_ref()?.resources().as_ref()
}
