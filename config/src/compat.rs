//! The API of commit 4b80264, which the crate root re-exports. berth itself does not use it.
//!
//! Types that have the same shape today are re-exported. They are exhaustive, so one that needs
//! another field or variant must first be frozen here. The deprecated types are frozen: they never
//! change, and they parse by calling their counterparts in [`settings`] and [`request`].
//!
//! # Values that a frozen type cannot hold
//!
//! A frozen value converts to the current type with `From`; fields that it lacks get their
//! defaults. The other direction is `TryFrom`. If the current value has a variant that the frozen
//! type lacks, or an added field that is not at its default, the result is an error that names the
//! annotation or setting: [`RequestError::BadValue`] or [`SettingsError::Invalid`]. Nothing is
//! dropped silently, and commit 4b80264 rejects the same input. Errors convert with `From` in both
//! directions; an added variant becomes one of those two, and keeps its message.
//!
//! The conversions name every field and variant, so they stop compiling when a current type grows.

#![allow(deprecated)]

use std::path::PathBuf;
use std::str::FromStr;
use std::{fmt, io};

use serde::{Deserialize, Serialize};

use crate::cgroup_path::CgroupPath;
use crate::cpu_set::CpuSet;
use crate::deserialize::deserialize_from_str;
pub use crate::request::{ExecOom, Numa, Reservation, Scope, Smt};
pub use crate::settings::{Cgroups, Engine, LogFormat, LogTo, Logs, Source, WhenFull};
use crate::text::Quoted;
use crate::{request, settings};

const TOO_NEW: &str = "this program uses an API that is older than the key";

/// [`settings::Settings`] without its `[logs]` table.
#[deprecated(note = "use berth_config::settings::Settings")]
#[derive(Debug, Clone, PartialEq, Eq)]
#[allow(missing_docs, reason = "documented on the current type")]
pub struct Settings {
    pub state_dir: PathBuf,
    pub engine: Engine,
    pub cores: Cores,
    pub cgroups: Cgroups,
}

impl Settings {
    /// [`settings::Settings::load`] without `config.d`, which may have keys that this type lacks.
    pub fn load(source: &Source) -> Result<Self, SettingsError> {
        settings::Settings::load_main(source)?.try_into()
    }

    /// Like [`load`](Self::load), and also returns the `[logs]` table.
    pub fn load_with_logs(source: &Source) -> Result<(Self, Logs), SettingsError> {
        let current = settings::Settings::load_main(source)?;
        let logs = current.logs.clone();
        Ok((current.try_into()?, logs))
    }
}

impl Default for Settings {
    fn default() -> Self {
        let settings::Settings { state_dir, engine, cgroups, .. } = settings::Settings::default();
        Self { state_dir, engine, cores: Cores::default(), cgroups }
    }
}

impl From<Settings> for settings::Settings {
    fn from(Settings { state_dir, engine, cores, cgroups }: Settings) -> Self {
        Self { state_dir, engine, cores: cores.into(), cgroups, logs: Logs::default() }
    }
}

/// Leaves out the `[logs]` table, which [`Settings::load_with_logs`] returns separately.
impl TryFrom<settings::Settings> for Settings {
    type Error = SettingsError;

    fn try_from(current: settings::Settings) -> Result<Self, SettingsError> {
        let settings::Settings { state_dir, engine, cores, cgroups, logs: _separate } = current;
        Ok(Self { state_dir, engine, cores: cores.try_into()?, cgroups })
    }
}

/// The frozen form of [`settings::Cores`].
#[deprecated(note = "use berth_config::settings::Cores")]
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(try_from = "settings::Cores")]
#[allow(missing_docs, reason = "documented on the current type")]
pub struct Cores {
    pub system: Option<CpuSet>,
    pub share_system: bool,
    pub allow_host_isolation: bool,
    pub max_per_container: Option<usize>,
    pub max_reserved: Option<usize>,
}

impl Default for Cores {
    fn default() -> Self {
        let current = settings::Cores::default();
        Self {
            system: current.system,
            share_system: current.share_system,
            allow_host_isolation: current.allow_host_isolation,
            max_per_container: current.max_per_container,
            max_reserved: current.max_reserved,
        }
    }
}

impl From<Cores> for settings::Cores {
    fn from(frozen: Cores) -> Self {
        let Cores { system, share_system, allow_host_isolation, max_per_container, max_reserved } =
            frozen;
        let Self { hold_for, wait, isolation, .. } = Self::default();
        Self {
            system,
            share_system,
            allow_host_isolation,
            max_per_container,
            max_reserved,
            hold_for,
            wait,
            isolation,
        }
    }
}

impl TryFrom<settings::Cores> for Cores {
    type Error = SettingsError;

