//! Changes one member of a JSON object, and preserves every other byte.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use serde_json::value::RawValue;

/// The value at `path`, as a slice of `text`.
pub fn get<'a>(text: &'a str, path: &[&str]) -> Result<Option<&'a str>> {
    let Some((key, parents)) = path.split_last() else { return Ok(Some(text.trim())) };
    // Parses the untrimmed text, so that an error has the right line number.
    let Some(object) = (if parents.is_empty() { Some(text) } else { get(text, parents)? }) else {
        return Ok(None);
    };
    let members: BTreeMap<String, &RawValue> =
        serde_json::from_str(object).with_context(|| match parents.last() {
            Some(parent) => format!("its {parent:?} is not an object"),
            None => "it is not a JSON object".to_owned(),
        })?;
    Ok(members.get(*key).map(|value| value.get()))
}

/// Sets the value at `path`. A new member is inserted first, indented like the one after it.
pub fn set(text: &str, path: &[&str], value: &str) -> Result<String> {
    if let Some(old) = get(text, path)? {
        let (before, after) = around(text, old);
        return Ok(format!("{before}{value}{after}"));
    }
    let (key, parents) = path.split_last().context("the path is empty")?;
    let member = format!("{key:?}: {value}");
    let Some(object) = get(text, parents)? else {
        return set(text, parents, &format!("{{{member}}}"));
    };
    let (before, after) = text.split_at(around(text, object).0.len() + 1);
    let indentation = &after[..after.len() - after.trim_start().len()];
    Ok(match after.trim_start().starts_with('}') {
        true => format!("{before}{member}{after}"),
        false => format!("{before}{indentation}{member},{after}"),
    })
}

/// Removes the member at `path`, and any duplicates of its key. Reverses an insertion by [`set`].
pub fn remove(text: &str, path: &[&str]) -> Result<String> {
    let mut text = text.to_owned();
    while let (Some(value), Some(key)) = (get(&text, path)?, path.last()) {
        let (before, after) = around(&text, value);
        let before = before.trim_end().trim_end_matches(':').trim_end();
        let Some(before) = before.strip_suffix(&format!("{key:?}")) else {
            bail!("its key {key:?} is written with escapes; remove that by hand");
        };
        text = match after.trim_start().strip_prefix(',') {
            Some(next) => format!("{before}{}", next.trim_start()),
            None => format!("{}{after}", before.trim_end().trim_end_matches(',')),
        };
    }
    Ok(text)
}

/// What `text` has before and after `part`, which is a slice of it.
fn around<'a>(text: &'a str, part: &str) -> (&'a str, &'a str) {
    let start = part.as_ptr().addr() - text.as_ptr().addr();
    (&text[..start], &text[start + part.len()..])
}
