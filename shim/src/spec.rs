//! OCI JSON into oci-spec's types, without letting a field slip through unseen.

use berth_config::Quoted;
use berth_hooks::RawSpec;
use oci_spec::runtime::{Capability, LinuxResources, Spec};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_ignored::Path;
use serde_json::Value;

use crate::fault::{Fault, Kind, unsupported};

/// What messages call an exec's process.
pub const EXEC: &str = "the exec's process";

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
pub fn reread(raw: &RawSpec) -> Result<Spec, Fault> {
    typed(raw.value(), "config.json").map(|(spec, _)| spec)
}

/// Its `linux.resources`.
pub fn resources(spec: &Spec) -> Option<&LinuxResources> {
    spec.linux().as_ref()?.resources().as_ref()
}

/// The JSON of a part of a spec that comes alone: an exec's process, or an update's resources.
pub fn parse(json: &str, name: &str) -> Result<Value, Fault> {
    serde_json::from_str(json).map(Value::Object).map_err(|error| invalid(name, &error))
}

/// Such a part, typed.
pub fn part<T: DeserializeOwned>(value: &Value, name: &str) -> Result<T, Fault> {
    let (part, unknown) = typed(value, name)?;
    unknown.first().map_or(Ok(part), |field| Err(refuse(name, field)))
}

/// The value, and the path of each field that `T` has no place for.
fn typed<T: DeserializeOwned>(value: &Value, name: &str) -> Result<(T, Vec<Vec<String>>), Fault> {
    let read = |value: &Value| {
        let mut unknown = Vec::new();
        let typed = serde_ignored::deserialize(value, |path| unknown.push(segments(&path)))?;
        Ok((typed, unknown))
    };
    let mended = |_: serde_json::Error| {
        let mut value = value.clone();
        mend("", &mut value);
        read(&value)
    };
    read(value).or_else(mended).map_err(|error| invalid(name, &error))
}

/// Rewrites what is valid in a spec but not to oci-spec.
fn mend(key: &str, value: &mut Value) {
    match (key, value) {
        ("annotations" | "sysctl" | "unified", _) => {}
        ("capabilities", Value::Object(sets)) => {
            // The specification asks for a warning. Leaving one out can only confine more.
            let is_known = |name: &Value| {
                let known = Capability::deserialize(name);
                known
                    .inspect_err(|_| log::warn!("passing over the unknown capability {name}"))
                    .is_ok()
            };
            sets.values_mut().filter_map(Value::as_array_mut).for_each(|set| set.retain(is_known));
        }
        ("flags", Value::String(flag)) if flag == "SCHED_FLAG_RESET_ON_FORK" => {
            *flag = "SCHED_RESET_ON_FORK".to_owned();
        }
        ("flags", Value::String(flag)) if flag == "SCHED_FLAG_DL_OVERRUN" => {
            *flag = "SCHED_FLAG_D_L_OVERRUN".to_owned();
        }
        // A huge page limit is unsigned.
        ("limit", limit) if limit.is_u64() && !limit.is_i64() => *limit = i64::MAX.into(),
        (_, Value::Object(fields)) => fields.iter_mut().for_each(|(key, value)| mend(key, value)),
        (_, Value::Array(items)) => items.iter_mut().for_each(|item| mend(key, item)),
        _ => {}
    }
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
    fn fuzz_a_part_is_read_or_refused_as_an_invalid_argument() {
        let samples = [
            r#"{"cwd":"/","user":{"uid":1},"capabilities":{"bounding":["CAP_KILL","CAP_X"]}}"#,
            r#"{"cwd":"/","user":{},"scheduler":{"policy":"SCHED_RR","flags":["SCHED_FLAG_DL_OVERRUN"]}}"#,
        ];
        crate::fuzz::fuzz(&samples, |_, text| {
            let read =
                parse(text, EXEC).and_then(|it| part::<oci_spec::runtime::Process>(&it, EXEC));
            assert!(read.err().is_none_or(|fault| fault.kind == Kind::InvalidArgument));
        });
    }

    #[test]
    fn an_unknown_field_inside_a_section_is_refused_by_name() {
        let fault = check_json(r#"{"mounts": [{"destination": "/a", "shiny": 1}]}"#).unwrap_err();
        assert!(fault.message.contains(r#"the field "mounts.0.shiny""#), "{fault}");
    }

    #[test]
    fn what_oci_spec_misspells_or_does_not_know_is_still_read() {
        let json = r#"{"cwd": "/", "user": {}, "capabilities": {"bounding": ["CAP_KILL", "CAP_FUTURE"]},
            "scheduler": {"policy": "SCHED_OTHER", "flags": ["SCHED_FLAG_RESET_ON_FORK", "SCHED_FLAG_DL_OVERRUN"]}}"#;
        let process: oci_spec::runtime::Process = part(&parse(json, EXEC).unwrap(), EXEC).unwrap();
        assert_eq!(
            process.capabilities().clone().unwrap().bounding().clone(),
            Some([Capability::Kill].into())
        );
        assert_eq!(process.scheduler().clone().unwrap().flags().clone().unwrap().len(), 2);
    }

    #[test]
    fn a_top_level_extension_is_passed_over() {
        assert!(check_json(r#"{"ociVersion": "1.0.2", "x.vendor": {"a": 1}}"#).is_ok());
    }
}
