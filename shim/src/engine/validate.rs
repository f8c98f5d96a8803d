//! What is wrong with a spec whichever engine runs it, and the fields that no engine would honour.

use anyhow::{Context, Result, ensure};
use oci_spec::runtime::{Linux, Process, Spec};

use crate::fault::{Fault, Kind, describe, unsupported};

/// The two sections that every spec must have.
pub fn sections(spec: &Spec) -> Result<(&Process, &Linux)> {
    let process = spec.process().as_ref().context("config.json has no process")?;
    Ok((process, spec.linux().as_ref().context("config.json has no linux section")?))
}

#[allow(deprecated, reason = "a deprecated field is still not to be ignored")]
pub fn check(spec: &Spec) -> Result<(), Fault> {
    let (process, linux) = sections(spec).map_err(invalid)?;
    let personality = linux.personality().as_ref();
    refuse_first([
        ("the solaris section", spec.solaris().is_some()),
        ("the windows section", spec.windows().is_some()),
        ("the vm section", spec.vm().is_some()),
        ("the zos section", spec.zos().is_some()),
        ("top-level uidMappings", has_items(spec.uid_mappings())),
        ("top-level gidMappings", has_items(spec.gid_mappings())),
        ("linux.personality.flags", personality.is_some_and(|domain| has_items(domain.flags()))),
    ])?;
    check_process(process)?;
    validate_spec(spec).map_err(invalid)
}

/// The same for the process of init or of an exec.
pub fn check_process(process: &Process) -> Result<(), Fault> {
    refuse_first([
        ("process.commandLine", is_set(process.command_line())),
        ("process.user.username", is_set(process.user().username())),
    ])?;
    validate_process(process).map_err(invalid)
}

pub fn invalid(error: anyhow::Error) -> Fault {
    Kind::InvalidArgument.because(describe(&error))
}

pub fn is_set(text: &Option<String>) -> bool {
    text.as_ref().is_some_and(|text| !text.is_empty())
}

pub fn has_items<T>(list: &Option<Vec<T>>) -> bool {
    list.as_ref().is_some_and(|list| !list.is_empty())
}

/// The first name whose condition holds.
pub fn first<const N: usize>(conditions: [(&'static str, bool); N]) -> Option<&'static str> {
    conditions.into_iter().find_map(|(name, holds)| holds.then_some(name))
}

fn refuse_first<const N: usize>(fields: [(&'static str, bool); N]) -> Result<(), Fault> {
    first(fields).map_or(Ok(()), |field| Err(unsupported(field)))
}

fn validate_spec(spec: &Spec) -> Result<()> {
    ensure!(spec.version().starts_with("1."), "ociVersion {:?} is not 1.x", spec.version());
    let root = spec.root().as_ref().map(|root| root.path().as_os_str());
    ensure!(root.is_some_and(|path| !path.is_empty()), "root.path is missing");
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
    Ok(())
}
