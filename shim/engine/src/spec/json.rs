//! JSON objects as Go's `encoding/json` reads them into a struct: a key matches a field in any
//! letter case, and objects that are given twice for one field are merged.

use std::fmt;

use berth_config::Quoted;
use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::map::Entry;
use serde_json::{Map, Value};

use super::schema::Schema;

/// The fields of a spec that are left out unread.
#[derive(Default, Clone, Copy)]
pub struct Skipped {
    pub top: &'static [&'static str],
    pub linux: &'static [&'static str],
}

/// Parses an object, so that each field of `schema` occurs once and is spelt as in the runtime
/// specification. Unknown fields are kept.
pub fn parse(
    json: &[u8],
    schema: &Schema,
    skipped: Skipped,
) -> serde_json::Result<Map<String, Value>> {
    let mut input = serde_json::Deserializer::from_slice(json);
    let mut value = Merging { skipped }.deserialize(&mut input)?;
    input.end()?;
    normalize_keys(&mut value, schema)?;
    match value {
        Value::Object(fields) => Ok(fields),
        _ => Err(Error::custom("the top level is not an object")),
    }
}

fn normalize_keys(value: &mut Value, schema: &Schema) -> serde_json::Result<()> {
    match (schema, value) {
        (Schema::Required(schema) | Schema::IgnoredIf(_, schema), value) => {
            normalize_keys(value, schema)
        }
        (Schema::Struct(known), Value::Object(fields)) => {
            std::mem::take(fields).into_iter().try_for_each(|(key, mut value)| {
                match known.iter().find(|(name, _)| name.eq_ignore_ascii_case(&key)) {
                    Some((name, schema)) => {
                        normalize_keys(&mut value, schema)?;
                        insert(fields, (*name).to_owned(), value)
                    }
                    None => insert(fields, key, value),
                }
            })
        }
        (Schema::List(schema), Value::Array(items)) => {
            items.iter_mut().try_for_each(|item| normalize_item(item, schema))
        }
        (Schema::Map(schema), Value::Object(entries)) => {
            entries.values_mut().try_for_each(|entry| normalize_item(entry, schema))
        }
        _ => Ok(()),
    }
}

/// In a list or a map, Go reads `null` as the zero value.
fn normalize_item(item: &mut Value, schema: &Schema) -> serde_json::Result<()> {
    if item.is_null() {
        *item = schema.zero();
    }
    normalize_keys(item, schema)
}

fn insert<E: Error>(fields: &mut Map<String, Value>, key: String, value: Value) -> Result<(), E> {
    match fields.entry(key) {
        Entry::Vacant(slot) => drop(slot.insert(value)),
        // For `null`, Go's `json.Unmarshal` clears some types of field and leaves others unchanged.
        // Guessing wrong could drop a security setting.
        Entry::Occupied(slot) if value.is_null() && !slot.get().is_null() => {
            let key = Quoted::new(slot.key());
            return Err(E::custom(format_args!("{key} is given a value, and then again as null")));
        }
        Entry::Occupied(slot) => match (slot.into_mut(), value) {
            (Value::Object(first), Value::Object(second)) => {
                return second.into_iter().try_for_each(|(key, value)| insert(first, key, value));
            }
            (first, second) => *first = second,
        },
    }
    Ok(())
}

/// Reads a `Value` in which the objects of a repeated key are merged. `Value` itself keeps only the
/// last.
#[derive(Default)]
struct Merging {
    skipped: Skipped,
}

impl<'de> DeserializeSeed<'de> for Merging {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<Value, D::Error> {
        input.deserialize_any(self)
    }
}

macro_rules! scalars {
    ($($method:ident: $kind:ty),*) => {
        $(fn $method<E: Error>(self, value: $kind) -> Result<Value, E> {
            Ok(value.into())
        })*
    };
}

impl<'de> Visitor<'de> for Merging {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

    fn visit_unit<E: Error>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut input: A) -> Result<Value, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = input.next_element_seed(Merging::default())? {
            items.push(item);
        }
        Ok(items.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut input: A) -> Result<Value, A::Error> {
        let mut fields = Map::new();
        while let Some(key) = input.next_key::<String>()? {
            if self.skipped.top.iter().any(|name| name.eq_ignore_ascii_case(&key)) {
                input.next_value::<IgnoredAny>()?;
                continue;
            }
            let top = if key.eq_ignore_ascii_case("linux") { self.skipped.linux } else { &[] };
            let skipped = Skipped { top, linux: &[] };
            insert(&mut fields, key, input.next_value_seed(Merging { skipped })?)?;
        }
        Ok(fields.into())
    }
}
