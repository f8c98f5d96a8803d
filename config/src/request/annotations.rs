//! Parses `berth.*` annotations into a [`Request`]. docs/architecture.md lists the files that a new
//! one changes.

use super::error::RequestError;
use super::exec::{ExecCpus, ExecOom};
use super::hold::parse_hold;
use super::near::Near;
use super::reservation::{Reservation, parse_cores, parse_cpuset};
use super::wake_latency::parse_wake_latency;
use crate::cgroup_path::CgroupPath;
use crate::keyword::nearest;
use crate::logs::{LogTo, WhenFull, WhenSlow};
use crate::placement_options::{Balance, CoreType, CoresFull, Isolation, Numa, Smt};
use crate::text::Quoted;

const PREFIX: &str = "berth.";
const MAX_VALUE_BYTES: usize = 32 << 10;
/// Every annotation that berth knows.
pub const KEYS: &[&str] = &[
    "berth.cores",
    "berth.cpuset",
    "berth.smt",
    "berth.numa",
    "berth.near",
    "berth.core-type",
    "berth.isolation",
    "berth.balance",
    "berth.wake-latency",
    "berth.hold",
    "berth.cores-full",
    "berth.cgroup-parent",
    "berth.exec-cpus",
    "berth.exec-oom",
    "berth.log",
    "berth.log-full",
    "berth.log-slow",
];

/// A container's validated annotations.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Request {
    /// `berth.cores` or `berth.cpuset`.
    pub reservation: Option<Reservation>,
    /// Whether the reservation came from a `KEY/CONTAINER` annotation.
    pub reservation_is_targeted: bool,
    /// `berth.smt`.
    pub smt: Smt,
    /// `berth.numa`.
    pub numa: Numa,
    /// `berth.near`.
    pub near: Option<Near>,
    /// `berth.core-type`.
    pub core_type: Option<CoreType>,
    /// `berth.isolation`. Without it, the setting `cores.isolation` applies.
    pub isolation: Option<Isolation>,
    /// `berth.balance`.
    pub balance: Balance,
    /// `berth.wake-latency`, in microseconds.
    pub wake_latency: Option<u32>,
    /// `berth.hold`.
    pub hold: Option<String>,
    /// `berth.cores-full`.
    pub cores_full: CoresFull,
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
    /// `berth.log-slow`.
    pub log_slow: Option<WhenSlow>,
}

/// The kind of container that annotations are parsed for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scope<'a> {
    /// A container outside any pod.
    Alone,
    /// A pod's pause container, which never gets a reservation.
    Pause,
    /// The pod's container of this name.
    InPod(&'a str),
}

