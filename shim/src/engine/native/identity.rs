//! A process's user, groups, capabilities and keyring.

use std::ffi::CString;

use anyhow::{Context, Result};
use libcontainer::capabilities::CapabilityExt;
use nix::unistd::{Gid, Uid, setgid, setgroups, setuid};
use oci_spec::runtime::{Capabilities, LinuxCapabilities, Process};
use rustix::io::Errno;
use rustix::process::{
    DumpableBehavior, Signal, getgroups, set_dumpable_behavior, set_parent_process_death_signal,
};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use crate::engine::Subject;
use crate::sys;

/// Becomes root of the user namespace just entered, so that new files have an owner in it.
pub fn become_root() -> Result<()> {
    set_ids(0, 0).and_then(|()| forbid_dumps())
}

/// Keeps others out of the caller's memory and descriptors.
pub fn forbid_dumps() -> Result<()> {
    Ok(set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
}

/// [`forbid_dumps`], and has the caller die with its parent. The kernel resets both at a change of
/// ids, and on entering a user namespace of another owner.
pub fn protect_process() -> Result<()> {
    forbid_dumps()?;
    Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
}

/// Sets the supplementary groups. Returns a warning if a user namespace forbids that, where runc too
/// leaves the process with none.
pub fn set_groups(process: &Process) -> Result<Option<String>> {
    let groups = process.user().additional_gids().iter().flatten();
    let groups = Vec::from_iter(groups.map(|&gid| Gid::from_raw(gid)));
    match setgroups(&groups) {
        Err(nix::Error::EPERM) if getgroups()?.is_empty() => Ok((!groups.is_empty())
            .then(|| "ignoring additionalGids: the user namespace denies setgroups".to_owned())),
        result => result.map(|()| None).context("set the supplementary groups"),
    }
}

/// A set that the spec leaves out is empty.
fn capabilities(process: &Process, pick: fn(&LinuxCapabilities) -> &Option<Capabilities>) -> u64 {
    let names = process.capabilities().iter().flat_map(pick).flatten();
    names.fold(0, |bits, name| bits | name.to_cap().bitmask())
}

/// Takes on the process's ids and capabilities, for good. `known` are those that the kernel has.
/// Returns warnings.
pub fn assume(process: &Process, known: u64) -> Result<Vec<String>> {
    let set = |pick| CapabilitySet::from_bits_retain(capabilities(process, pick) & known);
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
    // Specs in the wild list ambient capabilities that are not inheritable, and runc warns.
    let raise = |capability: CapabilitySet| {
        let error = thread::configure_capability_in_ambient_set(capability, true).err()?;
        Some(format!("ambient {capability:?} was not raised: {error}"))
    };
    Ok(set(LinuxCapabilities::ambient).iter().filter_map(raise).collect())
}

/// Returns the capabilities that this kernel has, which may be more or fewer than berth can name.
pub fn narrow_bounding_set(process: &Process) -> Result<u64> {
    let unwanted = !capabilities(process, LinuxCapabilities::bounding);
    let mut known = 0;
    for bit in (0..64).map(|index| 1 << index) {
        let capability = CapabilitySet::from_bits_retain(bit);
        let result = match unwanted & bit {
            0 => thread::capability_is_in_bounding_set(capability).map(drop),
            _ => thread::remove_capability_from_bounding_set(capability),
        };
        match result {
            Err(Errno::INVAL) if known != 0 => break,
            result => result.context("narrow the bounding set")?,
        }
        known |= bit;
    }
    Ok(known)
}

/// With CAP_SETGID and CAP_SETUID, these set the real and the saved ids too.
fn set_ids(uid: u32, gid: u32) -> Result<()> {
    setgid(Gid::from_raw(gid)).with_context(|| format!("become group {gid}"))?;
    setuid(Uid::from_raw(uid)).with_context(|| format!("become user {uid}"))
}

/// Gives the container a session keyring of its own, in place of the daemon's.
pub fn join_keyring(subject: &Subject, permissions: Option<u32>) -> Result<()> {
    if subject.record.no_new_keyring {
        return Ok(());
    }
    let name = CString::new(format!("_ses.{}", subject.record.id))?;
    match sys::join_keyring(&name, permissions) {
        Err(error) if error.raw_os_error() == Some(libc::ENOSYS) => Ok(()),
        result => result.context("join the session keyring"),
    }
}
