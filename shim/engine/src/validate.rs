//! The checks of a spec that apply to both engines.

use anyhow::{Context, Result, ensure};
use oci_spec::runtime::{Linux, Process, Spec};

use crate::error::Error;

/// The `process` and `linux` objects, which every spec must have.
pub fn process_and_linux(spec: &Spec) -> Result<(&Process, &Linux)> {
    let process = spec.process().as_ref().context("config.json has no process")?;
    Ok((process, spec.linux().as_ref().context("config.json has no linux section")?))
}

/// Checks a container's spec.
pub fn check(spec: &Spec) -> Result<(), Error> {
    check_process(process_and_linux(spec).map_err(Error::invalid_because)?.0)?;
    // runc would use the bundle itself as the root filesystem (`CreateLibcontainerConfig`).
    let root = spec.root().as_ref().filter(|root| !root.path().as_os_str().is_empty());
    root.map(drop).ok_or_else(|| Error::invalid("root.path is missing"))
}

/// Checks the `process` of init or of an exec.
pub fn check_process(process: &Process) -> Result<(), Error> {
    validate_process(process).map_err(Error::invalid_because)
}

/// Whether an optional string is present and not empty.
pub fn is_set(text: &Option<String>) -> bool {
    text.as_ref().is_some_and(|text| !text.is_empty())
}

/// The first name whose condition holds.
pub fn first_true<const N: usize>(conditions: [(&'static str, bool); N]) -> Option<&'static str> {
    conditions.into_iter().find_map(|(name, holds)| holds.then_some(name))
}

fn validate_process(process: &Process) -> Result<()> {
    let args = process.args().as_deref().unwrap_or_default();
    ensure!(args.first().is_some_and(|name| !name.is_empty()), "process.args names no command");
    ensure!(args.iter().all(|arg| !arg.contains('\0')), "process.args contains a NUL byte");
    ensure!(process.cwd().is_absolute(), "process.cwd {:?} is not absolute", process.cwd());
    for (index, entry) in process.env().iter().flatten().enumerate() {
        // The value may be a secret, so the message gives only the index.
        let is_valid = entry.find('=').is_some_and(|at| at > 0) && !entry.contains('\0');
        ensure!(is_valid, "process.env[{index}] is not of the form NAME=value");
    }
    // To setresuid(2) and setresgid(2), -1 means "leave unchanged", which here would mean root.
    let user = process.user();
    let mut ids = user.additional_gids().iter().flatten().copied().chain([user.uid(), user.gid()]);
    ensure!(ids.all(|id| id != u32::MAX), "process.user has the id {}", u32::MAX);
    Ok(())
}
