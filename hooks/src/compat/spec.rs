//! A container's spec, and the plan that follows from it.

use std::path::Path;

use berth_cgroups::Driver;
use berth_config::{CgroupPath, Request, Settings};
use berth_ledger::{CgroupLocation, ContainerRef};
use serde_json::Value;

use super::error::Error;

#[deprecated(note = "use berth_ledger::RawSpec")]
#[derive(Debug, Clone, PartialEq)]
pub struct RawSpec(pub(super) berth_ledger::RawSpec);

impl RawSpec {
    pub const MAX_BYTES: u64 = berth_ledger::RawSpec::MAX_BYTES;

    pub fn read(path: &Path) -> Result<Self, Error> {
        Ok(Self(berth_ledger::RawSpec::read(path)?))
    }

    pub fn parse(json: &[u8]) -> Result<Self, Error> {
        Ok(Self(berth_ledger::RawSpec::parse(json)?))
    }

    pub fn value(&self) -> &Value {
        self.0.value()
    }

    pub fn request(&self) -> Result<Request, Error> {
        Ok(self.0.request()?.try_into()?)
    }

    pub fn annotate(&mut self, key: &str, value: &str) -> Result<(), Error> {
        Ok(self.0.annotate(key, value)?)
    }

    pub fn env(&self, name: &str) -> Option<&str> {
        self.0.env(name)
    }
}

#[deprecated(note = "use berth_ledger::ContainerRef")]
#[derive(Debug, Clone, Copy)]
pub struct Applicant<'a> {
    pub namespace: &'a str,
    pub id: &'a str,
    pub bundle: &'a Path,
}

impl<'a> Applicant<'a> {
    pub(super) fn to_current(self) -> ContainerRef<'a> {
        ContainerRef::new(self.namespace, self.id, self.bundle)
    }
}

#[deprecated(note = "use berth_ledger::CgroupLocation")]
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Location {
    pub path: CgroupPath,
    pub driver: Driver,
    pub in_spec: String,
}

#[deprecated(note = "use berth_ledger::Plan")]
#[derive(Debug, Clone)]
pub struct Plan {
    pub request: Request,
    pub location: Location,
    current: berth_ledger::Plan,
}

impl Plan {
    /// Includes any change that the caller has made to the public fields.
    pub(super) fn to_current(&self) -> berth_ledger::Plan {
        let Self { request, location, mut current } = self.clone();
        current.request = request.into();
        current.location.path = location.path;
        current.location.driver = location.driver;
        current.location.in_spec = location.in_spec;
        current
    }
}

#[deprecated(note = "use berth_ledger::Plan::new")]
pub fn plan(settings: &Settings, applicant: Applicant<'_>, spec: &RawSpec) -> Result<Plan, Error> {
    let current =
        berth_ledger::Plan::new(&settings.clone().into(), applicant.to_current(), &spec.0)?;
    let request = current.request.clone().try_into()?;
    let CgroupLocation { path, driver, in_spec, .. } = current.location.clone();
    Ok(Plan { request, location: Location { path, driver, in_spec }, current })
}
