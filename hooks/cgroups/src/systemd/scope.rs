//! A container's cgroup as a transient scope of systemd's.

use std::time::Duration;

use berth_config::CgroupPath;

use super::bus::{Bus, SILENCE_TIMEOUT, SystemdError};
use super::message::{Property, Value};

const NO_SUCH_UNIT: &str = "org.freedesktop.systemd1.NoSuchUnit";
const UNIT_EXISTS: &str = "org.freedesktop.systemd1.UnitExists";
/// systemd forgets a unit a moment after it has stopped, and its name is taken until then.
const NAME_ATTEMPTS: u32 = 100;

/// What a scope is started with.
#[derive(Debug, Clone)]
pub struct ScopeStart {
    /// A scope cannot be empty, so this process is moved into it.
    pub(crate) pid: u32,
    /// Beyond those that every container's scope has.
    properties: Vec<Property>,
}

impl ScopeStart {
    #[doc(hidden)]
    pub fn new(pid: u32, properties: Vec<Property>) -> Self {
        Self { pid, properties }
    }
}

/// A connection to systemd that many calls can share. It connects at the first.
#[derive(Default)]
pub struct Systemd(Option<Bus>);

impl Systemd {
    /// How long a call waits for a systemd that sends nothing.
    pub const TIMEOUT: Duration = SILENCE_TIMEOUT;

    /// Connects now, unless it has, and fails if systemd does not answer within `timeout`. No call
    /// has been sent then, so none can run late.
    pub fn connect(&mut self, timeout: Duration) -> Result<(), SystemdError> {
        self.0 = Some(self.0.take().map_or_else(|| Bus::connect(timeout), Ok)?);
        Ok(())
    }
}

/// The scope whose directory is a given cgroup.
#[derive(Debug, Clone, Copy)]
pub struct Scope<'a>(&'a CgroupPath);

impl<'a> Scope<'a> {
    pub(crate) fn new(path: &'a CgroupPath) -> Self {
        Self(path)
    }

    /// Sets properties until the scope ends. One that has ended needs none.
    pub fn set(self, properties: &[Property]) -> Result<(), SystemdError> {
        self.set_with(&mut Systemd::default(), properties)
    }

    pub(crate) fn set_with(
        self,
        systemd: &mut Systemd,
        properties: &[Property],
    ) -> Result<(), SystemdError> {
        if properties.is_empty() {
            return Ok(());
        }
        let mut bus = systemd.0.take().map_or_else(|| Bus::connect(SILENCE_TIMEOUT), Ok)?;
        unless_gone(retry_without_recent(properties.to_vec(), |properties| {
            bus.call("SetUnitProperties", &[self.name(), Value::Bool(true), properties]).map(drop)
        }))?;
        // After a failure, an answer may still be on its way.
        systemd.0 = Some(bus);
        Ok(())
    }

    /// Returns when the cgroup exists, with the process in it.
    pub(crate) fn start(
        self,
        start: &ScopeStart,
        cpus: Option<Property>,
    ) -> Result<(), SystemdError> {
        let slice = self.0.components().rev().nth(1).unwrap_or("-.slice");
        let mut properties = vec![
            ("Description", Value::Text("berth container".to_owned())),
            ("Slice", Value::Text(slice.to_owned())),
            ("PIDs", Value::Numbers(vec![start.pid])),
            // Gives the scope every controller, and keeps systemd out of its children.
            ("Delegate", Value::Bool(true)),
            ("DefaultDependencies", Value::Bool(false)),
            ("CollectMode", Value::Text("inactive-or-failed".to_owned())),
        ];
        properties.extend(start.properties.iter().cloned().chain(cpus));
        let mut bus = Bus::connect(SILENCE_TIMEOUT)?;
        retry_without_recent(properties, |properties| {
            let arguments = [self.name(), replace(), properties, Value::NoUnits];
            for _ in 0..NAME_ATTEMPTS {
                match bus.run_job("StartTransientUnit", &arguments) {
                    Err(error) if error.is(UNIT_EXISTS) => {
                        std::thread::sleep(Duration::from_millis(10))
                    }
                    result => return result,
                }
            }
            bus.run_job("StartTransientUnit", &arguments)
        })
    }

    /// Returns when systemd is done with it.
    pub(crate) fn stop(self) -> Result<(), SystemdError> {
        unless_gone(Bus::connect(SILENCE_TIMEOUT)?.run_job("StopUnit", &[self.name(), replace()]))
    }

    fn name(self) -> Value {
        Value::Text(self.0.leaf().to_owned())
    }
}

/// Sends `properties`, and if that is refused, sends them without those that came with systemd 252
/// and 253. The cgroup's files have their values all the same.
fn retry_without_recent(
    properties: Vec<Property>,
    mut send: impl FnMut(Value) -> Result<(), SystemdError>,
) -> Result<(), SystemdError> {
    let is_recent = |property: &Property| {
        matches!(property, ("OOMPolicy" | "MemoryZSwapMax", _) | ("CPUWeight", Value::Number(0)))
    };
    let (recent, old): (Vec<_>, Vec<_>) = properties.iter().cloned().partition(is_recent);
    match send(Value::Properties(properties)) {
        Err(error @ SystemdError::Refused { .. })
            if !recent.is_empty() && !error.is(UNIT_EXISTS) && !error.is(NO_SUCH_UNIT) =>
        {
            send(Value::Properties(old))?;
            log::warn!("this systemd does not take {recent:?}, so a reload may undo that");
            Ok(())
        }
        result => result,
    }
}

/// The mode in which a job displaces those that conflict with it.
fn replace() -> Value {
    Value::Text("replace".to_owned())
}

fn unless_gone(result: Result<(), SystemdError>) -> Result<(), SystemdError> {
    result.or_else(|error| if error.is(NO_SUCH_UNIT) { Ok(()) } else { Err(error) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_older_systemd_gets_the_properties_that_it_knows() {
        let limit = ("MemoryMax", Value::Number(1));
        let mut accepted = None;
        let result = retry_without_recent(
            vec![("OOMPolicy", Value::Text("kill".into())), limit.clone()],
            |sent| {
                if format!("{sent:?}").contains("OOMPolicy") {
                    return Err(SystemdError::Refused {
                        method: "",
                        name: "Unknown".into(),
                        reason: String::new(),
                    });
                }
                accepted = Some(sent);
                Ok(())
            },
        );
        assert!(result.is_ok());
        assert_eq!(accepted, Some(Value::Properties(vec![limit])));
    }
}
