//! What a container asks for, read from its `berth.*` annotations.

use std::num::NonZeroU32;

use crate::text::{Quoted, nearest, words};
use crate::{CgroupPath, CpuSet, Isolation, LogTo, Numa, Smt, WhenFull};

const PREFIX: &str = "berth.";
const MAX_VALUE_BYTES: usize = 32 << 10;
pub(crate) const KEYS: [&str; 10] = [
    "berth.cores",
    "berth.cpuset",
    "berth.smt",
    "berth.numa",
    "berth.isolation",
    "berth.cgroup-parent",
    "berth.exec-cpus",
    "berth.exec-oom",
    "berth.log",
    "berth.log-full",
];

/// A container's checked annotations.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Request {
    /// `berth.cores` or `berth.cpuset`.
    pub reservation: Option<Reservation>,
    /// Whether the reservation came from a `KEY/CONTAINER` annotation.
    pub reservation_is_targeted: bool,
    /// `berth.smt`.
    pub smt: Smt,
    /// `berth.numa`.
    pub numa: Numa,
    /// `berth.isolation`.
    pub isolation: Isolation,
    /// `berth.cgroup-parent`.
    pub cgroup_parent: Option<CgroupPath>,
    /// `berth.exec-cpus`.
    pub exec_cpus: ExecCpus,
    /// `berth.exec-oom`.
    pub exec_oom: ExecOom,
    /// `berth.log`.
    pub log: Option<LogTo>,
    /// `berth.log-full`.
    pub log_full: Option<WhenFull>,
}

/// CPUs that a container wants to itself.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Reservation {
    /// This many, chosen by berth.
    Count(NonZeroU32),
    /// Exactly these.
    Exact(CpuSet),
}

/// Which of the container's CPUs an exec'd process runs on.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum ExecCpus {
    /// The lowest-numbered one.
    First,
    /// All of them.
    #[default]
    All,
}

/// How the OOM killer ranks an exec'd process.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum ExecOom {
    /// Before the application.
    #[default]
    First,
    /// Like the application.
    Equal,
}

words!(ExecCpus { "first" => First, "all" => All });
words!(ExecOom { "first" => First, "equal" => Equal });

/// Whose annotations these are.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scope<'a> {
    /// A container outside any pod.
    Alone,
    /// A pod's pause container, which never reserves.
    Pause,
    /// The pod's container of this name.
    InPod(&'a str),
}

