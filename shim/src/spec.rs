//! OCI JSON into oci-spec's types, without letting a field slip through unseen.

use anyhow::Result;
use berth_config::Quoted;
use berth_hooks::RawSpec;
use oci_spec::runtime::Spec;
use serde::de::DeserializeOwned;
use serde_ignored::Path;
use serde_json::Value;

use crate::fault::{Fault, Kind, unsupported};

/// A container's spec. An unknown field at the top is a vendor's extension, which the runtime
/// specification tells us to pass over, so it is only logged. One further in may be a protection
/// from a newer specification, and is refused.
pub fn check(raw: &RawSpec) -> Result<Spec, Fault> {
    let (spec, unknown) = typed(raw.value(), "config.json")?;
    for field in unknown {
        match field.as_slice() {
            [extension] => log::warn!("config.json: passing over {}", Quoted::new(extension)),
            _ => return Err(refuse("config.json", &field)),
        }
    }
    Ok(spec)
}

/// A spec that [`check`] has already accepted.
pub fn reread(raw: &RawSpec) -> Result<Spec> {
    Ok(serde::Deserialize::deserialize(raw.value())?)
}

/// A part of a spec that comes alone: an exec's process, or an update's resources.
pub fn part<T: DeserializeOwned>(json: &str, name: &str) -> Result<T, Fault> {
    let value = serde_json::from_str(json).map_err(|error| invalid(name, &error))?;
    let (part, unknown) = typed(&value, name)?;
    unknown.first().map_or(Ok(part), |field| Err(refuse(name, field)))
}

/// The value, and the path of each field that `T` has no place for.
fn typed<T: DeserializeOwned>(value: &Value, name: &str) -> Result<(T, Vec<Vec<String>>), Fault> {
    let mut unknown = Vec::new();
    let typed = serde_ignored::deserialize(value, |path| unknown.push(segments(&path)));
    Ok((typed.map_err(|error| invalid(name, &error))?, unknown))
}

fn segments(path: &Path<'_>) -> Vec<String> {
    match path {
        Path::Root => Vec::new(),
        Path::Seq { parent, index } => [segments(parent), vec![index.to_string()]].concat(),
        Path::Map { parent, key } => [segments(parent), vec![key.clone()]].concat(),
        Path::Some { parent }
        | Path::NewtypeStruct { parent }
        | Path::NewtypeVariant { parent } => segments(parent),
    }
}

fn invalid(name: &str, error: &serde_json::Error) -> Fault {
    Kind::InvalidArgument.because(format_args!("{name}: {error}"))
}

fn refuse(name: &str, field: &[String]) -> Fault {
    unsupported(format_args!("the field {} in {name}", Quoted::new(&field.join("."))))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check_json(json: &str) -> Result<Spec, Fault> {
        check(&RawSpec::parse(json.as_bytes()).unwrap())
    }

    #[test]
    fn an_unknown_field_inside_a_section_is_refused_by_name() {
        let fault = check_json(r#"{"mounts": [{"destination": "/a", "shiny": 1}]}"#).unwrap_err();
        assert!(fault.message.contains(r#"the field "mounts.0.shiny""#), "{fault}");
    }

    #[test]
    fn a_top_level_extension_is_passed_over() {
        assert!(check_json(r#"{"ociVersion": "1.0.2", "x.vendor": {"a": 1}}"#).is_ok());
    }
}
