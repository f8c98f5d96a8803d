//! What the native engine supports, and its checks of a spec. They run before anything on the host
//! changes.

use std::io::ErrorKind;

use anyhow::{Context, Result, bail, ensure};
use libcontainer::validator::Validator;
use oci_spec::runtime::{Hooks, LinuxNamespaceType, Process, Spec};
use serde_json::{Value, json};

use super::rootfs::{self, MountOptions};
use super::{namespaces, seccomp};
use crate::hooks::Stage;
use crate::validate::{first_true, is_set, process_and_linux};

/// mount_setattr(2) is the newest system call that the engine requires.
const MIN_KERNEL_VERSION: (u32, u32) = (5, 12);

/// The first feature that `spec` needs and the native engine does not support.
pub fn unsupported_feature(spec: &Spec) -> Option<&'static str> {
    let (process, linux) = process_and_linux(spec).ok()?;
    let mounts = || spec.mounts().iter().flatten();
    let has_option = |name: &str| {
        mounts().flat_map(|mount| mount.options()).flatten().any(|option| option == name)
    };
    let has_new_mount_namespace = linux.namespaces().iter().flatten().any(|namespace| {
        namespace.typ() == LinuxNamespaceType::Mount && namespaces::path(namespace).is_none()
    });
    let has_start_hooks =
        spec.hooks().iter().flat_map(Hooks::start_container).flatten().count() > 0;
    let mut annotations = spec.annotations().iter().flatten().map(|(key, _)| key);
    first_true([
        ("a kernel before 5.12", kernel_is_too_old()),
        ("support for a containerd that runs in a user namespace", is_in_user_namespace()),
        ("a container without a new mount namespace", !has_new_mount_namespace),
        ("the mount option tmpcopyup", has_option("tmpcopyup")),
        ("the mount option remount", has_option("remount")),
        ("process.selinuxLabel", is_set(process.selinux_label())),
        ("linux.mountLabel", is_set(linux.mount_label())),
        ("linux.intelRdt", linux.intel_rdt().is_some()),
        ("linux.netDevices", linux.net_devices().as_ref().is_some_and(|all| !all.is_empty())),
        (
            "org.systemd.property annotations",
            annotations.any(|key| key.starts_with("org.systemd.property.")),
        ),
    ])
    .or_else(|| seccomp::unsupported_feature(linux.seccomp().as_ref()?, has_start_hooks))
}

/// In a user namespace, a runtime may not create device nodes or filter devices, and setgroups(2)
/// may be denied.
fn is_in_user_namespace() -> bool {
    /// `PROC_USER_INIT_INO`, the fixed inode number of the initial user namespace.
    const INITIAL: u64 = 0xefff_fffd;
    rustix::fs::stat("/proc/self/ns/user").is_ok_and(|namespace| namespace.st_ino != INITIAL)
}

/// Whether the kernel is older than the native engine needs.
pub fn kernel_is_too_old() -> bool {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(str::parse::<u32>);
    matches!((numbers.next(), numbers.next()), (Some(Ok(major)), Some(Ok(minor))) if (major, minor) < MIN_KERNEL_VERSION)
}

/// Refuses a spec that would fail halfway through the create, or would yield an unsafe container.
pub fn validate(spec: &Spec) -> Result<()> {
    let (process, linux) = process_and_linux(spec)?;
    validate_process(process)?;
    Validator::validate_spec(spec)?;
    namespaces::validate(spec, linux)?;
    rootfs::root_propagation(linux)?;
    for mount in spec.mounts().iter().flatten() {
        let options = MountOptions::parse(mount)?;
        if options.idmap.is_some() {
            rootfs::own_mappings(mount, linux)
                .with_context(|| format!("mount {:?}", mount.destination()))?;
        }
        if let Some(ignored) = options.ignored_options(mount) {
            log::warn!("mount {:?}: ignoring {ignored}", mount.destination());
        }
    }
    linux.seccomp().iter().try_for_each(seccomp::validate).context("linux.seccomp")?;
    for (key, _) in linux.sysctl().iter().flatten() {
        ensure!(!key.replace('/', ".").contains(".."), "sysctl {key:?} is not a valid name");
    }
    Ok(())
}

/// Checks the `process` of init or of an exec.
pub fn validate_process(process: &Process) -> Result<()> {
    ensure!(
        !is_set(process.selinux_label()),
        "process.selinuxLabel needs a container that has one"
    );
    apparmor_profile(process).map(drop)
}

/// The AppArmor profile to apply. On a host without AppArmor, `unconfined` is ignored and any other
/// profile is an error.
pub fn apparmor_profile(process: &Process) -> Result<Option<&str>> {
    let Some(profile) = process.apparmor_profile().as_deref() else { return Ok(None) };
    let is_enabled = match libcontainer::apparmor::is_enabled() {
        Err(error) if error.kind() == ErrorKind::NotFound => false,
        result => result.context("find out whether the host has AppArmor")?,
    };
    if !is_enabled && profile != "unconfined" {
        bail!("process.apparmorProfile is {profile:?}, but the host has no AppArmor");
    }
    Ok(is_enabled.then_some(profile))
}

/// The OCI features document of this engine alone.
pub fn features() -> Value {
    json!({
        "ociVersionMin": "1.0.0",
        "ociVersionMax": "1.3.0",
        "hooks": Stage::ALL.map(Stage::name),
        "mountOptions": MountOptions::known_options().collect::<Vec<_>>(),
        "linux": {
            "namespaces": ["cgroup", "ipc", "mount", "network", "pid", "time", "user", "uts"],
            "cgroup": {"v1": true, "v2": true, "systemd": true, "systemdUser": false, "rdma": true},
            "seccomp": {"enabled": true},
            "apparmor": {"enabled": true},
            "selinux": {"enabled": false},
            "intelRdt": {"enabled": false},
            "mountExtensions": {"idmap": {"enabled": true}},
            "netDevices": {"enabled": false},
        },
    })
}
