//! Nomad cannot set annotations, so a task uses `meta` keys instead. They reach berth as
//! environment variables.

use super::annotations::{KEYS, Request, Scope};
use super::error::RequestError;
use crate::keyword::nearest;

const VARIABLE_PREFIX: &str = "NOMAD_META_";
/// Nomad chooses a task's CPUs itself, so these have no `meta` key.
const UNSUPPORTED_KEYS: [&str; 8] = [
    "berth.cores",
    "berth.cpuset",
    "berth.smt",
    "berth.numa",
    "berth.near",
    "berth.core-type",
    "berth.hold",
    "berth.cores-full",
];

impl Request {
    /// [`parse`](Self::parse) for a Nomad task, with the `NAME=VALUE` entries of its environment.
    /// An annotation overrides the corresponding `meta` key.
    pub fn parse_with_meta<'a>(
        annotations: &[(&'a str, &'a str)],
        environment: impl IntoIterator<Item = &'a str>,
    ) -> Result<Self, RequestError> {
        let mut meta = Vec::new();
        for (name, value) in environment.into_iter().filter_map(|entry| entry.split_once('=')) {
            let Some(key) = annotation_of(name, value)? else { continue };
            Self::parse([(key, value)], Scope::Alone).map_err(|error| match error {
                RequestError::BadValue { problem, .. } => {
                    RequestError::bad_value(name, value, problem)
                }
                other => other,
            })?;
            meta.push((key, value));
        }
        // If a key occurs twice, the first wins: Docker puts a job's variables before the image's.
        Self::parse(meta.into_iter().rev().chain(annotations.iter().copied()), Scope::Alone)
    }
}

/// The annotation that `variable` corresponds to, if it is one of berth's `meta` keys. Nomad
/// exports each key twice, as written and in upper case.
fn annotation_of(variable: &str, value: &str) -> Result<Option<&'static str>, RequestError> {
    let normalize = |name: &str| name.to_ascii_lowercase().replace(['.', '-'], "_");
    let name = variable.strip_prefix(VARIABLE_PREFIX).map(normalize);
    let Some(name) = name.filter(|name| name.starts_with("berth_")) else { return Ok(None) };
    let problem = match KEYS.iter().copied().find(|key| normalize(key) == name) {
        Some(key) if !UNSUPPORTED_KEYS.contains(&key) => return Ok(Some(key)),
        Some(_) => "Nomad chooses a task's CPUs; ask it with resources.cores".to_owned(),
        None => format!(
            "the nearest valid meta key is {}",
            normalize(nearest(&name, KEYS.iter().copied()))
        ),
    };
    Err(RequestError::bad_value(variable, value, problem))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::request::exec::{ExecCpus, ExecOom};

    #[test]
    fn meta_keys_are_parsed_in_any_spelling_and_annotations_override_them() {
        let environment = [
            "NOMAD_META_berth_exec_cpus=first",
            "NOMAD_META_BERTH_EXEC_CPUS=first",
            "NOMAD_META_berth.exec_oom=first",
            "NOMAD_META_Berth_Exec_Cpus=all",
            "NOMAD_META_berthing=x",
            "berth_cores=9",
        ];
        let request = Request::parse_with_meta(&[("berth.exec-oom", "equal")], environment);
        let (exec_cpus, exec_oom) = (ExecCpus::First, ExecOom::Equal);
        assert_eq!(request, Ok(Request { exec_cpus, exec_oom, ..Request::default() }));
    }

    #[test]
    fn an_error_names_the_key_as_the_job_wrote_it() {
        for (entry, message) in [
            ("NOMAD_META_berth_cores=2", "ask it with resources.cores"),
            ("NOMAD_META_berth_hold=a", "ask it with resources.cores"),
            ("NOMAD_META_berth_cores_full=wait", "ask it with resources.cores"),
            ("NOMAD_META_berth_exec_cpu=first", "the nearest valid meta key is berth_exec_cpus"),
            ("NOMAD_META_berth_log=files", r#""NOMAD_META_berth_log" = "files": the nearest"#),
        ] {
            let error = Request::parse_with_meta(&[], [entry]).unwrap_err().to_string();
            assert!(error.contains(message), "{error}");
        }
    }
}
