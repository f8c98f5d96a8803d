//! What is wrong with a spec whichever engine runs it.

use anyhow::{Context, Result, ensure};
use oci_spec::runtime::{Linux, Process, Spec};

use crate::fault::{Fault, Kind, describe};

/// The two sections that every spec must have.
pub fn sections(spec: &Spec) -> Result<(&Process, &Linux)> {
    let process = spec.process().as_ref().context("config.json has no process")?;
    Ok((process, spec.linux().as_ref().context("config.json has no linux section")?))
}

pub fn check(spec: &Spec) -> Result<(), Fault> {
    check_process(sections(spec).map_err(invalid)?.0)?;
    // runc would take the bundle itself for the root.
    let root = spec.root().as_ref().filter(|root| !root.path().as_os_str().is_empty());
    root.map(drop).ok_or_else(|| Kind::InvalidArgument.because("root.path is missing"))
}

/// The same for the process of init or of an exec.
pub fn check_process(process: &Process) -> Result<(), Fault> {
    validate_process(process).map_err(invalid)
}

pub fn invalid(error: anyhow::Error) -> Fault {
    Kind::InvalidArgument.because(describe(&error))
}

pub fn is_set(text: &Option<String>) -> bool {
    text.as_ref().is_some_and(|text| !text.is_empty())
}

/// The first name whose condition holds.
pub fn first<const N: usize>(conditions: [(&'static str, bool); N]) -> Option<&'static str> {
    conditions.into_iter().find_map(|(name, holds)| holds.then_some(name))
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
    Ok(())
}
