//! The frozen form of `berth_ledger::Claim`: a record, and its terms.

use std::ops::Deref;
use std::path::PathBuf;

use berth_cgroups::Driver;
use berth_config::{CgroupPath, CpuSet};
use berth_ledger::{Claim as Current, ProcessId, Terms};
use berth_placement::{PlacedContainer, Placement};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::cgroup::{Cgroup, Layout};

/// A claim without its terms.
#[deprecated(note = "use berth_ledger::Claim")]
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    pub version: u32,
    pub namespace: String,
    pub id: String,
    pub bundle: PathBuf,
    pub cgroup: CgroupPath,
    #[serde(default)]
    pub driver: Driver,
    #[serde(flatten)]
    pub placement: Placement,
    pub creator: ProcessId,
}

impl Record {
    pub fn cgroup_in(&self, layout: &Layout) -> Cgroup {
        layout.cgroup(self.cgroup.clone()).with_driver(self.driver)
    }

    pub fn tenant(&self) -> PlacedContainer {
        self.to_current().placed()
    }

    pub(super) fn to_current(&self) -> Current {
        let Self { version, namespace, id, bundle, cgroup, driver, placement, creator } =
            self.clone();
        let mut current = Current::new(namespace, id, bundle, cgroup, driver, placement, creator);
        current.version = version;
        current
    }
}

#[deprecated(note = "use berth_ledger::Claim")]
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Claim {
    pub record: Record,
    pub terms: Terms,
}

impl Claim {
    pub fn own_cpus(&self) -> CpuSet {
        self.to_current().own_cpus()
    }

    pub(super) fn from_current(current: Current) -> Self {
        let Current {
            version,
            namespace,
            id,
            bundle,
            cgroup,
            driver,
            placement,
            creator,
            terms,
            ..
        } = current;
        let record = Record { version, namespace, id, bundle, cgroup, driver, placement, creator };
        Self { record, terms }
    }

    pub(super) fn to_current(&self) -> Current {
        let mut current = self.record.to_current();
        current.terms = self.terms.clone();
        current
    }
}

impl From<Record> for Claim {
    fn from(record: Record) -> Self {
        Self { record, terms: Terms::default() }
    }
}

impl Deref for Claim {
    type Target = Record;

    fn deref(&self) -> &Record {
        &self.record
    }
}

impl Serialize for Claim {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.to_current().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Claim {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Current::deserialize(deserializer).map(Self::from_current)
    }
}
