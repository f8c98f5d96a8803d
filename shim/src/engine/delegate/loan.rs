//! Lending a native container to runc, for as long as a checkpoint takes.
//!
//! runc knows a container by its `state.json`. Every release reads what earlier ones wrote, since
//! it is upgraded under running containers, so the part that a checkpoint uses does not change.

use anyhow::{Context, Result};
use berth_hooks::files;
use libcontainer::rootfs::utils::default_devices;
use oci_spec::runtime::{LinuxNamespace, LinuxNamespaceType, Mount};
use serde_json::{Map, Value, json};

use super::Delegate;
use super::run::state_root;
use crate::engine::validate::sections;
use crate::engine::{Checkpoint, Engine, Subject, rootfs_path};
use crate::fault::Kind;
use crate::program::locate;

pub fn checkpoint_native(subject: &Subject, checkpoint: &Checkpoint) -> Result<()> {
    let lack = |advice| {
        Kind::Unimplemented.because(format_args!("the native engine lacks checkpoints, {advice}"))
    };
    if subject.record.native_only {
        return Err(lack("and engine = \"native\" forbids delegating").into());
    }
    let runc = locate("runc").map_err(|_| lack("which need runc on containerd's PATH"))?;
    let id = &subject.record.id;
    log::info!("{id} is lent to {}: the native engine lacks checkpoints", runc.display());
    let dir = state_root(subject).join(id);
    files::private_dir(&dir)?;
    let written = state(subject).and_then(|state| {
        files::replace(&dir.join("state.json"), state.to_string().as_bytes(), 0o600)?;
        Delegate(runc).checkpoint(subject, checkpoint)
    });
    // After a checkpoint that ends the task, runc has removed it.
    end_loan(subject);
    written
}

/// Has runc forget a native container, which it still knows if a worker died during a checkpoint.
pub fn end_loan(subject: &Subject) {
    let _ = std::fs::remove_dir_all(state_root(subject).join(&subject.record.id));
}

fn state(subject: &Subject) -> Result<Value> {
    let Subject { bundle, record, spec, cgroup } = subject;
    let (_, linux) = sections(spec)?;
    let pid = bundle.read_pid()?.context("the container has no init")?;
    let annotations = spec.annotations().iter().flatten();
    // In a user namespace these are mounts.
    let devices = default_devices().into_iter().chain(linux.devices().iter().flatten().cloned());
    let mut paths = Map::new();
    for hierarchy in cgroup.layout().hierarchies() {
        let names = hierarchy.controllers.split(',');
        paths.extend(names.map(|name| (name.to_owned(), json!(cgroup.dir_in(hierarchy)))));
    }
    let unit = cgroup.scope().and(cgroup.path().leaf().strip_suffix(".scope"));
    let (prefix, name) = unit.and_then(|unit| unit.split_once('-')).unwrap_or_default();
    let stream = |pipe: Option<u64>| pipe.map_or("/dev/null".into(), |id| format!("pipe:[{id}]"));
    Ok(json!({
        "id": record.id,
        "init_process_pid": pid,
        "init_process_start": berth_hooks::start_time(pid)?.context("init has exited")?,
        "external_descriptors": record.pipes.map(stream),
        "cgroup_paths": paths,
        "config": {
            "rootfs": rootfs_path(bundle, spec)?,
            "mounts": Vec::from_iter(spec.mounts().iter().flatten().map(mount)),
            "devices": Vec::from_iter(devices.map(|node| json!({"path": node.path()}))),
            "namespaces": Vec::from_iter(linux.namespaces().iter().flatten().map(namespace)),
            "mask_paths": linux.masked_paths(),
            "labels": Vec::from_iter(annotations.map(|(key, value)| format!("{key}={value}"))),
            // runc takes limits that are absent altogether for a broken state.
            "cgroups": {"Systemd": unit.is_some(), "scope_prefix": prefix, "name": name, "memory": 0},
        },
    }))
}

fn mount(mount: &Mount) -> Value {
    let is_bind = mount.options().iter().flatten().any(|name| name == "bind" || name == "rbind");
    let device = if is_bind { Some("bind") } else { mount.typ().as_deref() };
    json!({"source": mount.source(), "destination": mount.destination(), "device": device})
}

fn namespace(namespace: &LinuxNamespace) -> Value {
    let kind = match namespace.typ() {
        LinuxNamespaceType::Mount => "NEWNS",
        LinuxNamespaceType::Cgroup => "NEWCGROUP",
        LinuxNamespaceType::Uts => "NEWUTS",
        LinuxNamespaceType::Ipc => "NEWIPC",
        LinuxNamespaceType::User => "NEWUSER",
        LinuxNamespaceType::Pid => "NEWPID",
        LinuxNamespaceType::Network => "NEWNET",
        LinuxNamespaceType::Time => "NEWTIME",
    };
    json!({"type": kind, "path": namespace.path()})
}
