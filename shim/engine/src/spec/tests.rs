use oci_spec::runtime::{Capability, LinuxResources, Process, Spec};
use serde_json::{Value, json};

use super::read::{check, parse, read};
use super::schema::{self, Schema};
use crate::error::{Error, ErrorKind};

fn check_json(json: &str) -> (Spec, Option<String>) {
    let checked = check(&parse::<Spec>(json.as_bytes()).unwrap().into()).unwrap();
    (checked.spec, checked.unknown)
}

fn process(json: &str) -> Result<Process, Error> {
    read::<Process>(&parse::<Process>(json.as_bytes())?.into())?.accept(false)
}

#[test]
fn fuzz_a_process_is_read_or_refused_as_an_invalid_argument() {
    let samples = [
        r#"{"cwd":"/","User":{"uid":1},"capabilities":{"bounding":["CAP_KILL","CAP_X",null]}}"#,
        r#"{"cwd":"/","scheduler":{"policy":"SCHED_RR","flags":["SCHED_FLAG_DL_OVERRUN"]}}"#,
        r#"{"execCPUAffinity":{"initial":" 1, 2-3,"},"rlimits":[{"type":"RLIMIT_AS"}]}"#,
    ];
    berth_fuzz::fuzz(&samples, |_, text| {
        assert!(process(text).err().is_none_or(|error| error.kind() == ErrorKind::InvalidArgument));
    });
}

#[test]
fn a_capability_counts_only_in_its_exact_spelling() {
    let names = ["CAP_KILL", "CAP_CAP_SYS_ADMIN", "SYS_ADMIN", "cap_sys_admin", "CAP_FUTURE", ""];
    let process = process(&json!({"capabilities": {"bounding": names}}).to_string()).unwrap();
    assert_eq!(
        process.capabilities().clone().unwrap().bounding().clone(),
        Some([Capability::Kill].into())
    );
}

#[test]
fn unknown_fields_and_values_are_reported() {
    for (json, expected) in [
        (r#"{"mounts": [{"destination": "/a", "shiny": 1}]}"#, r#"field "mounts.0.shiny""#),
        (
            r#"{"linux": {"namespaces": [{"type": "next"}]}}"#,
            r#""next" of linux.namespaces.0.type"#,
        ),
        (r#"{"process": {"ioPriority": {}}}"#, r#""" of process.ioPriority.class"#),
        (r#"{"linux": {"seccomp": {"syscalls": [{}]}}}"#, "linux.seccomp.defaultAction"),
        (r#"{"ociVersion": "2.0.0"}"#, r#"ociVersion "2.0.0""#),
    ] {
        let unknown = check_json(json).1.unwrap_or_default();
        assert!(unknown.contains(expected), "{unknown}");
    }
}

#[test]
fn what_runc_ignores_is_left_out() {
    let (spec, unknown) = check_json(
        r#"{"x.vendor": {"a": 1}, "vm": {}, "hostname": "", "mounts": null,
            "linux": {"seccomp": {}, "uidMappings": [{"size": 1}], "resources": {"memory": {"kernel": 5}}}}"#,
    );
    let expected = json!({"ociVersion": "", "linux": {"resources": {"memory": {}}}});
    assert_eq!((serde_json::to_value(spec).unwrap(), unknown), (expected, None));
}

#[test]
fn keys_match_in_any_case_and_repeated_objects_are_merged() {
    let json = r#"{"Linux": {"SYSCTL": {"Key": null}}, "linux": {"mountLabel": "a"},
        "linux": {"cgroupspath": "/b", "Other": 1}}"#;
    let linux = json!({"sysctl": {"Key": ""}, "mountLabel": "a", "cgroupsPath": "/b", "Other": 1});
    assert_eq!(Value::from(parse::<Spec>(json.as_bytes()).unwrap()), json!({"linux": linux}));
}

#[test]
fn a_key_that_is_repeated_as_null_is_refused() {
    for json in [r#"{"cwd": "/", "cwd": null}"#, r#"{"user": {"uid": 7}, "User": {"UID": null}}"#] {
        assert!(
            berth_sys::describe(&process(json).unwrap_err()).contains("and then again as null")
        );
    }
}

#[test]
fn values_that_only_runc_accepts_are_adapted_for_oci_spec() {
    let json = r#"{"execCPUAffinity": {"initial": "", "final": " 1, 2,"},
        "scheduler": {"policy": "SCHED_OTHER", "flags": ["SCHED_FLAG_RESET_ON_FORK", "SCHED_FLAG_DL_OVERRUN"]}}"#;
    let process = process(json).unwrap();
    assert_eq!(process.scheduler().clone().unwrap().flags().clone().unwrap().len(), 2);
    let affinity = process.exec_cpu_affinity().clone().unwrap();
    assert_eq!(affinity.cpu_affinity_final().as_deref(), Some("1-2"));
    let pages = json!({"hugepageLimits": [{"pageSize": "2MB", "limit": u64::MAX}]});
    assert!(read::<LinuxResources>(&pages).is_ok());
}

/// One of everything that `schema` describes, with the `choice`th name of each list of names.
fn sample(schema: &Schema, choice: usize) -> Value {
    match schema {
        Schema::OneOf(names) => names[choice % names.len()].into(),
        Schema::List(item) => json!([sample(item, choice)]),
        Schema::Map(entry) => json!({"key": sample(entry, choice)}),
        Schema::Required(schema) | Schema::IgnoredIf(_, schema) => sample(schema, choice),
        Schema::Struct(fields) => {
            // The schema does not tell a number from a boolean.
            let fields = fields.iter().filter(|(_, schema)| !matches!(schema, Schema::Number));
            fields.map(|(name, schema)| (*name, sample(schema, choice))).collect()
        }
        Schema::Text => "1.".into(),
        other => other.zero(),
    }
}

#[test]
fn oci_spec_knows_every_name_of_the_schema() {
    for choice in 0..20 {
        assert_eq!(check_json(&sample(&schema::SPEC, choice).to_string()).1, None);
    }
}
