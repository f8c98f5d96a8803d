//! Checkpoints. A delegated container's own runtime writes them, and runc writes a native one's.
//!
//! runc knows a container by its `state.json`, so a native container gets one for as long as its
//! checkpoint takes. runc is upgraded under running containers and must read what earlier releases
//! wrote, so the fields that a checkpoint uses do not change (`State` in its libcontainer).

use std::path::Path;

use anyhow::{Context, Result};
use berth_sys::files;
use libcontainer::rootfs::utils::default_devices;
use oci_spec::runtime::{LinuxNamespace, LinuxNamespaceType, Mount};
use serde_json::{Map, Value, json};

use super::command::{RuntimeCommand, criu_work_path_args, state_root};
use crate::container::Container;
use crate::error::{Error, ErrorKind};
use crate::options::Checkpoint;
use crate::record::Record;
use crate::runtime_binary::locate;
use crate::validate::process_and_linux;

/// Runs the `checkpoint` command of a runtime that knows the container.
pub fn run(runtime: &Path, container: &Container, checkpoint: &Checkpoint) -> Result<()> {
    let mut runtime = RuntimeCommand::new(runtime, container, "checkpoint")?;
    runtime.command.args(["--image-path", &checkpoint.path]);
    // Of two work paths the runtime takes the later, which is the request's.
    runtime.command.args(criu_work_path_args(container)).args(&checkpoint.flags);
    runtime.command.args((!checkpoint.exit).then_some("--leave-running"));
    runtime.run()
}

pub fn checkpoint_native(container: &Container, checkpoint: &Checkpoint) -> Result<()> {
    let unimplemented = |advice| {
        let message = format_args!("the native engine lacks checkpoints, {advice}");
        Error::new(ErrorKind::Unimplemented, message)
    };
    if container.record.native_only {
        return Err(unimplemented("and engine = \"native\" forbids delegating").into());
    }
    if container.record.is_split {
        return Err(unimplemented("and runc could not restore berth.exec-cpus=shared").into());
    }
    let runc = locate("runc").map_err(|_| unimplemented("which need runc on containerd's PATH"))?;
    let id = &container.record.id;
    log::info!("{id} is checkpointed by {}: the native engine lacks checkpoints", runc.display());

    let dir = state_root(&container.record).join(id);
    files::private_dir(&dir)?;
    let written = state(container).and_then(|state| {
        files::replace(&dir.join("state.json"), state.to_string().as_bytes(), 0o600)?;
        run(&runc, container, checkpoint)
    });
    // After a checkpoint that ends the task, runc has removed it already.
    remove_runc_state(&container.record);
    written
}

/// Removes a native container's `state.json`, which is left if a worker dies during a checkpoint.
pub fn remove_runc_state(record: &Record) {
    let _ = std::fs::remove_dir_all(state_root(record).join(&record.id));
}

fn state(container: &Container) -> Result<Value> {
    let Container { bundle, record, spec, cgroup } = container;
    let (_, linux) = process_and_linux(spec)?;
    let pid = bundle.read_pid()?.context("the container has no init")?;
    let annotations = spec.annotations().iter().flatten();
    // In a user namespace these are mounts.
    let devices = default_devices().into_iter().chain(linux.devices().iter().flatten().cloned());
    let mut paths = Map::new();
    for hierarchy in cgroup.layout().hierarchies() {
        let names = hierarchy.controllers.split(',');
        paths.extend(names.map(|name| (name.to_owned(), json!(cgroup.dir_in(hierarchy)))));
    }
    let unit = cgroup.path().leaf().strip_suffix(".scope").filter(|_| cgroup.is_scope());
    let (prefix, name) = unit.and_then(|unit| unit.split_once('-')).unwrap_or_default();
    let stream = |pipe: Option<u64>| pipe.map_or("/dev/null".into(), |id| format!("pipe:[{id}]"));
    Ok(json!({
        "id": record.id,
        "init_process_pid": pid,
        "init_process_start": berth_sys::start_time(pid)?.context("init has exited")?,
        "external_descriptors": record.pipes.map(stream),
        "cgroup_paths": paths,
        "config": {
            "rootfs": container.rootfs_path()?,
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
