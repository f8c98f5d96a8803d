//! A container's cgroup as a transient scope of systemd's.

mod bus;
mod message;

use std::time::Duration;

use berth_config::CgroupPath;

use self::bus::Bus;
pub use self::bus::BusError;
pub use self::message::Value;

const NO_SUCH_UNIT: &str = "org.freedesktop.systemd1.NoSuchUnit";
const UNIT_EXISTS: &str = "org.freedesktop.systemd1.UnitExists";
/// systemd forgets a unit a moment after it has stopped, and its name is taken until then.
const NAME_ATTEMPTS: u32 = 100;

/// A unit's property, by its D-Bus name.
pub type Property = (&'static str, Value);

/// What a scope is opened with.
#[derive(Debug, Clone)]
pub struct Opening {
    /// A scope cannot be empty, so this process is moved into it.
    pub pid: u32,
    /// Beyond those that every container's scope has.
    pub properties: Vec<Property>,
}

/// One connection for many calls, made at the first.
#[derive(Default)]
pub(crate) struct Manager(Option<Bus>);

/// The scope whose directory is a given cgroup.
#[derive(Debug, Clone, Copy)]
pub struct Scope<'a>(&'a CgroupPath);

impl<'a> Scope<'a> {
    pub(super) fn new(path: &'a CgroupPath) -> Self {
        Self(path)
    }

    /// Sets properties until the scope ends. One that has ended needs none.
    pub fn set(self, properties: &[Property]) -> Result<(), BusError> {
        self.set_through(&mut Manager::default(), properties)
    }

    pub(super) fn set_through(
        self,
        manager: &mut Manager,
        properties: &[Property],
    ) -> Result<(), BusError> {
        if properties.is_empty() {
            return Ok(());
        }
        let mut bus = manager.0.take().map_or_else(Bus::connect, Ok)?;
        unless_gone(as_far_as_known(properties.to_vec(), |properties| {
            bus.call("SetUnitProperties", &[self.name(), Value::Bool(true), properties]).map(drop)
        }))?;
        // After a failure, an answer may still be on its way.
        manager.0 = Some(bus);
        Ok(())
    }

    /// Returns when the cgroup exists, with the process in it.
    pub(super) fn start(self, opening: &Opening, cpus: Option<Property>) -> Result<(), BusError> {
        let slice = self.0.components().rev().nth(1).unwrap_or("-.slice");
        let mut properties = vec![
            ("Description", Value::Text("berth container".to_owned())),
            ("Slice", Value::Text(slice.to_owned())),
            ("PIDs", Value::Numbers(vec![opening.pid])),
            // Gives the scope every controller, and keeps systemd out of its children.
            ("Delegate", Value::Bool(true)),
            ("DefaultDependencies", Value::Bool(false)),
            ("CollectMode", Value::Text("inactive-or-failed".to_owned())),
        ];
        properties.extend(opening.properties.iter().cloned().chain(cpus));
        let mut bus = Bus::connect()?;
        as_far_as_known(properties, |properties| {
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
    pub(super) fn stop(self) -> Result<(), BusError> {
        unless_gone(Bus::connect()?.run_job("StopUnit", &[self.name(), replace()]))
    }

    fn name(self) -> Value {
        Value::Text(self.0.leaf().to_owned())
    }
}

/// Sends `properties`, and if that is refused, sends them without those that came with systemd 252
/// and 253. The cgroup's files have their values all the same.
fn as_far_as_known(
    properties: Vec<Property>,
    mut send: impl FnMut(Value) -> Result<(), BusError>,
) -> Result<(), BusError> {
    let is_recent = |property: &Property| {
        matches!(property, ("OOMPolicy" | "MemoryZSwapMax", _) | ("CPUWeight", Value::Number(0)))
    };
    let (recent, old): (Vec<_>, Vec<_>) = properties.iter().cloned().partition(is_recent);
    match send(Value::Properties(properties)) {
        Err(error @ BusError::Refused { .. })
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

fn unless_gone(result: Result<(), BusError>) -> Result<(), BusError> {
    result.or_else(|error| if error.is(NO_SUCH_UNIT) { Ok(()) } else { Err(error) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_older_systemd_gets_the_properties_that_it_knows() {
        let limit = ("MemoryMax", Value::Number(1));
        let mut accepted = None;
        let result = as_far_as_known(
            vec![("OOMPolicy", Value::Text("kill".into())), limit.clone()],
            |sent| {
                if format!("{sent:?}").contains("OOMPolicy") {
                    return Err(BusError::Refused {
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
