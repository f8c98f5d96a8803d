//! `docs/compatibility.md` must say how berth treats every field that oci-spec knows.

use std::cell::RefCell;

use anyhow::Result;
use oci_spec::runtime::Spec;
use serde::Deserialize;
use serde::de::value::{Error, MapDeserializer, SeqDeserializer};
use serde::de::{Deserializer, IntoDeserializer, Visitor};

use crate::read_page;

/// Sections for other platforms, which are ignored whole.
const OTHER_PLATFORMS: [&str; 4] = ["solaris", "windows", "vm", "zos"];

/// A deserializer that supplies a value for every field that a type asks for, and records its path.
#[derive(Clone)]
struct FieldRecorder<'a> {
    path: String,
    found: &'a RefCell<Vec<String>>,
}

impl<'de> Deserializer<'de> for FieldRecorder<'_> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_u8(0)
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_bool(false)
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_str(if self.path.contains("capabilities") { "CAP_KILL" } else { "0" })
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if OTHER_PLATFORMS.contains(&self.path.as_str()) {
            visitor.visit_none()
        } else {
            visitor.visit_some(self)
        }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_seq(SeqDeserializer::new([self].into_iter()))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_map(MapDeserializer::new([("key", self)].into_iter()))
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_enum(variants[0].into_deserializer())
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let explore = |&field| {
            let path = format!("{}.{field}", self.path).trim_start_matches('.').to_owned();
            self.found.borrow_mut().push(path.clone());
            (field, FieldRecorder { path, found: self.found })
        };
        visitor.visit_map(MapDeserializer::new(fields.iter().map(explore)))
    }

    serde::forward_to_deserialize_any! {
        i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str bytes byte_buf unit unit_struct
        newtype_struct tuple tuple_struct identifier ignored_any
    }
}

impl IntoDeserializer<'_, Error> for FieldRecorder<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

/// The fields of oci-spec's types that have no nested fields.
fn known() -> Vec<String> {
    let found = RefCell::default();
    Spec::deserialize(FieldRecorder { path: String::new(), found: &found })
        .expect("explore the types");
    let all: Vec<String> = found.take();
    let is_leaf = |path: &&String| !all.iter().any(|other| other.starts_with(&format!("{path}.")));
    all.iter().filter(is_leaf).cloned().collect()
}

/// The fields in the page's table, whose rows are: a section, its fields, and their treatment.
fn documented(page: &str) -> Vec<String> {
    let mut paths = Vec::new();
    for row in page.lines().map(|line| line.split('|').map(str::trim).collect::<Vec<_>>()) {
        if let ["", sections, fields, "native" | "delegated" | "ignored", ..] = row[..] {
            let sections: Vec<_> = quoted(sections).map(|section| format!("{section}.")).collect();
            for section in if sections.is_empty() { vec![String::new()] } else { sections } {
                paths.extend(quoted(fields).map(|field| format!("{section}{field}")));
            }
        }
    }
    paths
}

fn quoted(cell: &str) -> impl Iterator<Item = &str> {
    cell.split('`').skip(1).step_by(2)
}

#[test]
fn every_field_is_listed_once_as_native_delegated_or_ignored() -> Result<()> {
    let (known, documented) = (known(), documented(&read_page("compatibility.md")?));
    assert!(known.len() > 150, "only {} fields were found", known.len());
    let count = |path: &String| documented.iter().filter(|listed| *listed == path).count();
    let wrong: Vec<_> = known.iter().filter(|path| count(path) != 1).collect();
    assert!(wrong.is_empty(), "not listed exactly once: {wrong:#?}");
    let stale: Vec<_> = documented.iter().filter(|path| !known.contains(path)).collect();
    assert!(stale.is_empty(), "listed, but not fields: {stale:#?}");
    Ok(())
}
