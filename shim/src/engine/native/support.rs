//! What the native engine does and does not do, decided before anything on the host changes.

use anyhow::{Result, bail, ensure};
use libcontainer::validator::Validator;
use oci_spec::runtime::{Linux, LinuxNamespaceType, LinuxSeccompAction, Process, Spec};
use serde_json::{Value, json};

use super::rootfs::MountOptions;
use super::sections;
use crate::engine::hooks::Stage;
use crate::fault::{Fault, Kind, describe, unsupported};
use crate::options::Options;

/// Refuses a spec that is invalid, or that has a field which the engine would not honour.
pub fn check(spec: &Spec, options: &Options) -> Result<(), Fault> {
    let invalid =
        |error| Kind::InvalidArgument.because(format_args!("config.json: {}", describe(&error)));
    let (process, linux) = sections(spec).map_err(|error| Kind::InvalidArgument.because(error))?;
    if let Some(what) = first_unsupported(spec, linux, options) {
        return Err(unsupported(what));
    }
    check_process(process)?;
    validate(spec, linux).map_err(invalid)
}

/// The same for the process of init or of an exec.
pub fn check_process(process: &Process) -> Result<(), Fault> {
    let fields = [
        ("process.selinuxLabel", is_set(process.selinux_label())),
        ("process.commandLine", is_set(process.command_line())),
        ("process.user.username", is_set(process.user().username())),
    ];
    if let Some((field, _)) = fields.into_iter().find(|(_, is_set)| *is_set) {
        return Err(unsupported(field));
    }
    validate_process(process).map_err(|error| Kind::InvalidArgument.because(describe(&error)))
}

fn is_set(text: &Option<String>) -> bool {
    text.as_ref().is_some_and(|text| !text.is_empty())
}

fn has_items<T>(list: &Option<Vec<T>>) -> bool {
    list.as_ref().is_some_and(|list| !list.is_empty())
}

#[allow(deprecated, reason = "a deprecated field is still not to be ignored")]
fn first_unsupported(spec: &Spec, linux: &Linux, options: &Options) -> Option<&'static str> {
    let mut mounts = spec.mounts().iter().flatten();
    let mut namespaces = linux.namespaces().iter().flatten();
    let own_mounts = namespaces.any(|namespace| {
        namespace.typ() == LinuxNamespaceType::Mount && super::namespaces::path(namespace).is_none()
    });
    let notifies = linux.seccomp().as_ref().is_some_and(|seccomp| {
        let rules = seccomp.syscalls().iter().flatten().map(|rule| rule.action());
        rules
            .chain([seccomp.default_action()])
            .any(|action| action == LinuxSeccompAction::ScmpActNotify)
    });
    let fields = [
        ("the runtime option BinaryName", !options.binary_name.is_empty()),
        ("the runtime option NoPivotRoot", options.no_pivot_root),
        ("the solaris section", spec.solaris().is_some()),
        ("the windows section", spec.windows().is_some()),
        ("the vm section", spec.vm().is_some()),
        ("the zos section", spec.zos().is_some()),
        ("top-level uidMappings", has_items(spec.uid_mappings())),
        ("top-level gidMappings", has_items(spec.gid_mappings())),
        ("a container without a new mount namespace", !own_mounts),
        (
            "idmapped mounts (uidMappings and gidMappings of a mount)",
            mounts.any(|mount| has_items(mount.uid_mappings()) || has_items(mount.gid_mappings())),
        ),
        ("linux.mountLabel", is_set(linux.mount_label())),
        ("linux.intelRdt", linux.intel_rdt().is_some()),
        ("linux.netDevices", linux.net_devices().as_ref().is_some_and(|all| !all.is_empty())),
        (
            "linux.personality.flags",
            linux.personality().as_ref().is_some_and(|p| has_items(p.flags())),
        ),
        ("SCMP_ACT_NOTIFY in linux.seccomp", notifies),
    ];
    fields.into_iter().find_map(|(field, is_set)| is_set.then_some(field))
}

fn validate(spec: &Spec, linux: &Linux) -> Result<()> {
    ensure!(spec.version().starts_with("1."), "ociVersion {:?} is not 1.x", spec.version());
    let root = spec.root().as_ref().map(|root| root.path().as_os_str());
    ensure!(root.is_some_and(|path| !path.is_empty()), "root.path is missing");
    Validator::validate_spec(spec)?;
    super::namespaces::validate(spec, linux)?;
    super::rootfs::root_propagation(linux)?;
    for mount in spec.mounts().iter().flatten() {
        MountOptions::parse(mount)?;
    }
    for (key, _) in linux.sysctl().iter().flatten() {
        ensure!(!key.replace('/', ".").contains(".."), "sysctl {key:?} is not a valid name");
    }
    Ok(())
}

fn validate_process(process: &Process) -> Result<()> {
    let args = process.args().as_deref().unwrap_or_default();
    ensure!(args.first().is_some_and(|name| !name.is_empty()), "process.args names no command");
    ensure!(args.iter().all(|arg| !arg.contains('\0')), "process.args holds a NUL byte");
    ensure!(process.cwd().is_absolute(), "process.cwd {:?} is not absolute", process.cwd());
    for (index, entry) in process.env().iter().flatten().enumerate() {
        // The value may be a secret, so the message gives only the place.
        let is_valid = entry.find('=').is_some_and(|at| at > 0) && !entry.contains('\0');
        ensure!(is_valid, "process.env[{index}] is not of the form NAME=value");
    }
    // To the kernel, the largest id means "stay root".
    let user = process.user();
    let mut ids = user.additional_gids().iter().flatten().copied().chain([user.uid(), user.gid()]);
    ensure!(ids.all(|id| id != u32::MAX), "process.user has the id {}", u32::MAX);
    if let Some(profile) = process.apparmor_profile().as_deref()
        && !matches!(profile, "" | "unconfined")
        && !apparmor_is_enabled()
    {
        bail!("process.apparmorProfile is {profile:?}, but the host has no AppArmor");
    }
    Ok(())
}

pub fn apparmor_is_enabled() -> bool {
    libcontainer::apparmor::is_enabled().unwrap_or(false)
}

/// The OCI features document. Engines enable what it lists, so it lists only what works.
pub fn features() -> Value {
    json!({
        "ociVersionMin": "1.0.0",
        "ociVersionMax": "1.3.0",
        "hooks": Stage::ALL.map(Stage::name),
        "mountOptions": MountOptions::known().collect::<Vec<_>>(),
        "linux": {
            "namespaces": ["cgroup", "ipc", "mount", "network", "pid", "time", "user", "uts"],
            "cgroup": {"v1": true, "v2": true, "systemd": false, "systemdUser": false, "rdma": true},
            "seccomp": {"enabled": true},
            "apparmor": {"enabled": true},
            "selinux": {"enabled": false},
            "intelRdt": {"enabled": false},
            "mountExtensions": {"idmap": {"enabled": false}},
            "netDevices": {"enabled": false},
        },
    })
}
