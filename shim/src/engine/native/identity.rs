//! A process's user, groups, capabilities and keyring.

use std::ffi::CString;

use anyhow::{Context, Result};
use libcontainer::capabilities::CapabilityExt;
use nix::unistd::{Gid, Uid, setgroups, setresgid, setresuid};
use oci_spec::runtime::{Capabilities, LinuxCapabilities, Process};
use rustix::io::Errno;
use rustix::process::{DumpableBehavior, getgroups, set_dumpable_behavior};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use crate::engine::Subject;
use crate::sys;

/// Becomes root of the user namespace just entered, so that new files have an owner in it.
pub fn become_root() -> Result<()> {
    set_ids(0, 0)
}

/// Takes on the process's identity, for good. A set of capabilities that the spec leaves out is
/// empty. Returns warnings.
pub fn assume(process: &Process) -> Result<Vec<String>> {
    let set = |pick: fn(&LinuxCapabilities) -> &Option<Capabilities>| {
        let names = process.capabilities().iter().flat_map(pick).flatten();
        names.fold(0, |bits, name| bits | name.to_cap().bitmask())
    };
    let known = drop_from_bounding_set(!set(LinuxCapabilities::bounding))?;
    let set = |pick| CapabilitySet::from_bits_retain(set(pick) & known);

    let user = process.user();
    let groups: Vec<_> =
        user.additional_gids().iter().flatten().map(|&gid| Gid::from_raw(gid)).collect();
    // Some user namespaces forbid the call, even when it would change nothing.
    if !groups.is_empty() || !getgroups()?.is_empty() {
        setgroups(&groups).context("set the supplementary groups")?;
    }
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
fn drop_from_bounding_set(unwanted: u64) -> Result<u64> {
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

fn set_ids(uid: u32, gid: u32) -> Result<()> {
    let (user, group) = (Uid::from_raw(uid), Gid::from_raw(gid));
    setresgid(group, group, group).with_context(|| format!("become group {gid}"))?;
    setresuid(user, user, user).with_context(|| format!("become user {uid}"))?;
    // A change of ids resets this to what fs.suid_dumpable says.
    Ok(set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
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
