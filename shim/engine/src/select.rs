//! Choosing the engine for a container, and the OCI features document that follows from the choice.

use std::path::PathBuf;

use berth_config::settings::Engine as Choice;
use serde_json::Value;

use crate::delegate::{self, Delegate};
use crate::error::Error;
use crate::interface::Engine;
use crate::native::{self, Native};
use crate::options::RuncOptions;
use crate::record::Record;
use crate::runtime_binary::{installed_runtime, locate};
use crate::spec::CheckedSpec;
use crate::validate::{self, first_true};

/// The keys under `linux` in the features document that are supported only by delegating.
const DELEGATED_FEATURES: [&str; 3] = ["selinux", "intelRdt", "netDevices"];

/// The engine that a container's record names.
pub fn of(record: &Record) -> Box<dyn Engine> {
    match &record.runtime {
        Some(runtime) => Box::new(Delegate::new(runtime.clone())),
        None => Box::new(Native::default()),
    }
}

/// Returns the OCI runtime to which container `id` is delegated, or `None` for the native engine.
/// Fails if the spec is invalid, or needs a runtime that is forbidden or not installed.
pub fn select(
    choice: &Choice,
    options: &RuncOptions,
    id: &str,
    spec: &CheckedSpec,
    restores: bool,
) -> Result<Option<PathBuf>, Error> {
    let (spec, unknown) = (&spec.spec, spec.unknown.as_deref());
    validate::check(spec)?;
    let unsupported = unknown.or_else(|| {
        first_true([
            ("the runtime option BinaryName", !options.binary_name.is_empty()),
            ("the runtime option NoPivotRoot", options.no_pivot_root),
            ("restoring a checkpoint", restores),
        ])
    });
    let unsupported = unsupported.or_else(|| native::unsupported_feature(spec));
    let refuse = |unsupported, advice| {
        Error::invalid(format_args!("the native engine lacks {unsupported}, {advice}"))
    };
    let runtime = match (choice, requested_runtime(choice, options), unsupported) {
        (Choice::Native, _, Some(unsupported)) => {
            return Err(refuse(unsupported, "and engine = \"native\" forbids delegating"));
        }
        (_, Some(name), _) => locate(name)?,
        (_, None, Some(unsupported)) => installed_runtime()
            .ok_or_else(|| refuse(unsupported, "which needs runc or crun on containerd's PATH"))?,
        (_, None, None) => {
            return native::validate(spec).map(|()| None).map_err(Error::invalid_because);
        }
    };
    if let Some(unsupported) =
        unsupported.filter(|_| unknown.is_some() || requested_runtime(choice, options).is_none())
    {
        // The runtime may not understand it either, and ignore it silently.
        let level = if unknown.is_some() { log::Level::Warn } else { log::Level::Info };
        let runtime = runtime.display();
        log::log!(level, "{id} is delegated to {runtime}: the native engine lacks {unsupported}");
    }
    Ok(Some(runtime))
}

/// The OCI features document. Container managers enable what it lists, so it lists only what works.
pub fn features(choice: &Choice, options: &RuncOptions) -> Result<Value, Error> {
    let mut features = native::features();
    if *choice == Choice::Native {
        return Ok(features);
    }
    if let Some(name) = requested_runtime(choice, options) {
        return Ok(delegate::features(&locate(name)?)?);
    }
    match installed_runtime().and_then(|runtime| delegate::features(&runtime).ok()) {
        Some(runtime_features) if native::kernel_is_too_old() => features = runtime_features,
        Some(runtime_features) => {
            for name in DELEGATED_FEATURES
                .into_iter()
                .filter(|name| !runtime_features["linux"][name].is_null())
            {
                features["linux"][name] = runtime_features["linux"][name].clone();
            }
        }
        None => {}
    }
    Ok(features)
}

/// The runtime that the option `BinaryName`, or else the `engine` setting, names.
fn requested_runtime<'a>(choice: &'a Choice, options: &'a RuncOptions) -> Option<&'a str> {
    match (options.binary_name.as_str(), choice) {
        ("", Choice::Runtime(name)) => Some(name),
        ("", Choice::Auto | Choice::Native) => None,
        (name, _) => Some(name),
    }
}