/// Why annotations were refused.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum RequestError {
    #[error("unknown annotation {key} = {value}; the nearest valid key is {nearest}")]
    UnknownKey { key: Quoted, value: Quoted, nearest: &'static str },
    #[error("annotation {key} = {value}: {problem}")]
    BadValue { key: Quoted, value: Quoted, problem: String },
    #[error("annotations berth.cores and berth.cpuset are both set; give one of them")]
    BothReservations,
    #[error("annotation {0} applies to reserved CPUs; add berth.cores or berth.cpuset")]
    NoReservation(&'static str),
}

impl Reservation {
    /// The number of CPUs asked for.
    pub fn count(&self) -> usize {
        match self {
            Self::Count(count) => count.get() as usize,
            Self::Exact(cpus) => cpus.len(),
        }
    }
}

impl Request {
    /// Reads the `berth.*` keys among `annotations`. Keys meant for a pod's other containers are
    /// checked too, so that a mistake stops the pod at its first container.
    pub fn parse<'a>(
        annotations: impl IntoIterator<Item = (&'a str, &'a str)>,
        scope: Scope<'_>,
    ) -> Result<Self, RequestError> {
        let (targeted, general): (Vec<_>, Vec<_>) = annotations
            .into_iter()
            .filter(|(key, _)| Self::is_key(key))
            .partition(|(key, _)| key.contains('/'));

        let mut request = Self::default();
        for (key, value) in general {
            request.set(key, value)?;
        }
        let inherited = request.reservation.take();
        for (key, value) in targeted {
            let container = key.split_once('/').map_or("", |(_, container)| container);
            match scope {
                Scope::Alone => {
                    return Err(bad_value(
                        key,
                        value,
                        "KEY/CONTAINER applies only in a pod".into(),
                    ));
                }
                Scope::InPod(name) if name == container => request.set(key, value)?,
                Scope::InPod(_) | Scope::Pause => Self::default().set(key, value)?,
            }
        }
        request.reservation_is_targeted = request.reservation.is_some();
        if request.reservation.is_none() && scope != Scope::Pause {
            request.reservation = inherited;
        }
        Ok(request)
    }

    /// Whether an annotation is meant for berth, however it is misspelled.
    pub fn is_key(key: &str) -> bool {
        key.trim_start().get(..PREFIX.len()).is_some_and(|it| it.eq_ignore_ascii_case(PREFIX))
    }

    /// A key that has been given a value which means something only for reserved CPUs.
    pub fn key_that_needs_a_reservation(&self) -> Option<&'static str> {
        let keys = [
            ("berth.smt", self.smt != Smt::default()),
            ("berth.numa", self.numa != Numa::default()),
            ("berth.isolation", self.isolation != Isolation::default()),
        ];
        keys.into_iter().find(|&(_, is_given)| is_given).map(|(key, _)| key)
    }

    fn set(&mut self, key: &str, value: &str) -> Result<(), RequestError> {
        let bad = |problem| bad_value(key, value, problem);
        if value.len() > MAX_VALUE_BYTES {
            return Err(bad(format!("the value is longer than {MAX_VALUE_BYTES} bytes")));
        }
        let text = value.trim();
        match key.split_once('/').map_or(key, |(name, _)| name) {
            "berth.cores" => self.reserve(count(text).map_err(bad)?)?,
            "berth.cpuset" => self.reserve(exact(text).map_err(bad)?)?,
            "berth.cgroup-parent" => {
                self.cgroup_parent = Some(text.parse().map_err(|error| bad(format!("{error}")))?);
            }
            "berth.exec-cpus" => self.exec_cpus = text.parse().map_err(bad)?,
            "berth.exec-oom" => self.exec_oom = text.parse().map_err(bad)?,
            "berth.smt" => self.smt = text.parse().map_err(bad)?,
            "berth.numa" => self.numa = Numa::parse(text).map_err(bad)?,
            "berth.isolation" => self.isolation = text.parse().map_err(bad)?,
            "berth.log" => self.log = Some(text.parse().map_err(bad)?),
            "berth.log-full" => self.log_full = Some(text.parse().map_err(bad)?),
            name => {
                let (key, value) = (Quoted::new(key), Quoted::new(value));
                return Err(RequestError::UnknownKey { key, value, nearest: nearest(name, KEYS) });
            }
        }
        Ok(())
    }

    fn reserve(&mut self, reservation: Reservation) -> Result<(), RequestError> {
        match self.reservation.replace(reservation) {
            Some(_) => Err(RequestError::BothReservations),
            None => Ok(()),
        }
    }
}

pub(crate) fn bad_value(key: &str, value: &str, problem: String) -> RequestError {
    RequestError::BadValue { key: Quoted::new(key), value: Quoted::new(value), problem }
}

fn count(text: &str) -> Result<Reservation, String> {
    match text.parse::<NonZeroU32>() {
        Ok(count) if count.get() <= CpuSet::LIMIT => Ok(Reservation::Count(count)),
        _ if text.parse::<CpuSet>().is_ok_and(|cpus| cpus.len() > 1) => {
            Err("give a number of CPUs; a list belongs in berth.cpuset".to_owned())
        }
        _ => Err(format!("give a whole number of CPUs from 1 to {}", CpuSet::LIMIT)),
    }
}