    fn try_from(current: settings::Cores) -> Result<Self, SettingsError> {
        let settings::Cores {
            system,
            share_system,
            allow_host_isolation,
            max_per_container,
            max_reserved,
            hold_for,
            wait,
            isolation,
        } = current;
        let default = settings::Cores::default();
        if (hold_for, wait, isolation) != (default.hold_for, default.wait, default.isolation) {
            let origin = "cores.hold_for, cores.wait and cores.isolation".to_owned();
            return Err(SettingsError::Invalid { origin, problem: TOO_NEW.to_owned() });
        }
        Ok(Self { system, share_system, allow_host_isolation, max_per_container, max_reserved })
    }
}

/// The frozen form of [`settings::SettingsError`].
#[deprecated(note = "use berth_config::settings::SettingsError")]
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum SettingsError {
    #[error("read settings {path:?}")]
    Read { path: PathBuf, source: io::Error },
    #[error("settings {origin}: {problem}")]
    Invalid { origin: String, problem: String },
}

impl From<SettingsError> for settings::SettingsError {
    fn from(frozen: SettingsError) -> Self {
        match frozen {
            SettingsError::Read { path, source } => Self::Read { path, source },
            SettingsError::Invalid { origin, problem } => Self::Invalid { origin, problem },
        }
    }
}

impl From<settings::SettingsError> for SettingsError {
    fn from(current: settings::SettingsError) -> Self {
        use settings::SettingsError::{Invalid, Read};
        match current {
            Read { path, source } => Self::Read { path, source },
            Invalid { origin, problem } => Self::Invalid { origin, problem },
        }
    }
}

/// The frozen form of [`request::Request`].
#[deprecated(note = "use berth_config::request::Request")]
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "documented on the current type")]
pub struct Request {
    pub reservation: Option<Reservation>,
    pub reservation_is_targeted: bool,
    pub smt: Smt,
    pub numa: Numa,
    pub isolation: Isolation,
    pub cgroup_parent: Option<CgroupPath>,
    pub exec_cpus: ExecCpus,
    pub exec_oom: ExecOom,
    pub log: Option<LogTo>,
    pub log_full: Option<WhenFull>,
}

impl Request {
    /// See [`request::Request::parse`].
    pub fn parse<'a>(
        annotations: impl IntoIterator<Item = (&'a str, &'a str)>,
        scope: Scope<'_>,
    ) -> Result<Self, RequestError> {
        request::Request::parse(annotations, scope)?.try_into()
    }

    /// See [`request::Request::parse_with_meta`].
    pub fn parse_with_meta<'a>(
        annotations: &[(&'a str, &'a str)],
        environment: impl IntoIterator<Item = &'a str>,
    ) -> Result<Self, RequestError> {
        request::Request::parse_with_meta(annotations, environment)?.try_into()
    }

    /// See [`request::Request::is_key`].
    pub fn is_key(key: &str) -> bool {
        request::Request::is_key(key)
    }

    /// See [`request::Request::key_that_needs_a_reservation`].
    pub fn key_that_needs_a_reservation(&self) -> Option<&'static str> {
        request::Request::from(self.clone()).key_that_needs_a_reservation()
    }
}

impl From<Request> for request::Request {
    fn from(frozen: Request) -> Self {
        Self {
            reservation: frozen.reservation,
            reservation_is_targeted: frozen.reservation_is_targeted,
            smt: frozen.smt,
            numa: frozen.numa,
            near: None,
            core_type: None,
            isolation: Some(frozen.isolation.into())
                .filter(|it| *it != request::Isolation::default()),
            balance: request::Balance::default(),
            wake_latency: None,
            hold: None,
            cores_full: request::CoresFull::default(),
            cgroup_parent: frozen.cgroup_parent,
            exec_cpus: frozen.exec_cpus.into(),
            exec_oom: frozen.exec_oom,
            log: frozen.log,
            log_full: frozen.log_full,
            log_slow: None,
        }
    }
}

impl TryFrom<request::Request> for Request {
    type Error = RequestError;

    fn try_from(current: request::Request) -> Result<Self, RequestError> {
        let request::Request {
            reservation,
            reservation_is_targeted,
            smt,
            numa,
            near,
            core_type,
            isolation,
            balance,
            wake_latency,
            hold,
            cores_full,
            cgroup_parent,
            exec_cpus,
            exec_oom,
            log,
            log_full,
            log_slow,
        } = current;
        let added = [
            ("berth.near", near.map(|it| it.to_string())),
            ("berth.core-type", core_type.map(|it| it.to_string())),
            (
                "berth.balance",
                (balance != request::Balance::default()).then(|| balance.to_string()),
            ),
            ("berth.wake-latency", wake_latency.map(|micros| format!("{micros}us"))),
            ("berth.hold", hold),
            (
                "berth.cores-full",
                (cores_full != request::CoresFull::default()).then(|| cores_full.to_string()),
            ),
            ("berth.log-slow", log_slow.map(|it| it.to_string())),
        ];
        if let Some((key, Some(value))) = added.into_iter().find(|(_, value)| value.is_some()) {
            return Err(too_new(key, &value));
        }
        Ok(Self {
            reservation,
            reservation_is_targeted,
            smt,
            numa,
            isolation: isolation.unwrap_or_default().try_into()?,
            cgroup_parent,
            exec_cpus: exec_cpus.try_into()?,
            exec_oom,
            log,
            log_full,
        })
    }
}