impl Request {
    /// Parses the `berth.*` keys among `annotations`. Keys meant for a pod's other containers are
    /// validated too, so that an invalid one fails the pod at its first container.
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
                    return Err(RequestError::bad_value(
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

    /// Whether `key`, valid or not, starts with `berth.`, ignoring case and leading white space.
    pub fn is_key(key: &str) -> bool {
        key.trim_start().get(..PREFIX.len()).is_some_and(|it| it.eq_ignore_ascii_case(PREFIX))
    }

    /// The first key that applies only to reserved CPUs and is not at its default.
    pub fn key_that_needs_a_reservation(&self) -> Option<&'static str> {
        let keys = [
            ("berth.smt", self.smt != Smt::default()),
            ("berth.numa", self.numa != Numa::default()),
            ("berth.near", self.near.is_some()),
            ("berth.core-type", self.core_type.is_some_and(|kind| kind != CoreType::Any)),
            ("berth.isolation", self.isolation.unwrap_or_default() != Isolation::default()),
            ("berth.balance", self.balance != Balance::default()),
            ("berth.wake-latency", self.wake_latency.is_some()),
            ("berth.hold", self.hold.is_some()),
            ("berth.cores-full", self.cores_full != CoresFull::default()),
        ];
        keys.into_iter().find(|&(_, is_given)| is_given).map(|(key, _)| key)
    }

    fn set(&mut self, key: &str, value: &str) -> Result<(), RequestError> {
        let bad = |problem| RequestError::bad_value(key, value, problem);
        if value.len() > MAX_VALUE_BYTES {
            return Err(bad(format!("the value is longer than {MAX_VALUE_BYTES} bytes")));
        }
        let text = value.trim();
        match key.split_once('/').map_or(key, |(name, _)| name) {
            "berth.cores" => self.reserve(parse_cores(text).map_err(bad)?)?,
            "berth.cpuset" => self.reserve(parse_cpuset(text).map_err(bad)?)?,
            "berth.cgroup-parent" => {
                self.cgroup_parent = Some(text.parse().map_err(|error| bad(format!("{error}")))?);
            }
            "berth.exec-cpus" => self.exec_cpus = text.parse().map_err(bad)?,
            "berth.exec-oom" => self.exec_oom = text.parse().map_err(bad)?,
            "berth.smt" => self.smt = text.parse().map_err(bad)?,
            "berth.numa" => self.numa = Numa::parse(text).map_err(bad)?,
            "berth.near" => self.near = Some(Near::parse(text).map_err(bad)?),
            "berth.core-type" => self.core_type = Some(text.parse().map_err(bad)?),
            "berth.isolation" => self.isolation = Some(text.parse().map_err(bad)?),
            "berth.balance" => self.balance = text.parse().map_err(bad)?,
            "berth.wake-latency" => {
                self.wake_latency = Some(parse_wake_latency(text).map_err(bad)?)
            }
            "berth.hold" => self.hold = Some(parse_hold(text).map_err(bad)?),
            "berth.cores-full" => self.cores_full = text.parse().map_err(bad)?,
            "berth.log" => self.log = Some(text.parse().map_err(bad)?),
            "berth.log-full" => self.log_full = Some(text.parse().map_err(bad)?),
            "berth.log-slow" => self.log_slow = Some(text.parse().map_err(bad)?),
            name => {
                let (key, value) = (Quoted::new(key), Quoted::new(value));
                return Err(RequestError::UnknownKey {
                    key,
                    value,
                    nearest: nearest(name, KEYS.iter().copied()),
                });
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
    fn annotations_without_the_prefix_are_ignored() {
        let annotations = [("io.kubernetes.cri.x", "y"), ("berthing", "1"), ("ééé€", "")];
        assert_eq!(parse(&annotations, Scope::Alone), Ok(Request::default()));
    }

    #[test]
    fn values_ignore_case_and_white_space() {
        let request = parse(&[("berth.cores", " 2 "), ("berth.exec-cpus", "First")], Scope::Alone);
        let request = request.unwrap();
        assert_eq!((request.reservation, request.exec_cpus), (cores(2), ExecCpus::First));
    }

    #[test]
    fn placement_options_ignore_case_and_white_space() {
        let typed = [("berth.smt", "OFF\r\n"), ("berth.numa", " 1"), ("berth.isolation", "Host")];
        let Request { smt, numa, isolation, .. } = parse(&typed, Scope::Alone).unwrap();
        assert_eq!((smt, numa, isolation), (Smt::Off, Numa::Node(1), Some(Isolation::Host)));
    }

    #[test]
    fn a_huge_value_is_rejected_with_a_short_message() {
        let error = parse(&[("berth.cpuset", &"1,".repeat(1 << 20))], Scope::Alone).unwrap_err();
        assert!(error.contains("longer than 32768 bytes") && error.len() < 300, "{error}");
    }

    #[test]
    fn errors_name_the_key_the_value_and_the_fix() {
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
            ("berth.near", "../lo", "a network interface"),
            ("berth.core-type", "perf", "nearest valid value is"),
            ("berth.balance", "offf", "nearest valid value is off"),
            ("berth.wake-latency", "10", "with its unit"),
            ("berth.log-slow", "spol", "nearest valid value is spool"),
            ("berth.hold", "", "give a name"),
            ("berth.hold", "shop/cache", "give a name"),
            ("berth.hold", "..", "give a name"),
            ("berth.cores-full", "shared", "nearest valid value is share"),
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
    fn an_invalid_value_for_another_container_still_fails() {
        assert!(parse(&[("berth.cores/app", "x")], Scope::Pause).is_err());
    }

    #[test]
    fn fuzz_a_request_parses_or_fails_with_a_one_line_error() {
        let samples = [
            "berth.cores/app=2",
            "berth.cpuset=2-3,8",
            "berth.numa=1",
            "berth.wake-latency=10us",
            "berth.cgroup-parent=/a",
            "NOMAD_META_berth_log=both",
        ];
        berth_fuzz::fuzz(&samples, |_, text| {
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
