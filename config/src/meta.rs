//! A Nomad task's `meta` keys, which stand for the annotations that Nomad cannot set.

use crate::request::{KEYS, bad_value};
use crate::text::nearest;
use crate::{Request, RequestError, Scope};

const VARIABLE: &str = "NOMAD_META_";
/// Nomad chooses a task's CPUs itself.
const NOMADS_OWN: [&str; 4] = ["berth.cores", "berth.cpuset", "berth.smt", "berth.numa"];

impl Request {
    /// [`parse`](Self::parse) for a Nomad task, with the `NAME=VALUE` entries of its environment.
    /// An annotation overrides the `meta` key that stands for it.
    pub fn parse_with_meta<'a>(
        annotations: &[(&'a str, &'a str)],
        environment: impl IntoIterator<Item = &'a str>,
    ) -> Result<Self, RequestError> {
        let mut meta = Vec::new();
        for (name, value) in environment.into_iter().filter_map(|entry| entry.split_once('=')) {
            let Some(key) = annotation_of(name, value)? else { continue };
            Self::parse([(key, value)], Scope::Alone).map_err(|error| match error {
                RequestError::BadValue { problem, .. } => bad_value(name, value, problem),
                other => other,
            })?;
            meta.push((key, value));
        }
        // Of two spellings the first counts: Docker puts a job's variables before the image's.
        Self::parse(meta.into_iter().rev().chain(annotations.iter().copied()), Scope::Alone)
    }
}

/// Nomad exports each key twice, as it was written and in capitals.
fn annotation_of(variable: &str, value: &str) -> Result<Option<&'static str>, RequestError> {
    let spelled = |name: &str| name.to_ascii_lowercase().replace(['.', '-'], "_");
    let name = variable.strip_prefix(VARIABLE).map(spelled);
    let Some(name) = name.filter(|name| name.starts_with("berth_")) else { return Ok(None) };
    let problem = match KEYS.into_iter().find(|key| spelled(key) == name) {
        Some(key) if !NOMADS_OWN.contains(&key) => return Ok(Some(key)),
        Some(_) => "Nomad chooses a task's CPUs; ask it with resources.cores".to_owned(),
        None => format!("the nearest valid meta key is {}", spelled(nearest(&name, KEYS))),
    };
    Err(bad_value(variable, value, problem))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{ExecCpus, ExecOom};

    #[test]
    fn meta_keys_are_read_as_nomad_exports_them_and_yield_to_annotations() {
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
    fn a_mistake_is_named_as_the_job_spelled_it() {
        for (entry, message) in [
            ("NOMAD_META_berth_cores=2", "ask it with resources.cores"),
            ("NOMAD_META_berth_exec_cpu=first", "the nearest valid meta key is berth_exec_cpus"),
            ("NOMAD_META_berth_log=files", r#""NOMAD_META_berth_log" = "files": the nearest"#),
        ] {
            let error = Request::parse_with_meta(&[], [entry]).unwrap_err().to_string();
            assert!(error.contains(message), "{error}");
        }
    }
}
