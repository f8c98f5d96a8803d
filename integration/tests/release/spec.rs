//! `berth_hooks`: OCI specs.

use std::fmt::Debug;
use std::path::Path;

use anyhow::Result;
use berth_config::{CpuSet, ExecCpus, Request, RequestError};
use berth_hooks::{Error, RawSpec, export_cpus, quota_is_redundant};
use serde_json::{Value, json};

use crate::shape::Auto;
use crate::support::{cpus, spec};

#[test]
fn types_and_signatures_are_unchanged() {
    implements!([RawSpec]: Auto + Debug + Clone + PartialEq);
    let _: u64 = RawSpec::MAX_BYTES;
    let _: fn(&Path) -> Result<RawSpec, Error> = RawSpec::read;
    let _: fn(&[u8]) -> Result<RawSpec, Error> = RawSpec::parse;
    let _: fn(&RawSpec) -> &Value = RawSpec::value;
    let _: fn(&RawSpec) -> Result<Request, Error> = RawSpec::request;
    let _: fn(&mut RawSpec, &str, &str) -> Result<(), Error> = RawSpec::annotate;
    let _: for<'a> fn(&'a RawSpec, &str) -> Option<&'a str> = RawSpec::env;
    let _: fn(&mut Value, &CpuSet) = export_cpus;
    let _: fn(Option<i64>, Option<u64>, &CpuSet) -> bool = quota_is_redundant;
}

#[test]
fn a_spec_is_read_and_annotated_without_losing_a_field() -> Result<()> {
    let mut json = json!({"x-vendor": [1], "process": {"env": ["A=1", "A=2"]}});
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, json.to_string())?;
    let mut spec = RawSpec::read(file.path())?;
    assert_eq!([spec.env("A"), spec.env("B")], [Some("2"), None]);

    spec.annotate("berth.exec-cpus", "first")?;
    json["annotations"] = json!({"berth.exec-cpus": "first"});
    assert_eq!(*spec.value(), json);
    assert_eq!(spec.request()?, Request { exec_cpus: ExecCpus::First, ..Request::default() });
    assert_eq!(RawSpec::MAX_BYTES, 16 << 20);
    Ok(())
}

#[test]
fn invalid_specs_give_their_errors() {
    assert!(matches!(RawSpec::read(Path::new("/nonexistent")), Err(Error::File(e)) if e.is_gone()));
    assert!(matches!(RawSpec::parse(b"[]"), Err(Error::Spec(_))));
    assert!(matches!(spec(json!({"annotations": 1})).annotate("a", "b"), Err(Error::Spec(_))));
    let request = |annotations| spec(json!({"annotations": annotations})).request();
    assert!(matches!(request(json!({"a": 1})), Err(Error::Spec(_))));
    assert!(matches!(
        request(json!({"berth.cores": "x"})),
        Err(Error::Request(RequestError::BadValue { .. }))
    ));
}

#[test]
fn reserved_cpus_are_exported_and_can_make_a_quota_redundant() {
    let mut env = json!(["BERTH_CPUS=9", "A=1"]);
    export_cpus(&mut env, &cpus("2-3"));
    assert_eq!(env, json!(["A=1", "BERTH_CPUS=2-3"]));
    assert!(quota_is_redundant(Some(200_000), None, &cpus("2-3")));
    assert!(!quota_is_redundant(Some(200_000), Some(200_000), &cpus("2-3")));
    assert!(!quota_is_redundant(None, None, &cpus("2-3")));
}
