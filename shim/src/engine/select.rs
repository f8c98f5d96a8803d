//! Which engine a container gets, and what that lets berth advertise.

use std::path::PathBuf;

use anyhow::Result;
use berth_config::Engine as Choice;
use oci_spec::runtime::Spec;
use serde_json::Value;

use super::validate::{self, first, invalid};
use super::{delegate, native};
use crate::fault::{Fault, Kind};
use crate::options::Options;
use crate::program::locate;

/// What `auto` delegates to, in order of preference.
const RUNTIMES: [&str; 2] = ["runc", "crun"];
/// Features that the native engine lacks, and a container can have by being delegated.
const DELEGATED_FEATURES: [&str; 4] = ["selinux", "intelRdt", "netDevices", "mountExtensions"];

/// What a create needs of an engine.
pub struct Needs<'a> {
    pub id: &'a str,
    pub spec: &'a Spec,
    /// What berth did not understand in the spec.
    pub unknown: Option<&'a str>,
    pub options: &'a Options,
    pub restores: bool,
}

/// The OCI runtime to delegate to, or `None` for the native engine. Fails unless that engine
/// honours all that is needed.
pub fn select(choice: &Choice, needs: &Needs<'_>) -> Result<Option<PathBuf>, Fault> {
    let Needs { id, spec, unknown, options, restores } = *needs;
    validate::check(spec)?;
    let lack = unknown.or_else(|| {
        first([
            ("the runtime option BinaryName", !options.binary_name.is_empty()),
            ("the runtime option NoPivotRoot", options.no_pivot_root),
            ("restoring a checkpoint", restores),
        ])
    });
    let lack = lack.or_else(|| native::lacks(spec));
    let refuse = |lack, advice| {
        Kind::InvalidArgument.because(format_args!("the native engine lacks {lack}, {advice}"))
    };
    let runtime = match (choice, named(choice, options), lack) {
        (Choice::Native, _, Some(lack)) => {
            return Err(refuse(lack, "and engine = \"native\" forbids delegating"));
        }
        (_, Some(name), _) => locate(name)?,
        (_, None, Some(lack)) => installed()
            .ok_or_else(|| refuse(lack, "which needs runc or crun on containerd's PATH"))?,
        (_, None, None) => return native::validate(spec).map(|()| None).map_err(invalid),
    };
    if let Some(lack) = lack.filter(|_| unknown.is_some() || named(choice, options).is_none()) {
        // The runtime may not understand it either, and ignore it without a word.
        let level = if unknown.is_some() { log::Level::Warn } else { log::Level::Info };
        let runtime = runtime.display();
        log::log!(level, "{id} is delegated to {runtime}: the native engine lacks {lack}");
    }
    Ok(Some(runtime))
}

/// The OCI features document. Engines enable what it lists, so it lists only what works.
pub fn features(choice: &Choice, options: &Options) -> Result<Value> {
    let mut features = native::features();
    if *choice == Choice::Native {
        return Ok(features);
    }
    if let Some(name) = named(choice, options) {
        return delegate::features(&locate(name)?);
    }
    match installed().and_then(|runtime| delegate::features(&runtime).ok()) {
        Some(theirs) if native::kernel_is_too_old() => features = theirs,
        Some(theirs) => {
            for name in
                DELEGATED_FEATURES.into_iter().filter(|name| !theirs["linux"][name].is_null())
            {
                features["linux"][name] = theirs["linux"][name].clone();
            }
        }
        None => {}
    }
    Ok(features)
}

/// The runtime that the options, or else the settings, ask for.
fn named<'a>(choice: &'a Choice, options: &'a Options) -> Option<&'a str> {
    match (options.binary_name.as_str(), choice) {
        ("", Choice::Runtime(name)) => Some(name),
        ("", Choice::Auto | Choice::Native) => None,
        (name, _) => Some(name),
    }
}

/// The runtime to which `auto` delegates.
pub fn installed() -> Option<PathBuf> {
    RUNTIMES.into_iter().find_map(|name| locate(name).ok())
}