/// The frozen form of [`request::RequestError`].
#[deprecated(note = "use berth_config::request::RequestError")]
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "each message documents its variant")]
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

impl From<RequestError> for request::RequestError {
    fn from(frozen: RequestError) -> Self {
        use RequestError::{BadValue, BothReservations, NoReservation, UnknownKey};
        match frozen {
            UnknownKey { key, value, nearest } => Self::UnknownKey { key, value, nearest },
            BadValue { key, value, problem } => Self::BadValue { key, value, problem },
            BothReservations => Self::BothReservations,
            NoReservation(key) => Self::NoReservation(key),
        }
    }
}

impl From<request::RequestError> for RequestError {
    fn from(current: request::RequestError) -> Self {
        use request::RequestError::{BadValue, BothReservations, NoReservation, UnknownKey};
        match current {
            UnknownKey { key, value, nearest } => Self::UnknownKey { key, value, nearest },
            BadValue { key, value, problem } => Self::BadValue { key, value, problem },
            BothReservations => Self::BothReservations,
            NoReservation(key) => Self::NoReservation(key),
        }
    }
}

/// The frozen form of [`request::Isolation`].
#[deprecated(note = "use berth_config::request::Isolation")]
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "documented on the current type")]
pub enum Isolation {
    #[default]
    Containers,
    Host,
}

/// The frozen form of [`request::ExecCpus`].
#[deprecated(note = "use berth_config::request::ExecCpus")]
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "documented on the current type")]
pub enum ExecCpus {
    First,
    #[default]
    All,
}

fn too_new(key: &str, value: &str) -> RequestError {
    request::RequestError::bad_value(key, value, TOO_NEW.into()).into()
}

/// Implements the conversions for a frozen enum of keywords, and its text and serde forms through
/// the enum of the same name in [`request`].
macro_rules! delegate_keywords {
    ($key:literal: $type:ident { $($variant:ident),* } without $added:ident) => {
        impl From<$type> for request::$type {
            fn from(frozen: $type) -> Self {
                match frozen {
                    $($type::$variant => Self::$variant,)*
                }
            }
        }

        impl TryFrom<request::$type> for $type {
            type Error = RequestError;

            fn try_from(current: request::$type) -> Result<Self, RequestError> {
                match current {
                    $(request::$type::$variant => Ok(Self::$variant),)*
                    request::$type::$added => Err(too_new($key, &current.to_string())),
                }
            }
        }

        impl FromStr for $type {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                Self::try_from(text.parse::<request::$type>()?).map_err(|error| error.to_string())
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(&request::$type::from(*self), f)
            }
        }

        impl Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
                request::$type::from(*self).serialize(output)
            }
        }

        deserialize_from_str!($type);
    };
}

delegate_keywords!("berth.isolation": Isolation { Containers, Host } without Quiet);
delegate_keywords!("berth.exec-cpus": ExecCpus { First, All } without Shared);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frozen_and_current_defaults_agree() {
        assert_eq!(settings::Settings::from(Settings::default()), settings::Settings::default());
        assert_eq!(request::Request::from(Request::default()), request::Request::default());
    }

    #[test]
    fn a_request_survives_a_round_trip() {
        let annotations = [
            ("berth.cores/app", "2"),
            ("berth.smt", "off"),
            ("berth.numa", "1"),
            ("berth.isolation", "host"),
            ("berth.cgroup-parent", "/a"),
            ("berth.exec-cpus", "first"),
            ("berth.exec-oom", "equal"),
            ("berth.log", "both"),
            ("berth.log-full", "drop"),
        ];
        let current = request::Request::parse(annotations, Scope::InPod("app")).unwrap();
        assert_eq!(request::Request::from(Request::try_from(current.clone()).unwrap()), current);
    }

    #[test]
    fn settings_survive_a_round_trip_except_for_the_logs_table() {
        let body = "state_dir = '/a'\nengine = 'crun'\ncgroups.allowed_parents = ['/b']\n\
                    logs.to = 'file'\n[cores]\nsystem = '1'\nshare_system = false\n\
                    allow_host_isolation = true\nmax_per_container = 2\nmax_reserved = 3";
        let source = Source { body: body.into(), ..Source::default() };
        let (frozen, logs) = Settings::load_with_logs(&source).unwrap();
        let restored = settings::Settings { logs, ..frozen.into() };
        assert_eq!(restored, settings::Settings::load(&source).unwrap());
    }
}
