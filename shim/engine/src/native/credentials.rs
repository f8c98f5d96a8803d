//! A process's credentials: user, groups, capabilities and session keyring.
//!
//! The system calls change only the calling thread, which is the only one.

use std::ffi::CString;

use anyhow::{Context, Result};
use libcontainer::capabilities::CapabilityExt;
use oci_spec::runtime::{Capabilities, LinuxCapabilities, Process};
use rustix::io::Errno;
use rustix::process::{
    DumpableBehavior, Gid, Signal, Uid, getgroups, set_dumpable_behavior,
    set_parent_process_death_signal,
};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use crate::container::Container;

/// Becomes root of the user namespace just entered, so that new files have an owner in it.
pub fn become_root() -> Result<()> {
    set_ids(0, 0).and_then(|()| set_not_dumpable())
}

/// Denies other processes ptrace access, and with it /proc/PID/mem and /proc/PID/fd ("Ptrace access
/// mode checking" in ptrace(2)).
pub fn set_not_dumpable() -> Result<()> {
    Ok(set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
}

/// Calls [`set_not_dumpable`] and sets the parent-death signal to SIGKILL. The kernel resets both
/// at a change of ids (prctl(2)), and on entering a user namespace of another owner.
pub fn protect_process() -> Result<()> {
    set_not_dumpable()?;
    Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
}

/// Sets the supplementary groups. Returns a warning if a user namespace denies setgroups(2). runc's
/// `setupUser` skips the groups there too.
pub fn set_groups(process: &Process) -> Result<Option<String>> {
    let groups = process.user().additional_gids().iter().flatten();
    let groups = Vec::from_iter(groups.map(|&gid| Gid::from_raw_unchecked(gid)));
    match thread::set_thread_groups(&groups) {
        Err(Errno::PERM) if getgroups()?.is_empty() => Ok((!groups.is_empty())
            .then(|| "ignoring additionalGids: the user namespace denies setgroups".to_owned())),
        result => result.map(|()| None).context("set the supplementary groups"),
    }
}

/// One capability set as a bit mask. A set that the spec leaves out is empty.
fn capabilities(
    process: &Process,
    select_set: fn(&LinuxCapabilities) -> &Option<Capabilities>,
) -> u64 {
    let names = process.capabilities().iter().flat_map(select_set).flatten();
    names.fold(0, |bits, name| bits | name.to_cap().bitmask())
}

/// Switches to the process's ids and capabilities, irreversibly. `supported` are the capabilities
/// that the kernel has. Returns warnings.
pub fn switch_user(process: &Process, supported: u64) -> Result<Vec<String>> {
    let set =
        |select_set| CapabilitySet::from_bits_retain(capabilities(process, select_set) & supported);
    let user = process.user();
    thread::set_keep_capabilities(true)?;
    set_ids(user.uid(), user.gid())?;
    thread::set_keep_capabilities(false)?;

    let sets = CapabilitySets {
        effective: set(LinuxCapabilities::effective),
        permitted: set(LinuxCapabilities::permitted),
        inheritable: set(LinuxCapabilities::inheritable),
    };
    thread::set_capabilities(None, sets).context("set process.capabilities")?;
    thread::clear_ambient_capability_set()?;
    // Real specs list ambient capabilities that are not inheritable, which the kernel refuses. runc
    // only warns (`Caps.ApplyCaps`).
    let raise = |capability: CapabilitySet| {
        let error = thread::configure_capability_in_ambient_set(capability, true).err()?;
        Some(format!("ambient {capability:?} was not raised: {error}"))
    };
    Ok(set(LinuxCapabilities::ambient).iter().filter_map(raise).collect())
}

/// Drops from the bounding set what the spec does not list. Returns the capabilities that this
/// kernel has, which may be more or fewer than berth knows by name.
pub fn apply_bounding_set(process: &Process) -> Result<u64> {
    let unwanted = !capabilities(process, LinuxCapabilities::bounding);
    let mut supported = 0;
    for bit in (0..64).map(|index| 1 << index) {
        let capability = CapabilitySet::from_bits_retain(bit);
        let result = match unwanted & bit {
            0 => thread::capability_is_in_bounding_set(capability).map(drop),
            _ => thread::remove_capability_from_bounding_set(capability),
        };
        match result {
            Err(Errno::INVAL) if supported != 0 => break,
            result => result.context("drop capabilities from the bounding set")?,
        }
        supported |= bit;
    }
    Ok(supported)
}

/// With CAP_SETGID and CAP_SETUID, setgid(2) and setuid(2) set the real and the saved ids too.
fn set_ids(uid: u32, gid: u32) -> Result<()> {
    thread::set_thread_gid(Gid::from_raw_unchecked(gid))
        .with_context(|| format!("become group {gid}"))?;
    thread::set_thread_uid(Uid::from_raw_unchecked(uid))
        .with_context(|| format!("become user {uid}"))
}

/// Joins the container's session keyring, or creates it, in place of the one inherited from
/// containerd. The name is the one that runc uses (`getSessionRingParams`).
pub fn join_keyring(container: &Container, permissions: Option<u32>) -> Result<()> {
    if container.record.no_new_keyring {
        return Ok(());
    }
    let name = CString::new(format!("_ses.{}", container.record.id))?;
    match berth_sys::attributes::join_keyring(&name, permissions) {
        Err(error) if error.raw_os_error() == Some(libc::ENOSYS) => Ok(()),
        result => result.context("join the session keyring"),
    }
}
