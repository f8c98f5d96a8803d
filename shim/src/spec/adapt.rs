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

use super::schema::{Shape, is_zero};

/// The names that oci-spec misspells.
const MISSPELT: [(&str, &str); 2] = [
    ("SCHED_FLAG_RESET_ON_FORK", "SCHED_RESET_ON_FORK"),
    ("SCHED_FLAG_DL_OVERRUN", "SCHED_FLAG_D_L_OVERRUN"),
];

/// What was left out on the way.
#[derive(Debug, Default)]
pub struct Omitted {
    /// What runc ignores too.
    pub ignored: BTreeSet<String>,
    /// Values that runc 1.4 refuses, and that a later runtime may know.
    pub unknown: Vec<String>,
}

/// `None` if nothing usable is left of `value`. A value of the wrong JSON type is returned as it is,
/// for oci-spec to refuse.
pub fn adapt(
    value: &Value,
    shape: &Shape,
    path: Arguments<'_>,
    omitted: &mut Omitted,
) -> Option<Value> {
    let name = || path.to_string().trim_start_matches('.').to_owned();
    let mut unknown = |text: &str| {
        omitted.unknown.push(format!("the value {} of {}", Quoted::new(text), name()));
        None
    };
    match (shape, value) {
        (Shape::Required(shape), _) => adapt(value, shape, path, omitted),
        (Shape::Unless(is_incomplete, _), _) if is_incomplete(value) => {
            omitted.ignored.insert(format!("the incomplete {}", name()));
            None
        }
        (Shape::Unless(_, shape), _) => adapt(value, shape, path, omitted),
        (Shape::Ignored, _) => {
            omitted.ignored.extend((!is_zero(value)).then(name));
            None
        }
        (Shape::OneOf(names), Value::String(text)) if names.contains(&text.as_str()) => {
            let misspelt = MISSPELT.iter().find(|(right, _)| right == text);
            Some(misspelt.map_or(text.as_str(), |(_, wrong)| wrong).into())
        }
        (Shape::OneOf(_), Value::String(text)) => unknown(text),
        (Shape::Capability, Value::String(text)) if !is_capability(value) => {
            omitted.ignored.insert(format!("the unknown capability {}", Quoted::new(text)));
            None
        }
        (Shape::CpuList, Value::String(text)) => cpu_list(text).or_else(|| unknown(text)),
        (Shape::List(shape), Value::Array(items)) => {
            let items = items.iter().enumerate().filter_map(|(index, item)| {
                adapt(item, shape, format_args!("{path}.{index}"), omitted)
            });
            Some(items.collect())
        }
        (Shape::Struct(known), Value::Object(fields)) => adapt_struct(fields, known, path, omitted),
        (Shape::Map(shape), Value::Object(entries)) => {
            let entries = entries.iter().filter_map(|(key, entry)| {
                Some((key.clone(), adapt(entry, shape, format_args!("{path}.{key}"), omitted)?))
            });
            Some(Value::Object(entries.collect()))
        }
        _ => Some(value.clone()),
    }
}

fn adapt_struct(
    fields: &Map<String, Value>,
    known: &[(&str, Shape)],
    path: Arguments<'_>,
    omitted: &mut Omitted,
) -> Option<Value> {
    let is_known = |key: &str| known.iter().any(|(name, _)| *name == key);
    let others = fields.iter().filter(|(key, _)| !is_known(key));
    let mut adapted = Map::from_iter(others.map(|(key, value)| (key.clone(), value.clone())));
    for (name, shape) in known {
        let is_text = matches!(shape, Shape::Text | Shape::OneOf(_) | Shape::CpuList);
        let given = fields.get(*name).filter(|value| !(value.is_null() || is_text && *value == ""));
        let path = format_args!("{path}.{name}");
        let value = match (shape, given) {
            (Shape::Required(_), _) => {
                Some(adapt(given.unwrap_or(&shape.zero()), shape, path, omitted)?)
            }
            (_, given) => given.and_then(|value| adapt(value, shape, path, omitted)),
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

/// Whether `name` is a capability's, in the one spelling that runc takes.
fn is_capability(name: &Value) -> bool {
    let known = Capability::deserialize(name).and_then(serde_json::to_value);
    known.is_ok_and(|spelt| spelt == *name)
}

/// runc allows spaces around an item, and empty items, but not a list with no member.
fn cpu_list(text: &str) -> Option<Value> {
    let items = text.split(',').map(str::trim).filter(|item| !item.is_empty());
    let cpus: CpuSet = Vec::from_iter(items).join(",").parse().ok()?;
    (!cpus.is_empty()).then(|| cpus.to_string().into())
}
