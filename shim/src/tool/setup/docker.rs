//! berth's runtime in Docker's `daemon.json`.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::RUNTIME;

pub const FILE: &str = "/etc/docker/daemon.json";
pub const EXAMPLE: &str = include_str!("../../../../config/examples/daemon.json");

/// Inserts text, and leaves every other byte as it is.
pub fn merge(old: &str) -> Result<String> {
    if old.trim().is_empty() {
        return Ok(EXAMPLE.to_owned());
    }
    let top: BTreeMap<String, &RawValue> =
        serde_json::from_str(old).context("it is not a JSON object")?;
    let entry = format!(r#""berth": {{"runtimeType": "{RUNTIME}"}}"#);
    let Some(runtimes) = top.get("runtimes").map(|raw| raw.get()) else {
        return Ok(insert(old, old.trim(), &format!(r#""runtimes": {{{entry}}}"#)));
    };
    let known: BTreeMap<String, Value> =
        serde_json::from_str(runtimes).context("its runtimes are not an object")?;
    let Some(present) = known.get("berth") else { return Ok(insert(old, runtimes, &entry)) };
    ensure!(
        present["runtimeType"] == RUNTIME,
        "it has another runtime named berth; remove that first"
    );
    Ok(old.to_owned())
}

/// Makes `member` the first of `object`, which is a slice of `text`, and indents it as the next.
fn insert(text: &str, object: &str, member: &str) -> String {
    let (before, after) = text.split_at(object.as_ptr().addr() - text.as_ptr().addr() + 1);
    let indentation = &after[..after.len() - after.trim_start().len()];
    match after.trim_start().starts_with('}') {
        true => format!("{before}{member}{after}"),
        false => format!("{before}{indentation}{member},{after}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_runtime_is_added_and_only_once() {
        let berth = r#""berth": {"runtimeType": "io.containerd.berth.v2"}"#;
        for (old, new) in [
            (" {}\n", r#" {"runtimes": {B}}"#.to_owned() + "\n"),
            ("{\n\t\"mtu\": 1e3\n}", "{\n\t\"runtimes\": {B},\n\t\"mtu\": 1e3\n}".to_owned()),
            (
                r#"{"é": "runtimes", "runtimes": { }}"#,
                r#"{"é": "runtimes", "runtimes": {B }}"#.to_owned(),
            ),
            (r#"{"runtimes": { "crun": {}}}"#, r#"{"runtimes": { B, "crun": {}}}"#.to_owned()),
        ] {
            let merged = merge(old).unwrap();
            assert_eq!([&merged, &merge(&merged).unwrap()], [&new.replace('B', berth); 2]);
        }
    }

    #[test]
    fn what_docker_could_not_read_is_refused() {
        for old in
            ["[]", "{} // note", r#"{"runtimes": 1}"#, r#"{"runtimes": {"berth": {"path": "x"}}}"#]
        {
            assert!(merge(old).is_err(), "{old}");
        }
    }

    #[test]
    fn fuzz_a_file_that_is_accepted_stays_json_and_gains_the_runtime() {
        crate::fuzz::fuzz(&[r#"{"a": [1], "runtimes": {"b": {}}}"#, " { }"], |_, text| {
            if let Ok(merged) = merge(text) {
                let top: BTreeMap<String, &RawValue> = serde_json::from_str(&merged).unwrap();
                assert!(
                    top["runtimes"].get().contains(RUNTIME) && merge(&merged).unwrap() == merged
                );
            }
        });
    }
}