fn exact(text: &str) -> Result<Reservation, String> {
    match text.parse::<CpuSet>() {
        Ok(cpus) if cpus.is_empty() => Err("give a list of CPUs, such as 2-3,8".to_owned()),
        Ok(cpus) => Ok(Reservation::Exact(cpus)),
        Err(error) => Err(error.to_string()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(annotations: &[(&str, &str)], scope: Scope<'_>) -> Result<Request, String> {
        Request::parse(annotations.iter().copied(), scope).map_err(|error| error.to_string())
    }

    fn cores(count: u32) -> Option<Reservation> {
        Some(Reservation::Count(count.try_into().unwrap()))
    }

    #[test]
    fn the_manual_lists_exactly_the_keys() {
        let rows = include_str!("../../docs/settings.md").lines();
        let keys = rows.filter_map(|row| row.strip_prefix("| `")?.split('`').next());
        assert_eq!(Vec::from_iter(keys.filter(|key| key.starts_with(PREFIX))), KEYS);
    }

    #[test]
    fn other_peoples_annotations_are_left_alone() {
        let annotations = [("io.kubernetes.cri.x", "y"), ("berthing", "1"), ("ééé€", "")];
        assert_eq!(parse(&annotations, Scope::Alone), Ok(Request::default()));
    }

    #[test]
    fn values_may_have_spaces_and_capitals() {
        let request = parse(&[("berth.cores", " 2 "), ("berth.exec-cpus", "First")], Scope::Alone);
        let request = request.unwrap();
        assert_eq!((request.reservation, request.exec_cpus), (cores(2), ExecCpus::First));
    }

    #[test]
    fn shapes_are_read_as_typed() {
        let typed = [("berth.smt", "OFF\r\n"), ("berth.numa", " 1"), ("berth.isolation", "Host")];
        let Request { smt, numa, isolation, .. } = parse(&typed, Scope::Alone).unwrap();
        assert_eq!((smt, numa, isolation), (Smt::Off, Numa::Node(1), Isolation::Host));
    }

    #[test]
    fn a_huge_value_is_refused_in_a_short_message() {
        let error = parse(&[("berth.cpuset", &"1,".repeat(1 << 20))], Scope::Alone).unwrap_err();
        assert!(error.contains("longer than 32768 bytes") && error.len() < 300, "{error}");
    }

    #[test]
    fn mistakes_name_the_key_the_value_and_the_fix() {
        for (key, value, fix) in [
            ("berth.core", "2", "nearest valid key is berth.cores"),
            ("Berth.Cores", "2", "nearest valid key is berth.cores"),
            ("berth.cgroup_parent", "/a", "nearest valid key is berth.cgroup-parent"),
            ("berth.cores", "0", "from 1 to 8192"),
            ("berth.cores", "1.5", "whole number"),
            ("berth.cores", "2-3", "belongs in berth.cpuset"),
            ("berth.cpuset", "", "give a list"),
            ("berth.cpuset", "3-1", "write 1-3"),
            ("berth.cgroup-parent", "/a/../b", "must not contain .."),
            ("berth.exec-oom", "equl", "nearest valid value is equal"),
            ("berth.isolation", "hots", "nearest valid value is host"),
            ("berth.log", "files", "nearest valid value is file"),
            ("berth.smt", "of", "nearest valid value is off"),
            ("berth.numa", "required", "nearest valid value is require"),
            ("berth.numa", "0,1", "the number of one node"),
            ("berth.numa", "4294967295", "from 0 to 1023"),
            ("berth.cpuset", "0-4294967295", "above the highest possible"),
            ("berth.cores/app", "1", "only in a pod"),
        ] {
            let error = parse(&[(key, value)], Scope::Alone).unwrap_err();
            assert!(error.contains(&format!("{key:?} = {value:?}")), "{error}");
            assert!(error.contains(fix), "{error}");
        }
    }

    #[test]
    fn cores_and_cpuset_exclude_each_other() {
        let error = parse(&[("berth.cores", "1"), ("berth.cpuset", "1")], Scope::Alone);
        assert!(error.unwrap_err().contains("both set"));
    }

    #[test]
    fn a_container_key_overrides_the_pods_and_pause_never_reserves() {
        let pod = [("berth.cpuset/app", "4-5"), ("berth.cores", "1")];
        let app = parse(&pod, Scope::InPod("app")).unwrap();
        assert_eq!(app.reservation, Some(Reservation::Exact("4-5".parse().unwrap())));
        assert!(app.reservation_is_targeted);
        assert_eq!(parse(&pod, Scope::InPod("sidecar")).unwrap().reservation, cores(1));
        assert_eq!(parse(&pod, Scope::Pause).unwrap().reservation, None);
    }

    #[test]
    fn a_mistake_for_another_container_still_fails() {
        assert!(parse(&[("berth.cores/app", "x")], Scope::Pause).is_err());
    }

    #[test]
    fn fuzz_a_request_is_read_or_refused_in_one_line() {
        let samples = [
            "berth.cores/app=2",
            "berth.cpuset=2-3,8",
            "berth.numa=1",
            "berth.cgroup-parent=/a",
            "NOMAD_META_berth_log=both",
        ];
        crate::fuzz::fuzz(&samples, |_, text| {
            let annotations = Vec::from_iter(text.split_once('='));
            let requests = [
                Request::parse(annotations.clone(), Scope::InPod("app")),
                Request::parse_with_meta(&annotations, [text]),
            ];
            assert!(
                requests
                    .into_iter()
                    .filter_map(Result::err)
                    .all(|it| !it.to_string().contains(char::is_control))
            );
        });
    }
}
