//! Rewriting JSON so that oci-spec reads in it what runc would.
//!
//! oci-spec is stricter than Go about absent and `null` fields, and more lenient about names: it
//! would take `CAP_CAP_SYS_ADMIN` for a capability that runc does not grant.

use std::collections::BTreeSet;
use std::fmt::Arguments;

use berth_config::{CpuSet, Quoted};
use oci_spec::runtime::Capability;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::schema::{Schema, is_zero};

/// The names that oci-spec misspells: the specification's spelling, then oci-spec's.
const MISSPELT: [(&str, &str); 2] = [
    ("SCHED_FLAG_RESET_ON_FORK", "SCHED_RESET_ON_FORK"),
    ("SCHED_FLAG_DL_OVERRUN", "SCHED_FLAG_D_L_OVERRUN"),
];

/// What [`adapt`] left out of a document.
#[derive(Debug, Default)]
pub struct Omitted {
    /// What runc ignores too.
    pub ignored: BTreeSet<String>,
    /// Values that runc 1.4 refuses, and that a later runtime may know.
    pub unknown: Vec<String>,
}

/// Rewrites `value` for oci-spec, or returns `None` to leave it out. A value of the wrong JSON type
/// is returned unchanged, for oci-spec to refuse.
pub fn adapt(
    value: &Value,
    schema: &Schema,
    path: Arguments<'_>,
    omitted: &mut Omitted,
) -> Option<Value> {
    let name = || path.to_string().trim_start_matches('.').to_owned();
    let mut unknown = |text: &str| {
        omitted.unknown.push(format!("the value {} of {}", Quoted::new(text), name()));
        None
    };
    match (schema, value) {
        (Schema::Required(schema), _) => adapt(value, schema, path, omitted),
        (Schema::IgnoredIf(is_incomplete, _), _) if is_incomplete(value) => {
            omitted.ignored.insert(format!("the incomplete {}", name()));
            None
        }
        (Schema::IgnoredIf(_, schema), _) => adapt(value, schema, path, omitted),
        (Schema::Ignored, _) => {
            omitted.ignored.extend((!is_zero(value)).then(name));
            None
        }
        (Schema::OneOf(names), Value::String(text)) if names.contains(&text.as_str()) => {
            let misspelt = MISSPELT.iter().find(|(right, _)| right == text);
            Some(misspelt.map_or(text.as_str(), |(_, wrong)| wrong).into())
        }
        (Schema::OneOf(_), Value::String(text)) => unknown(text),
        (Schema::Capability, Value::String(text)) if !is_capability(value) => {
            omitted.ignored.insert(format!("the unknown capability {}", Quoted::new(text)));
            None
        }
        (Schema::CpuList, Value::String(text)) => cpu_list(text).or_else(|| unknown(text)),
        (Schema::List(schema), Value::Array(items)) => {
            let items = items.iter().enumerate().filter_map(|(index, item)| {
                adapt(item, schema, format_args!("{path}.{index}"), omitted)
            });
            Some(items.collect())
        }
        (Schema::Struct(known), Value::Object(fields)) => {
            adapt_struct(fields, known, path, omitted)
        }
        (Schema::Map(schema), Value::Object(entries)) => {
            let entries = entries.iter().filter_map(|(key, entry)| {
                Some((key.clone(), adapt(entry, schema, format_args!("{path}.{key}"), omitted)?))
            });
            Some(Value::Object(entries.collect()))
        }
        _ => Some(value.clone()),
    }
}

fn adapt_struct(
    fields: &Map<String, Value>,
    known: &[(&str, Schema)],
    path: Arguments<'_>,
    omitted: &mut Omitted,
) -> Option<Value> {
    let is_known = |key: &str| known.iter().any(|(name, _)| *name == key);
    let others = fields.iter().filter(|(key, _)| !is_known(key));
    let mut adapted = Map::from_iter(others.map(|(key, value)| (key.clone(), value.clone())));
    for (name, schema) in known {
        let is_text = matches!(schema, Schema::Text | Schema::OneOf(_) | Schema::CpuList);
        let given = fields.get(*name).filter(|value| !(value.is_null() || is_text && *value == ""));
        let path = format_args!("{path}.{name}");
        let value = match (schema, given) {
            (Schema::Required(_), _) => {
                Some(adapt(given.unwrap_or(&schema.zero()), schema, path, omitted)?)
            }
            (_, given) => given.and_then(|value| adapt(value, schema, path, omitted)),
        };
        adapted.extend(value.map(|value| ((*name).to_owned(), value)));
    }
    // A huge page limit is unsigned, except in oci-spec.
    if is_known("pageSize")
        && let Some(limit) = adapted.get_mut("limit").filter(|it| it.is_u64() && !it.is_i64())
    {
        *limit = i64::MAX.into();
    }
    Some(adapted.into())
}

/// Whether `name` is a capability, in the only spelling that runc accepts (`capSlice`).
fn is_capability(name: &Value) -> bool {
    let known = Capability::deserialize(name).and_then(serde_json::to_value);
    known.is_ok_and(|spelt| spelt == *name)
}

/// runc's `ToCPUSet` allows spaces around an item, and empty items, but not an empty set.
fn cpu_list(text: &str) -> Option<Value> {
    let items = text.split(',').map(str::trim).filter(|item| !item.is_empty());
    let cpus: CpuSet = Vec::from_iter(items).join(",").parse().ok()?;
    (!cpus.is_empty()).then(|| cpus.to_string().into())
}
