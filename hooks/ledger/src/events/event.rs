//! One event, as it is stored and as `berth events --json` prints it.

use std::time::SystemTime;

use berth_config::CpuSet;
use serde::{Deserialize, Serialize};

use crate::claim::Claim;
use crate::holds::Hold;

const MAX_REASON_CHARS: usize = 2048;

/// What happened.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Kind {
    /// A container got CPUs.
    Reserved,
    /// It did not get those that it asked for.
    Refused,
    /// A running container's reservation changed.
    Resized,
    /// A container ended, and its hold keeps its CPUs.
    Held,
    /// A container or a hold gave its CPUs up.
    Released,
}

/// One line of the log. Its strings are untrusted text.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Event {
    /// RFC 3339, in UTC.
    pub time: String,
    /// What happened.
    pub event: Kind,
    /// The container's id. For the end of a hold, that of its last container.
    pub id: String,
    /// Its containerd namespace.
    pub namespace: String,
    /// The name by which users know it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// The reserved CPUs, idle siblings included.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpus: Option<CpuSet>,
    /// Those before a resize.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from: Option<CpuSet>,
    /// The name of its hold.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hold: Option<String>,
    /// When that hold ends.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub until: Option<String>,
    /// Why.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

impl Event {
    pub(super) fn new(event: Kind, namespace: &str, id: &str, name: Option<&str>) -> Self {
        Self {
            time: format_time(SystemTime::now()),
            event,
            id: id.to_owned(),
            namespace: namespace.to_owned(),
            name: name.map(str::to_owned),
            cpus: None,
            from: None,
            hold: None,
            until: None,
            reason: None,
        }
    }

    pub(crate) fn of(event: Kind, claim: &Claim) -> Self {
        Self {
            cpus: Some(claim.reserved_cpus()),
            hold: claim.hold().map(ToString::to_string),
            ..Self::new(event, &claim.namespace, &claim.id, claim.user_name.as_deref())
        }
    }

    pub(crate) fn resized(old: &Claim, new: &Claim) -> Self {
        Self { from: Some(old.reserved_cpus()), ..Self::of(Kind::Resized, new) }
    }

    pub(crate) fn held(hold: &Hold) -> Self {
        Self { until: hold.ends_at().map(format_time), ..Self::of(Kind::Held, &hold.last) }
    }

    /// It has the time of the hold's end, so it is the same whoever notices that, and whenever.
    pub(crate) fn expired(hold: &Hold) -> Self {
        let event = Self::of(Kind::Released, &hold.last).because("its hold has run out");
        Self { time: hold.ends_at().map_or_else(|| event.time.clone(), format_time), ..event }
    }

    pub(crate) fn because(self, reason: &str) -> Self {
        Self { reason: Some(reason.chars().take(MAX_REASON_CHARS).collect()), ..self }
    }

    /// What tells it from every other event.
    pub fn key(&self) -> String {
        format!("{} {:?} {}/{}", self.time, self.event, self.namespace, self.id)
    }

    /// [`time`](Self::time), parsed.
    pub fn at(&self) -> Option<SystemTime> {
        humantime::parse_rfc3339(&self.time).ok()
    }
}

/// `humantime` panics at a time before 1970.
fn format_time(time: SystemTime) -> String {
    humantime::format_rfc3339_micros(time.max(SystemTime::UNIX_EPOCH)).to_string()
}
